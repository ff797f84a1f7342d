"""Runs on four hosts with shaped links, whose compute is a sleep. They give the times. Needs root."""

import os
import time
from pathlib import Path

import yaml

from benchmarks.jobs import first_times, peers_on_hosts, shaped
from benchmarks.slow_links import task
from benchmarks.slow_links.launch import HERE, PATIENCE, kill_at, write_job

LINKS = {"100mbit": 0.02, "10mbit": 0.05}
"""For each rate, the seconds of a round trip."""


def figures(folder, began, ended):
    """Counts from the first pass's end to the last one's, on all hosts: a dead worker computes nothing."""
    passes = [
        [[float(word) for word in line.split()] for line in path.read_text().split("\n")[:-1]]
        for path in Path(folder).glob("*.times")
    ]
    passes = [own for own in passes if own]
    first, last = min(own[0][0] for own in passes), max(own[-1][0] for own in passes)
    slept = sum(own[-1][2] - own[0][2] for own in passes)
    times = first_times(folder)
    steps = max(times)
    return {
        "steps": steps,
        "seconds": last - first,
        "computing": slept / (task.WORKERS * (last - first)),
        "late_step": (times[steps] - times[steps // 2]) / (steps - steps // 2),
        "start_up": first - began,
        "ending": ended - last,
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
