"""ps-model over real ssh, on hosts that have none of its files."""

import json

import numpy as np
import pytest

from tests.deploy.hosts.conftest import copy_data, network  # noqa: F401
from tests.harness import ENDLESS, Process, command, small_job, wait_until
from tests.worker.tools.conftest import trained_job
from tests.worker.tools.measure.test_time import check_trace


@pytest.fixture
def start(network, tmp_path, started):  # noqa: F811
    def on(lines, *words):
        hosts = ["--hosts", network.hosts_file(*lines), "--ssh", network.ssh]
        started.append(Process([*network.switch.prefix, *command("model"), *words, *hosts], tmp_path))
        return started[-1]

    on.network = network
    return on


def predict(start, *words):
    """Returns once both hosts are computing."""
    trained = trained_job(start.network.private / "job", 12_000)
    output, (one, two, _) = trained.job.with_name("out.npy"), start.network.hosts
    files = ["--weights", trained.weights, "--input", trained.job.with_name("x.npy"), "--output", output]
    own = start(["host1", "host2"], "predict", trained.job, *files, "--batch", 2, *words)
    wait_until(lambda: min(one.traffic()[1], two.traffic()[1]) > 60_000, lambda: f"answers:\n{own.output}")
    return own, trained, output


@pytest.mark.slow
def test_a_killed_hosts_part_is_done_again(start):
    start.network.hosts[0].shell("echo 'printf welcome' > " + str(start.network.private / "home" / ".bashrc"))
    own, trained, output = predict(start)
    assert start.network.hosts[1].kill()
    assert "worker-1 on host2 is lost" in own.wait().output
    np.testing.assert_allclose(np.load(output), trained.logits, atol=1e-4)
    start.network.assert_clean()


@pytest.mark.slow
def test_when_every_host_is_cut_off_nothing_is_written_or_left(start):
    own, _, output = predict(start, "--set=cluster.stall_timeout=2", "--set=cluster.recovery_timeout=4")
    for host in start.network.hosts[:2]:
        start.network.isolate(host)
    assert "no worker is left: no word for 2 s" in own.wait(1).output
    assert not list(output.parent.glob("*out.npy"))
    wait_until(
        lambda: not [p for h in start.network.hosts for p in h.processes() if "python" in p.name()], "the end"
    )


def test_hosts_score_as_one_process_does_and_an_absent_one_is_named(start):
    trained = trained_job(start.network.private / "job")
    words = ["test", trained.job, "--weights", trained.weights, "--json"]
    found = json.loads(start(["host1:2", "host2"], *words).wait().output)
    assert found["correct"] == (trained.logits.argmax(1) == trained.y).sum()
    start.network.hosts[2].stop_sshd()
    assert "host3" in start(["host1", "host3"], *words).wait(2).output
    start.network.assert_clean()


@pytest.mark.slow
def test_a_trace_spans_hosts(start, tmp_path):
    job = small_job(start.network.private / "job", train={"steps": ENDLESS})
    for host in start.network.hosts:
        copy_data(job, host.folder / "job")
    own = start(["host1", "host2"], "time", job, "--trace", "t.json").wait()
    assert "worker-1 on host2" in own.output and "its clock is set to within" in own.output
    check_trace(tmp_path / "t.json", 2, 2, range(5, 10))
    start.network.assert_clean()
