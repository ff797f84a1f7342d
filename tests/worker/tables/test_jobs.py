"""PyTorch scripts with tables, under ps-launch."""

import json
from pathlib import Path

import numpy as np
import pytest

from pscluster.deploy.status.render import render
from pscluster.psserver.monitor.web.metrics import exposition
from pscluster.tables import StoredTable
from tests.harness import assert_close
from tests.testbed.network import Network
from tests.worker.tables import recipe

SCRIPT = Path(recipe.__file__)


def check(run, name, steps=None):
    """The export, what the chief saved, and what its model gave after the loop."""
    expected, folder = recipe.expected(recipe.RECIPES[name], steps), run.out.parent
    head = {key: value for key, value in run.weights.items() if value.size}
    for tables in (run.out / "tables", folder / "saved.tables"):
        rows = {
            f"{own.name}.weight": StoredTable(tables / own.name).lookup(recipe.POOL) for own in recipe.SPECS
        }
        assert_close(head | rows, expected)
    assert_close(dict(np.load(folder / "seen.npz")), expected)
    status = json.loads((run.out / "status.json").read_text())
    assert not status["refused"]
    for table in status["tables"]:
        keys = np.load(run.out / "tables" / table["name"] / "keys.npy")
        assert table["rows"] == len(keys) == len(set(keys) & set(recipe.POOL))
        assert table["bytes"] > 4 * table["dim"] * len(keys)
    return status


@pytest.mark.parametrize("resumes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_killed_server_and_a_resume_on_other_servers_change_nothing(
    resumes, device, script_job, launch, tmp_path
):
    """test_engine.py has quick resumes of tables, which need not start PyTorch a second time."""
    cluster = {"workers": 2, "servers": 3, "replicas": 2}
    job = script_job(SCRIPT, ["hard", tmp_path, "--kill-server", 9], device, cluster=cluster)
    run = launch(job, out=tmp_path / "run", train__steps=20).wait()
    assert [event for event in run.events("left") if event["member"].startswith("server")]
    assert [event["step"] for event in run.events("skipped")] == [4]
    assert {event["source"] for event in run.events("view")[1:]} == {"servers"}
    status = check(run, "hard", 20)
    assert any(line.split()[:3] == ["users", "adagrad", "4"] for line in render(status))
    assert b'pscluster_table_rows{name="' in exposition(status)
    if not resumes:
        return

    other = {"cluster__workers": 1, "cluster__servers": 2, "cluster__replicas": 1}
    run = launch(job, "--resume", out=tmp_path / "run", **other).wait()
    assert run.events("view")[-1]["source"] == "checkpoint"
    check(run, "hard")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "sections"),
    [
        ("plain", "--kill-worker", {"cluster": {"workers": 3, "servers": 2, "transport": "tcp"}}),
        ("scaled", "--kill-server", {"cluster": {"workers": 2, "servers": 2}, "checkpoint": {"every": 7}}),
        ("plain", "--kill-server", {"cluster": {"workers": 2, "servers": 1}}),
        (
            "hard",
            "--kill-server",
            {
                "cluster": {"workers": 2, "servers": 3, "replicas": 2},
                "sync": {"mode": "async", "group_size": 2},
            },
        ),
    ],
)
def test_faults_in_other_layouts(name, fault, sections, device, script_job, launch, tmp_path):
    """With one copy, a server's death takes the job back. One async group is as exact as sync mode."""
    run = launch(
        script_job(SCRIPT, [name, tmp_path, fault, 17], device, **sections), out=tmp_path / "run"
    ).wait()
    assert run.events("left")
    check(run, name)


@pytest.mark.slow
def test_one_worker_and_servers_resume_each_other(device, script_job, launch, tmp_path):
    job, out = script_job(SCRIPT, ["hard", tmp_path], device, cluster={"workers": 1}), tmp_path / "run"
    run = launch(job, out=out, train__steps=10).wait()
    assert "on its own" in run.events("view")[0]["text"]
    check(run, "hard", 10)
    check(launch(job, "--resume", out=out, train__steps=20, cluster__servers=2).wait(), "hard", 20)
    check(launch(job, "--resume", out=out).wait(), "hard")


@pytest.mark.slow
def test_shares_may_be_empty(script_job, launch, tmp_path):
    source = """
import torch, pscluster.torch as ps
table = ps.Embedding("t", 1, "sgd", 1.0, std=0)
job = ps.join(table)
for keys in job.batches(torch.tensor([5, 5, 6, 7]), batch=3, epochs=2, shuffle=False):
    table(keys).mean().backward()
    job.step()
"""
    run = launch(script_job(source, cluster={"workers": 3, "servers": 2})).wait()
    np.testing.assert_allclose(
        StoredTable(run.out / "tables" / "t").lookup([5, 6, 7])[:, 0], [-4 / 3, -2 / 3, -2], 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [{"workers": 1}, {"workers": 2, "servers": 1}])
def test_what_the_loop_has_set_outlives_a_resume(cluster, script_job, launch):
    source = """
import torch, pscluster.torch as ps
from concurrent.futures import ThreadPoolExecutor
model = torch.nn.ModuleList(ps.Embedding(name, 1, "sgd", 1.0, std=0) for name in ("slowed", "frozen"))
job = ps.join(model, torch.optim.SGD(model[0].parameters()))
for keys in job.batches(torch.tensor([5, 5]), batch=2):
    if job.steps_done == 1:
        model[0].lr /= 4
        model[1].requires_grad_(False)
    sum(table(keys).mean() for table in model).backward()
    job.step()
found = ThreadPoolExecutor(4).map(lambda key: model[1](torch.tensor(key)).item(), [5, 6] * 200)
assert list(found) == [-1, 0] * 200
"""
    job = script_job(source, cluster=cluster)
    run = launch(job, train__steps=2).wait()
    launch(job, "--resume", out=run.out, train__steps=4).wait()
    assert [StoredTable(run.out / "tables" / name).lookup(5)[0] for name in ("slowed", "frozen")] == [
        -1.75,
        -1,
    ]


@pytest.mark.slow
def test_a_lone_script_that_is_too_full_to_resume_keeps_its_checkpoint(script_job, launch):
    source = """
import torch, pscluster.torch as ps
job = ps.join(table := ps.Embedding("t", 64, "sgd", 1.0, std=0))
for keys in job.batches(torch.arange(8000).view(8, -1), batch=1, epochs=1):
    table(keys).sum().backward()
    job.step()
"""
    job = script_job(source, cluster={"workers": 1, "server_memory": "1.2MB"})
    run = launch(job).wait(1)
    assert run.result["reason"].endswith("a checkpoint holds step 5")
    run = launch(job, "--resume", out=run.out).wait(1)
    assert run.result["steps"] == 5 and "is out of memory" in run.result["reason"]
    launch(job, "--resume", out=run.out, cluster__servers=3).wait()
    assert np.array_equal(np.load(run.out / "tables/t/rows.npy"), np.full((8000, 64), -1))


@pytest.mark.slow
def test_a_team_on_one_of_two_hosts_outlives_a_member(script_job, tmp_path, started):
    job = script_job(SCRIPT, ["hard", tmp_path, "--kill-worker", 11])
    with Network(tmp_path / "network", hosts=2) as network:
        hosts = network.hosts_file("host1 workers=3", "host2 workers=0")
        started.append(run := network.launch(job, tmp_path / "run", "--hosts", hosts, cwd=tmp_path))
        assert run.wait().events("left")
        check(run, "hard")
