"""A worker that refuses to go on fails the job, even if the others finish without it."""

from unittest import mock

from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.follower import Follower
from pscluster.deploy.launch.main import conclude
from pscluster.deploy.launch.monitor import Monitor
from pscluster.deploy.status.progress import Display
from pscluster.deploy.supervise.orders import Exited
from pscluster.worker.compat.hooks import Hooks

SCRIPT = """
import numpy as np
import pscluster

client = pscluster.Client()
client.register({"w": np.zeros(3, np.float32)}, samples=8, batch=8, steps=3, optimizer={"type": "sgd"})
while step := client.pull():
    if step.number == 2 and not client.is_chief:
        raise pscluster.InputError("the last batch is bad")
    client.push({"w": np.ones(3, np.float32)})
"""


def test_a_refusal_in_the_last_step_wins(launch, tmp_path):
    (tmp_path / "late.py").write_text(SCRIPT)
    run = launch(tmp_path / "late.py", cluster__workers=2, cluster__servers=1, cluster__gpus="none").wait(1)
    assert run.result["state"] == "failed"
    assert "cannot run: the last batch is bad" in run.result["reason"]


def test_it_wins_over_a_result_that_is_written_already(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_result("finished", 3, 1.0, {}, "")
    follower = Follower(folder, "job", Hooks(None, None, None, folder), Display(), show_end=False)
    monitor = Monitor([], follower, ClusterSpec())
    monitor._news.put((None, Exited("worker-1", 2, "the last batch is bad", "", False, False)))
    monitor._done.set()
    with mock.patch("signal.signal"):
        assert conclude(folder, monitor.run(), {})["state"] == "failed"
    assert folder.read_result()["reason"] == "worker-1 cannot run: the last batch is bad"
