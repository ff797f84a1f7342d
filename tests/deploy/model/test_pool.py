"""Scoring that is spread over several processes of this machine."""

import signal

import numpy as np
import pytest

from pscluster.deploy.model import pool
from tests.harness import MARK, Process, command, marked_processes, wait_until


@pytest.fixture
def mark(monkeypatch, tmp_path):
    monkeypatch.setenv(MARK, str(tmp_path))
    return str(tmp_path)


def strike_once(monkeypatch, strike):
    """Calls `strike(process)` for the first process that is dealt a batch, before that is sent."""
    struck, hear = [], pool.ScorerPool._hear

    def hear_and_strike(self):
        hear(self)
        if not struck and (ready := [process for process in self._living if process.ready]):
            struck.append(ready[0].name)
            strike(ready[0])

    monkeypatch.setattr(pool.ScorerPool, "_hear", hear_and_strike)
    return struck


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_workers_keep_the_order_when_one_is_lost(ps_model, trained, monkeypatch, mark, number):
    words = [
        "predict",
        trained.job,
        "--weights",
        trained.weights,
        "-i",
        "x.npy",
        "--batch",
        3,
        "--threads",
        1,
    ]
    ps_model(*words, "-o", "alone.npy")
    struck = strike_once(monkeypatch, lambda scorer: scorer.process._child.process.send_signal(number))
    monkeypatch.setattr(pool, "WAITING_BYTES", 10_000)  # So the others must wait for the lost one's part.

    ran = ps_model(*words, "-o", "spread.npy", "--workers", 2, "--set", "cluster.stall_timeout=3")

    assert f"{struck[0]} is lost" in ran.err
    np.testing.assert_array_equal(np.load("spread.npy"), np.load("alone.npy"))
    assert not marked_processes(mark)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_workers_give_the_scores_of_one(ps_model, trained, mark, device, request):
    if device != "cpu":
        request.getfixturevalue("gpu")
    words = ["test", trained.job, "--weights", trained.weights, "--device", device, "--threads", 1, "--json"]
    assert ps_model(*words, "--workers", 3).json["metrics"] == ps_model(*words).json["metrics"]
    assert not marked_processes(mark)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_no_worker_outlives_the_command(trained, tmp_path, started, number, status):
    words = ["test", trained.job, "--weights", trained.weights, "--workers", 2, "--iterations", 10**9]
    started.append(own := Process([*command("model"), *words], tmp_path))
    wait_until(lambda: sum(p.num_threads() > 2 for p in marked_processes(own.mark)) == 3, "the workers")
    own.process.send_signal(number)
    assert "Traceback" not in own.wait(status).output
