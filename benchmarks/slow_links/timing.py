"""Runs on four hosts with shaped links, whose compute is a sleep. They give the times. Needs root."""

import os
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from benchmarks.jobs import first_times, peers_on_hosts, shaped
from benchmarks.slow_links import task
from benchmarks.slow_links.launch import HERE, PATIENCE, kill_at, write_job

LINKS = {"100mbit": 0.02, "10mbit": 0.05}
"""For each rate, the seconds of a round trip."""


class Pass(NamedTuple):
    """A line that `Sleeping.note` has written. The last three are running sums of seconds."""

    time: float
    step: float
    version: float
    slept: float
    process: float
    thread: float


def figures(folder, began, ended):
    """Counts from the first pass's end to the last one's, on all hosts: a dead worker computes nothing.

    `cpu_step` and `thread_step` are the CPU seconds of a step in a worker, and in its computing thread.
    `rounds` counts the rounds of each length in steps, as the longest-lived worker saw them.
    """
    files = (path.read_text().split("\n")[:-1] for path in Path(folder).glob("*.times"))
    workers = [[Pass(*map(float, line.split())) for line in lines] for lines in files if lines]
    first, last = min(own[0].time for own in workers), max(own[-1].time for own in workers)
    grown = Pass(*sum(np.subtract(own[-1], own[0]) for own in workers))
    ends = [
        after.step for before, after in pairwise(max(workers, key=len)) if after.version != before.version
    ]
    times = first_times(folder)
    steps = max(times)
    return {
        "tensors_on": sorted({path.read_text() for path in Path(folder).glob("*.device")}),
        "steps": steps,
        "seconds": last - first,
        "computing": grown.slept / (task.WORKERS * (last - first)),
        "late_step": (times[steps] - times[steps // 2]) / (steps - steps // 2),
        "cpu_step": grown.process / grown.step,
        "thread_step": grown.thread / grown.step,
        "rounds": dict(sorted(Counter(int(after - before) for before, after in pairwise(ends)).items())),
        "start_up": first - began,
        "ending": ended - last,
        "load": os.getloadavg()[0],
    }


def ours(sync, link, steps, kills):
    """Has the defaults across hosts, encryption among them. One pass more than `steps` starts the clock."""
    with shaped(task.WORKERS, link, LINKS[link]) as (folder, network):
        job = write_job(folder, [steps + 1, "--asleep", folder], sync=yaml.safe_load(sync))
        began = time.time()
        with network.launch(job, folder / "run", "--hosts", network.hosts_file(), cwd=folder) as run:
            died = kill_at(run, kills)
            run.wait(seconds=PATIENCE)
        ended = os.path.getmtime(run.out / "result.json")
        print(run.output)
        return figures(folder, began, ended) | {"died": died, "choices": run.result.get("choices", [])}


def theirs(method, link, steps):
    began, arguments = time.time(), (method, steps + 1, "--asleep")
    with peers_on_hosts(task.WORKERS, link, HERE / "peer.py", arguments, LINKS[link]) as folder:
        return figures(folder, began, time.time())
