"""Makes `auto` take another setting every few steps, whatever the link is, so that one host can test that."""

import itertools
import os

from tests.worker.torch.conftest import PRELOAD

SITE = f"""
import runpy, time
from pscluster.common.model.tensors import Sync
from pscluster.psserver.coordinator.auto.ladder import Choice
from pscluster.psserver.coordinator.auto.tuner import Tuner
from pscluster.worker.training.loop import StepLoop

WALK = [("sync", "none", 1), ("overlap", "int8", 2), ("overlap", "int4", 3), ("sync", "int8", 1)]

def review(self, found, model, step, now):
    present = self._evidence.view.sync
    if self._evidence.view.number != getattr(self, "seen", (0, 0))[0]:
        self.seen = self._evidence.view.number, step
    if step < self.seen[1] + (5 if present.mode == "overlap" else 1):
        return None, []
    mode, codec, stride = WALK[(WALK.index((present.mode, present.codec, present.stride)) + 1) % len(WALK)]
    return self._take(present, Choice(Sync(mode, codec, stride=stride, auto=True), "it is its turn"), now), []

Tuner.review, end = review, StepLoop.end
StepLoop.end = lambda self: time.sleep(0.3) or end(self)
runpy.run_path({str(PRELOAD / "sitecustomize.py")!r})
"""


def make_restless(folder, monkeypatch):
    """Holds for the jobs that `script_job` writes from now on."""
    (site := folder / "restless").mkdir()
    (site / "sitecustomize.py").write_text(SITE)
    monkeypatch.setattr("tests.worker.torch.conftest.PRELOAD", site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def assert_walked(run):
    """The job has entered overlap, changed it, and left it again."""
    assert [choice["overlap"] for choice in run.result["choices"]][:4] == [False, True, True, False]
    assert run.events("left") == run.events("restarted") == []


def skipped_to(run):
    """The steps that a chief may have skipped, as the job left overlap for its furthest worker's step."""
    pairs = itertools.pairwise(run.result["choices"])
    ends = [later["step"] for earlier, later in pairs if earlier["overlap"] and not later["overlap"]]
    return [step for end in ends for step in range(end - 2, end + 1)]
