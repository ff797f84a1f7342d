"""A plugin with the faults of test_pools.py. On a CPU, shared memory of the host stands in for a GPU's."""

import json
import os
import signal
import sys
from pathlib import Path

from pscluster.worker.engine import devices
from pscluster.worker.engine.train.updating_trainer import UpdatingTrainer

sys.path.insert(0, str(Path(__file__).parents[1] / "torch"))

import host_device
from pool_faults import Faults

join, load, open_shared = UpdatingTrainer._join, UpdatingTrainer.load, devices.open_shared


def memory_in_use(device):
    """Returns the number of blocks that this process keeps alive, or the bytes in use on the whole GPU."""
    if device.name == "cpu":
        return Path("/proc/self/maps").read_text().count(host_device.NAME)
    free, total = device.xp.cuda.runtime.memGetInfo()
    return total - free


def join_with_faults(trainer, *arguments):
    trainer.faults = faults = Faults(os.environ["FAULTS"].split(), trainer._session.me.name)
    devices.open_shared = lambda own: faults.spoil(
        host_device.HostDevice() if own.name == "cpu" else open_shared(own)
    )
    join(trainer, *arguments)


def load_with_faults(trainer, turn):
    load(trainer, turn)
    faults, view = trainer.faults, turn.view
    faults.step = turn.step
    with open(f"{faults.me}.passes", "a") as file:
        record = {"step": turn.step, "pooled": len(view.pooled), "workers": len(view.workers)}
        record |= {"how": turn.handover.how, "memory": memory_in_use(trainer._device)}
        print(json.dumps(record), file=file)
    if faults.is_due("dies"):
        signal.raise_signal(signal.SIGKILL)
    if turn.step >= 8 and view.workers[0].member.name == faults.me:
        faults.wake_the_frozen()
    if turn.step == 12 and len(view.workers) < trainer._spec.cluster.workers:
        trainer._session.sees_new_view(60)  # The worker that was lost is on its way back.


UpdatingTrainer._join, UpdatingTrainer.load = join_with_faults, load_with_faults
