"""The servers, their threads and the chunks follow from the model, the cores and the link."""

import json
import os

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Layout, Plan
from pscluster.common.model.tensors import Sync, TensorSpec
from pscluster.common.protocol.view import Member
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.launch.prepare import prepare
from pscluster.deploy.options import LaunchOptions
from pscluster.deploy.placement.devices import Devices
from pscluster.deploy.placement.multi_host import HostEntry, Site, across_hosts
from pscluster.deploy.placement.one_host import on_this_host
from pscluster.deploy.status.render import render
from pscluster.psserver.coordinator.placement import arrange
from pscluster.psserver.coordinator.sizing import chunk_values

SCRIPT = """
import os, signal, sys
from pathlib import Path
import numpy as np
import pscluster
from pscluster.deploy.status.client import fetch_status

values, url = int(sys.argv[1]), Path(sys.argv[2])
client = pscluster.Client()
client.register({"w": np.zeros(values, np.float32)}, samples=64, optimizer={"type": "sgd", "lr": 1})
while step := client.pull():
    if step.number == 2 and client.is_chief and not url.with_name("killed").exists():
        url.with_name("killed").touch()
        os.kill(fetch_status(url.read_text().strip(), 30)["servers"][-1]["pid"], signal.SIGKILL)
    client.push({"w": np.ones(values, np.float32)})
"""
SIXTEEN_CORES = "from pscluster.common.host import limits\nlimits.usable_cores = lambda: 16\n"


@pytest.mark.parametrize(("values", "servers"), [(7 << 20, 4), pytest.param(100, 2, marks=pytest.mark.slow)])
def test_the_launcher_starts_the_servers_that_a_script_needs(values, servers, launch, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SIXTEEN_CORES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "script.py").write_text(SCRIPT)
    job = {"script": "script.py", "args": [str(values), str(tmp_path / "out" / "status_url")]}
    job |= {"train": {"steps": 5}, "cluster": {"workers": 2, "gpus": "none", "threads": 1, "replicas": 2}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    run = launch(tmp_path / "job.yaml", out=tmp_path / "out").wait()
    assert f"from the start with 2 workers and {servers} servers" in run.events("view")[0]["text"]
    assert [event["member"] for event in run.events("left")] == [f"server-{servers - 1}"]
    assert len(list((run.out / "logs").glob("server-*"))) == servers
    np.testing.assert_array_equal(load_file(run.out / "model.safetensors")["w"], np.float32(-5))
    status = json.loads((run.out / "status.json").read_text())
    assert status["planned_servers"] == servers
    assert f"in chunks of {status['chunk_bytes'] // 1024:,} KiB" in "\n".join(render(status))
    assert "moves its messages on 4 threads" in status["sizing"]


@pytest.mark.parametrize("megabytes", [0.5, 3, 13.1, 102])
@pytest.mark.parametrize("codec", ["none", "int4"])
def test_each_quarter_of_the_chunks_loads_all_servers_alike_under_auto(megabytes, codec):
    tensors, servers = [TensorSpec("w", (int(megabytes * 1e6 / 4),))], 3
    members = [Member(host, host, "server", host, 0) for host in "abc"]
    plan = Plan(tensors, chunk_values(Layout(tensors), Sync(codec=codec, auto=True), servers, members))
    assert 4 * plan.values <= CODECS["none"].chunk_bytes
    primaries = [row[0] for row in arrange([[] for _ in plan.chunks], {own: own for own in "abc"}, 2)]
    for quarter in np.array_split(primaries, 4):
        loads = [list(quarter).count(server) for server in "abc"]
        assert max(loads) - 1 <= min(loads) > 0


@pytest.mark.parametrize(
    ("cores", "keys", "first", "most"),
    [
        (2, {"workers": 2}, 2, 2),
        (16, {"workers": 2}, 2, 12),
        (256, {"workers": 8}, 4, 16),
        (16, {"workers": 1}, 0, 0),
        (16, {"workers": 2, "servers": 3}, 3, 3),
    ],
)
def test_the_cores_bound_the_servers_of_one_host(cores, keys, first, most):
    found = on_this_host(ClusterSpec(**keys), Devices("box", cores, 0, (), None), needs_servers=False)
    names = [slot.name for tier in (found.of("server"), *found.reserve) for slot in tier]
    assert (len(found.of("server")), names) == (first, [f"server-{number}" for number in range(most)])


@pytest.mark.parametrize(
    ("cores", "megabits", "servers", "tiers"),
    [(32, 25_000, None, 2), (4, 100_000, None, 1), (32, 1000, None, 0), (32, 0, None, 0), (32, 25_000, 1, 0)],
)
def test_the_weakest_host_bounds_the_servers_of_each(cores, megabits, servers, tiers):
    strong = Site(HostEntry("a", ""), Devices("a", 64, 0, (), None, link_megabits=100_000))
    weak = Site(HostEntry("b", "", servers=servers), Devices("b", cores, 0, (), None, link_megabits=megabits))
    reserve = across_hosts(ClusterSpec(), [strong, weak], "hosts").reserve
    assert [[(slot.name, slot.entry) for slot in tier] for tier in reserve] == [
        [(f"server-{2 * tier + 2}", "a"), (f"server-{2 * tier + 3}", "b")] for tier in range(tiers)
    ]


@pytest.mark.parametrize(("transport", "told"), [("auto", True), ("tcp", False)])
def test_a_codec_is_said_to_be_of_no_use_without_a_link(transport, told, tmp_path):
    settings = ["sync.codec=onebit", f"cluster.transport={transport}"]
    plan = prepare(LaunchOptions(job="digits", overrides=settings, out=tmp_path / "run", dry_run=True))
    assert any("is for a network" in notice for notice in plan.notices) == told
