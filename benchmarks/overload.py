"""Whether anybody is evicted while the machine is overloaded. Needs root.

python -m benchmarks.overload MINUTES

A job with default settings runs on three hosts, each with a worker and a server, and sleeps in place of
computing. Busy loops are started and stopped so that over twice as many threads can run as there are cores.
The exit status is 1 if a member was left out or the coordinator was replaced.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.jobs import hardware, on_hosts
from tests.faults.audit import until_whole

HOSTS, VALUES, BATCH, STEP_SECONDS = 3, 100_000, 60, 0.2
LOOK_SECONDS, TELL_SECONDS = 0.25, 300
SURPLUS_LOOKS = 20
"""A loop is stopped when there has been one too many for so many looks in a row."""
LOOP = "while kill -0 $PPID; do i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done; done"


class Load:
    """Owns the busy loops, and the counts of runnable threads. A loop also ends if this process is killed."""

    def __init__(self):
        self._wanted = 2 * len(os.sched_getaffinity(0))
        self._loops, self.counts, self.own = [], [], []
        self._add(self._wanted)

    def _add(self, count):
        self._loops += [subprocess.Popen(["sh", "-c", LOOP]) for _ in range(count)]

    def _stop_one(self):
        loop = self._loops.pop()
        loop.kill()
        loop.wait()

    def look(self):
        """One loop more than is needed makes up for other programs that go to sleep between two looks."""
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
        self.counts.append(runnable)
        self.own.append(len(self._loops))
        self._add(self._wanted + 1 - runnable)
        calm = len(set(self.own[-SURPLUS_LOOKS:])) == 1 and len(self.own) >= SURPLUS_LOOKS
        if self._loops and calm and min(self.counts[-SURPLUS_LOOKS:]) > self._wanted + 1:
            self._stop_one()

    def __str__(self):
        enough = statistics.mean(count >= self._wanted for count in self.counts)
        return (
            f"runnable: mean {statistics.mean(self.counts):.1f}, least {min(self.counts)}, "
            f"most {max(self.counts)}, at least {self._wanted} in {enough:.1%} of the looks; "
            f"busy loops: mean {statistics.mean(self.own):.1f}"
        )

    def close(self):
        while self._loops:
            self._stop_one()


def tell(run, load, began):
    """Prints the figures since `began`, and returns the events that count against the job."""
    times = sorted(when for when in run.step_times().values() if when > began)
    longest = max(later - earlier for earlier, later in pairwise([began, *times, time.time()]))
    views = [event for event in run.events("view") if event["time"] > began]
    left, replaced = run.events("left"), run.events("coordinator")
    print(
        f"{(time.time() - began) / 60:.1f} min: {len(times)} steps, the longest {longest:.2f} s; "
        f"{len(left)} evictions, {len(replaced)} new coordinators, {len(views)} view changes; {load}",
        flush=True,
    )
    return [*left, *replaced]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("minutes", type=float)
    seconds = 60 * parser.parse_args().minutes
    print(f"{hardware()}; {HOSTS} hosts, {VALUES:,} values, {STEP_SECONDS} s of compute a step", flush=True)
    pace = "--sample-seconds", STEP_SECONDS * HOSTS / BATCH
    with on_hosts(HOSTS, VALUES, script_args=pace, batch=BATCH) as (_, run):
        until_whole(run, HOSTS, HOSTS)
        with contextlib.closing(Load()) as load:
            began = told = time.time()
            while (now := time.time()) - began < seconds and run.process.poll() is None:
                if now - told > TELL_SECONDS:
                    told = now
                    tell(run, load, began)
                time.sleep(LOOK_SECONDS)
                load.look()
            faults = tell(run, load, began)
        for event in run.events():
            if event["time"] > began and event["kind"] != "checkpoint":
                print(f"  at {event['time'] - began:.0f} s: {event['text']}")
        print(f"Ctrl-C saved step {run.interrupt()[0]}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
