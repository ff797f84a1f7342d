"""The status's figures against the times that real jobs have written down themselves."""

import json
import os
import re
import signal
import time
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.deploy.hosts.conftest import launch_on, network  # noqa: F401
from tests.harness import ENDLESS, PATIENCE, pid_of, small_job
from tests.psserver.monitor.rig import event_file_curves, ps_status
from tests.worker.torch.conftest import preload_torch

SCRIPT = Path(__file__).with_name("timed_script.py")
OWN_PARTS = ("loading", "computing", "script")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_import_of_torch(request, monkeypatch):
    if re.search("pytorch|framework|stream|every_display|lightning|trainer", request.node.name):
        preload_torch(monkeypatch)


class Timed:
    """A job of `timed_script.py`, and what its workers have written down."""

    def __init__(self, folder, kind="client", sync=None, cluster=None, **plan):
        self.folder, self.job = folder, folder / "job.yaml"
        cluster = {"workers": 2, "gpus": "none", "balance": "off", "session_timeout": 20} | (cluster or {})
        cluster["start_timeout"] = 2 * PATIENCE
        args = [str(folder), kind, json.dumps({"steps": 100_000} | plan)]
        job = {"script": str(SCRIPT), "args": args, "cluster": cluster, "sync": sync or {}}
        self.job.write_text(yaml.safe_dump(job))

    def naps(self, worker):
        """Returns the part, the start, the end and the samples of each, from the second step on."""
        path = self.folder / f"times-{worker}.jsonl"
        naps = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        starts = [at for at, nap in enumerate(naps) if nap[0] == "computing"]
        return naps[starts[1] :] if len(starts) > 1 else []

    def speed(self, worker, seconds):
        """Returns the samples per second between the starts of the steps of the last `seconds`."""
        steps = [nap for nap in self.naps(worker) if nap[0] == "computing"]
        steps = [nap for nap in steps[:-2] if nap[1] > steps[-1][1] - seconds] + steps[-2:]
        return sum(nap[3] for nap in steps[:-1]) / (steps[-1][1] - steps[0][1]) if len(steps) > 1 else 0

    def part(self, worker, part, seconds=15):
        naps = self.naps(worker)
        naps = [nap for nap in naps if nap[1] > naps[-1][2] - seconds]
        own = sum(ended - began for name, began, ended, _ in naps if name == part)
        return own / (naps[-1][2] - naps[0][1]) if naps else 0

    def agrees(self, status):
        """Whether each worker's speed and own parts are what it has written down, within a tenth or so."""
        return status["step"] >= 3 and all(
            own["clock"]
            and own["samples_per_second"] == pytest.approx(self.speed(own["id"], 3), rel=0.1)
            and own["clock"]["loading"] == pytest.approx(self.part(own["id"], "loading"), abs=0.07)
            and own["clock"]["script"] == pytest.approx(self.part(own["id"], "script"), abs=0.07)
            and own["clock"]["computing"] >= self.part(own["id"], "computing") - 0.07
            for own in status["workers"]
        )

    def until_true(self, run, limit):
        """Returns a status that agrees with the scripts' notes, and whose sentence matches `limit`."""
        run.until(lambda s: s["state"] == "running", "the start", 2 * PATIENCE)  # A framework loads slowly.
        status = run.until(lambda s: self.agrees(s) and re.match(limit, s["limit"] or ""), "true figures")
        assert all(sum(own["clock"].values()) == pytest.approx(1) for own in status["workers"])
        speeds = [own["samples_per_second"] for own in status["workers"]]
        assert status["samples_per_second"] == pytest.approx(sum(speeds), abs=0.01)
        return status


def test_a_scripts_parts_reach_every_display_and_so_does_its_exception(launch, tmp_path):
    timed = Timed(tmp_path, "pytorch", loading=0.03, computing=0.02, script=0.15)
    run = launch(timed.job)
    status = timed.until_true(run, "The script's work between steps limits the job")
    assert "test" not in status["limit"] and status["chief"] == "worker-0"
    with urllib.request.urlopen(f"{run.url}/metrics") as answer:
        ratios = re.findall(r'worker_clock_ratio\{.*worker="worker-1"\} (\S+)', answer.read().decode())
    assert len(ratios) == 5 and sum(map(float, ratios)) == pytest.approx(1)

    (tmp_path / "raise").touch()
    result = run.wait(1).result
    last = json.loads((run.out / "status.json").read_text())
    assert (last["reason"], last["traceback"]) == (result["reason"], result["traceback"])
    assert result["reason"].endswith("failed: ValueError: the <b>rate</b> of caf? is off")
    assert result["traceback"].startswith("Traceback") and 'nap("script")' in result["traceback"]
    shown = ps_status(run.out).stdout
    assert re.search(r"^worker-. +\[L*#*X*\.*S+\] ", shown, re.MULTILINE) and 'nap("script")' in shown
    assert "clock/worker-1/script" in event_file_curves(run.out / "tensorboard")


def test_a_slow_worker_a_stall_and_a_resume(launch, tmp_path):
    timed = Timed(tmp_path, computing=0.02, script={"worker-1": 0.15})
    run = launch(timed.job)
    status = timed.until_true(run, "worker-1 limits the job: it spends .* on the script's work between steps")
    fast = status["workers"][0]["clock"]
    assert fast["waiting"] > 2 * fast["exchanging"]

    def is_true(status):
        left = (status["steps"] - status["step"]) * 30 / timed.speed("worker-1", 60)
        return status["seconds_left"] == pytest.approx(left, rel=0.15)

    run.until(is_true, "the time left")
    (tmp_path / "stall").touch()
    stalled = run.until(lambda s: s["seconds_left"] is None and not s["samples_per_second"], "a stall")
    assert "worker-1 to begin its next step" in stalled["limit"]
    assert stalled["workers"][1]["state"] == "between steps"
    (tmp_path / "stall").unlink()
    step, _ = run.interrupt()

    before, began = run.result["seconds"], time.time()
    resumed = launch(timed.job, "--resume", out=run.out)
    first = resumed.until(bool, "the first answer")
    assert first["step"] >= step > 0 and before - 0.1 < first["seconds"] < before + time.time() - began
    resumed.until_steps()
    resumed.interrupt()
    starts, ends = run.events("start"), run.events("end")
    both = sum(end["time"] - start["time"] for start, end in zip(starts, ends, strict=True))
    assert len(ends) == 2 and run.result["seconds"] == pytest.approx(both, abs=0.5)
    assert run.result["traceback"] is None


def test_a_long_period_shows_its_progress(launch, tmp_path):
    timed = Timed(tmp_path, sync={"mode": "local", "period": 50_000}, computing=0.05, script=0.01)
    run = launch(timed.job)
    status = timed.until_true(run, "Computing limits the job")
    assert status["step"] <= 2 + min(len(timed.naps(f"worker-{number}")) // 2 for number in range(2))
    assert status["sync"] == "The mode is local, period 50000." and status["waiting_for"] is None
    run.until(lambda s: s["seconds_left"] and re.search(r"step [1-9].*/s.*local mode", run.output), "a line")


@pytest.mark.parametrize(
    ("kind", "limits", "end"),
    [
        ("pytorch", {}, None),
        ("lightning", {}, 20_000),
        pytest.param("trainer", {}, 20_000, marks=slow),
        pytest.param("pytorch", {"train__epochs": 500}, 10_000, marks=slow),
        pytest.param("lightning", {"train__steps": 9999}, 9999, marks=slow),
    ],
)
def test_an_epochs_end_is_not_taken_for_the_jobs(launch, tmp_path, kind, limits, end):
    pytest.importorskip({"pytorch": "torch", "trainer": "transformers"}.get(kind, kind))
    run = launch(Timed(tmp_path, kind, steps=20, epochs=1000, computing=0.08).job, **limits)
    for least in (2, 42):
        status = run.until(lambda s, at=least: s["step"] >= at and s["step"] % 20 > 2 and s["seconds_left"])
        assert (status["steps"], status["may_go_on"]) == (end or status["step"] // 20 * 20 + 20, not end)
    assert (" or more, " in ps_status(run.out).stdout) == (not end)
    os.kill(pid_of(status, "worker-0"), signal.SIGKILL)
    run.until(lambda s: s["chief"] == "worker-1" and len(run.events("joined")) == 1, "a joiner")
    os.kill(pid_of(run.until_steps(), "worker-1"), signal.SIGKILL)
    status = run.until(lambda s: s["chief"] == "worker-0" and s["state"] == "running" and s["step"] % 20 > 2)
    assert status["steps"] == (end or status["step"] // 20 * 20 + 20)


def test_an_exception_after_the_loop_has_its_traceback_too(launch, tmp_path):
    run = launch(Timed(tmp_path, cluster={"workers": 1}, steps=3, fails_at_end=True).job).wait(1)
    for shown in (run.result, json.loads((run.out / "status.json").read_text())):
        assert shown["reason"].endswith("KeyError: 'best'") and 'raise KeyError("best")' in shown["traceback"]
        assert not shown.get("refused")


MODES = {
    "sync": {},
    "async": {"mode": "async"},
    "local": {"mode": "local", "period": 4},
    "overlap": {"mode": "local", "overlap": True, "period": 4},
    "auto": {"mode": "auto"},
}


@slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["client", "pytorch"])
def test_each_mode(launch, tmp_path, kind, mode):
    timed = Timed(tmp_path, kind, MODES[mode], computing=0.02, script=0.12)
    timed.until_true(launch(timed.job), "The script's work between steps limits")


@slow
@pytest.mark.parametrize("mode", ["async", "local", "overlap"])
def test_the_slow_worker_is_named_in_each_mode(launch, tmp_path, mode):
    timed = Timed(tmp_path, sync=MODES[mode], computing=0.02, script={"worker-1": 0.12})
    run = launch(timed.job)
    run.until(lambda s: re.search("worker-1 (limits|is the slowest)", s["limit"] or ""), "the slow worker")


@slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", ["pytorch", "accelerate", "trainer", "lightning"])
def test_a_slow_loader_under_each_framework(launch, tmp_path, kind, workers):
    pytest.importorskip({"pytorch": "torch", "trainer": "transformers"}.get(kind, kind))
    timed = Timed(
        tmp_path, kind, cluster={"workers": workers}, steps=999, loading=0.2, computing=0.02, script=0.1
    )
    timed.until_true(launch(timed.job), "Loading data limits the job: .* num_workers")


@slow
def test_a_slow_stream(launch, tmp_path):
    timed = Timed(tmp_path, "pytorch", stream=True, loading=0.2, computing=0.02)
    timed.until_true(launch(timed.job), "Loading data limits the job")


@slow
def test_steps_much_longer_than_a_beat_keep_their_figures(launch, tmp_path):
    timed = Timed(tmp_path, computing=4, script=1.5)
    run = launch(timed.job)
    first = timed.until_true(run, "Computing limits the job")
    while (status := run.until(bool))["step"] < first["step"] + 2:
        assert status["samples_per_second"] == pytest.approx(first["samples_per_second"], rel=0.15)
        assert (
            status["limit"].startswith("Computing") and status["seconds_left"] and not status["waiting_for"]
        )
        time.sleep(0.2)


@slow
def test_an_ended_job_has_the_figures_of_its_whole_run(launch, tmp_path):
    timed = Timed(tmp_path, steps=120, computing=0.05, script=0.1)
    last = json.loads((launch(timed.job).wait().out / "status.json").read_text())
    for own in last["workers"]:
        assert own["samples_per_second"] == pytest.approx(timed.speed(own["id"], 999), rel=0.05)
        assert own["clock"]["script"] == pytest.approx(timed.part(own["id"], "script", 999), abs=0.07)
    assert last["limit"].startswith("The script's work between steps limited the job: it took")


@slow
def test_a_slow_link(network, launch_on, tmp_path):  # noqa: F811
    timed = Timed(tmp_path, cluster={"workers": None}, computing=0.05, values=100_000)
    run = launch_on(["host1", "host2"], timed.job)
    run.until_steps()
    network.shape("8mbit")
    status = timed.until_true(run, "The network limits the job: .* try sync.mode=auto")
    for own in status["workers"]:
        assert own["clock"]["exchanging"] == pytest.approx(1 - timed.part(own["id"], "computing"), abs=0.3)
        assert own["clock"]["exchanging"] > own["clock"]["waiting"]


@slow
def test_a_busy_server(launch, tmp_path):
    timed = Timed(tmp_path, cluster={"servers": 1}, values=10_000_000, optimizer={"type": "adam"})
    status = timed.until_true(
        launch(timed.job), "server-0 limits the job: it is busy .* raise cluster.servers"
    )
    assert all(own["clock"]["exchanging"] > 0.5 for own in status["workers"])


@slow
def test_a_frozen_worker_is_waited_for(launch, tmp_path):
    timed = Timed(tmp_path, computing=0.05)
    run = launch(timed.job)
    os.kill(run.until_steps()["workers"][1]["pid"], signal.SIGSTOP)
    clock = run.until(lambda s: s["workers"][0]["clock"]["waiting"] > 0.2, "waiting")["workers"][0]["clock"]
    assert clock["waiting"] > clock["exchanging"]


@slow
@pytest.mark.parametrize("workers", [1, 2])
def test_the_engines_speed_includes_its_tests(launch, tmp_path, workers):
    data, cluster = {"test": {"inputs": "x.npy", "labels": "y.npy"}}, {"workers": workers, "servers": None}
    job = small_job(tmp_path, 32 * 200, data=data, train={"steps": ENDLESS, "test_every": 2}, cluster=cluster)
    run = launch(job)
    run.until(lambda status: "raise train.test_every" in (status["limit"] or ""), "the advice")

    def is_true(first):
        time.sleep(3)
        last = run.until(bool)
        by_clock = 32 * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])
        return last["samples_per_second"] == pytest.approx(by_clock, rel=0.15)

    run.until(is_true, "the clock's speed")
