"""The history's curves, and the event files that show them."""

import json
import math
import resource
import subprocess
import sys

import pytest

from pscluster.common.protocol.messages import Beat, StepRecord
from pscluster.common.stored.runfolder import RunFolder
from pscluster.psserver.monitor.history import History
from pscluster.psserver.monitor.pace import PARTS
from pscluster.psserver.monitor.tensorboard import TensorBoard
from tests.harness import PATIENCE, wait_until
from tests.psserver.monitor.rig import event_file_curves


def take_steps(history, steps, loss=1.0):
    history.beat("w", Beat("", records=tuple(StepRecord(1, n, 8, loss, 1, 1, 0) for n in steps)), ["w"], 100)


def test_a_real_runs_event_file_holds_its_curves(finished):
    curves = event_file_curves(finished.out / "tensorboard")
    clocks = {f"clock/worker-{number}/{part}" for number in range(2) for part in PARTS}
    assert curves.keys() == {"train/loss", "train/samples_per_second", "test/loss", "test/accuracy", *clocks}
    points = map(json.loads, (finished.out / "metrics.jsonl").read_text().splitlines())
    assert dict(curves["train/loss"]) == pytest.approx({p["step"]: p["loss"] for p in points if "loss" in p})
    assert curves["test/accuracy"][-1] == (100, pytest.approx(finished.result["metrics"]["test_accuracy"]))


def test_a_successor_and_a_rollback_leave_each_step_once(tmp_path):
    folder = RunFolder(tmp_path)
    first, board = History(folder), TensorBoard(folder)
    take_steps(first, [1, 2, 3])
    board.add(first.fresh)
    board.close(PATIENCE)
    take_steps(first, [4, 5])  # The first coordinator dies before these reach its event file.
    first.tested(5, {"samples": 1, "loss": 9})

    second, board = History(folder), TensorBoard(folder)
    board.add(second.fresh)
    second.fresh.clear()
    wait_until(lambda: "test/loss" in event_file_curves(folder.tensorboard), "the earlier points")
    second.roll_back(3)
    take_steps(second, [4], loss=math.nan)
    board.add(second.fresh)
    board.close(PATIENCE)
    curves = event_file_curves(folder.tensorboard)
    assert (
        str(curves["train/loss"]) == "[(1, 1.0), (2, 1.0), (3, 1.0), (4, nan)]" and "test/loss" not in curves
    )
    assert len(list(folder.tensorboard.iterdir())) == 1
    assert (History(folder).train, History(folder).tests) == (second.train, [])


FILLING = """
import logging, resource, sys, threading
from pathlib import Path
from pscluster.common.stored.runfolder import RunFolder
from pscluster.psserver.monitor.tensorboard import TensorBoard

warned = threading.Event()
logging.getLogger("pscluster.psserver.monitor.tensorboard").addFilter(lambda record: warned.set() or True)
board = TensorBoard(RunFolder(Path(sys.argv[1]).parent))
board.add([{"step": step, "loss": 1.0} for step in range(1, 500)])
assert warned.wait(60)
assert not any(Path(sys.argv[1]).iterdir()), "a torn file was left"
board.add([{"step": 500, "loss": 1.0}])
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
board.close(60)
assert "torch" not in sys.modules
"""


def test_writes_that_fail_cost_a_warning_and_are_made_up_for(tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-c", FILLING, tmp_path / "tensorboard"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY)),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0 and done.stderr.count("\n") == 1 and "cannot write" in done.stderr, (
        done.stderr
    )
    assert len(event_file_curves(tmp_path / "tensorboard")["train/loss"]) == 500


def test_the_losses_just_before_a_jobs_end_are_kept(tmp_path):
    history = History(RunFolder(tmp_path))
    records = tuple(StepRecord(1, n, 8, loss, 1, 1, 0) for n, loss in [(1, 1.0), (2, 1.0), (3, 70.0)])
    history.beat("w", Beat("", records=records), ["w"], 10**6)
    history.close_logs()
    (point,) = History(RunFolder(tmp_path)).train
    assert (point["step"], point["loss"], point["step_loss_max"]) == (3, 24, 70)


def test_refusals_stay_counted_when_their_member_has_gone(tmp_path):
    history = History(RunFolder(tmp_path))
    for member, refused in [("a", 2), ("a", 3), ("b", 1)]:
        history.beat(member, Beat("serving", refused=refused), [], 0)
    history.forget(["b"])
    assert history.refused == 4
