"""The faults that strike a worker in a pool, each given as `NAME=WORKER@STEP`, and what its turns showed."""

import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

from pscluster.common.protocol import messages as m
from pscluster.worker.protocol.machine import Worker
from pscluster.worker.protocol.tally import Tally


class Faults:
    """Its user keeps `step` up to date."""

    def __init__(self, words, me):
        self.options, self.me, self.step = dict(word.split("=") for word in words), me, -1
        handle, written = Worker._from_peer, Tally.written

        def losing_a_reply(machine, sender, message, arrays):
            is_lost = isinstance(message, m.Values) and self.is_due("misses_reply")
            return [] if is_lost else handle(machine, sender, message, arrays)

        def losing_a_word(tally):
            return [] if self.is_due("misses_word") else written(tally)

        Worker._from_peer, Tally.written = losing_a_reply, losing_a_word

    def is_due(self, fault):
        """A fault strikes once in a job, and leaves a file to say so."""
        if self.options.get(fault) != f"{self.me}@{self.step}" or Path(f"{fault}.fired").exists():
            return False
        Path(f"{fault}.fired").touch()
        return True

    def spoil(self, device):
        """Returns the shared device with the faults in its sums, or None if this worker is to have none."""
        sound = device.average

        def average(parts, scales, targets):
            if self.is_due("dies_in_sum"):
                sound(parts, scales, targets[:1])
                signal.raise_signal(signal.SIGKILL)
            if self.options.get("dies_in_sum", "").endswith(f"@{self.step}"):
                time.sleep(0.2)  # The others read and write the block of a worker that is dead by now.
            if self.is_due("freezes_in_sum"):
                Path("frozen").write_text(str(os.getpid()))
                signal.raise_signal(signal.SIGSTOP)
                sound(parts, [1e6] * len(parts), targets)
                Path("woke").touch()
            if self.is_due("fails_in_sum"):
                raise OSError("the bus is on fire")
            return sound(
                parts, scales, targets[:1] if self.options.get("writes_nothing") == self.me else targets
            )

        device.average = average
        return None if self.options.get("unable") == self.me else device

    def wake_the_frozen(self):
        if Path("frozen").exists() and not Path("woke").exists():
            os.kill(int(Path("frozen").read_text()), signal.SIGCONT)


def passes(folder, worker="worker-0"):
    return [json.loads(line) for line in (folder / f"{worker}.passes").read_text().splitlines()]


def repeated_steps(folder):
    return [step for step, count in Counter(own["step"] for own in passes(folder)).items() if count > 1]


def pools(folder):
    """Returns the sizes of the pool and of the job that the chief has seen, in their order."""
    seen = [(own["pooled"], own["workers"]) for own in passes(folder)]
    return [own for before, own in zip([None, *seen], seen, strict=False) if own != before]
