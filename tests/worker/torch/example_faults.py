"""Runs an unchanged example in a job with faults: `example_faults.py FOLDER KILL INTERRUPT SCRIPT ARGS...`.

After its backward pass of step KILL, the chief kills itself. Halfway from there to step INTERRUPT, the next
chief waits for it to be back, and at that step it interrupts the run in `FOLDER/run`. Each of these happens
once in all of the job's runs. Every worker lists the steps that it computes in `FOLDER/passes-PID`. The
workers' shares are as 1 : 2 : 4.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from pscluster.common.member_link import BEAT_SECONDS
from pscluster.common.protocol.view import View
from pscluster.deploy.status.client import fetch_status
from pscluster.worker.torch.job import Job


def add_faults(folder, kill, interrupt):
    def status():
        return fetch_status((folder / "run" / "status_url").read_text().strip(), 30)

    def is_due(job, name, step):
        marker = folder / f"{name}.fired"
        if job.steps_done != step or not job.is_chief or marker.exists():
            return False
        marker.touch()
        return True

    def all_are_back():
        latest = {worker["id"]: worker for worker in status()["workers"]}
        working = [own for own in latest.values() if own["state"] not in ("starting", "lost", "left")]
        return len(working) == 3 and all(own["share"] for own in working)

    def step(job, *args, **kwargs):
        with (folder / f"passes-{os.getpid()}").open("a") as file:
            print(job.steps_done, file=file)
        if is_due(job, "kill", kill):
            time.sleep(4 * BEAT_SECONDS)  # Its last losses must reach the curve, which the tests compare.
            os.kill(os.getpid(), signal.SIGKILL)
        if is_due(job, "wait", (kill + interrupt) // 2):
            while not all_are_back():
                time.sleep(0.1)
        if is_due(job, "interrupt", interrupt):
            os.kill(status()["coordinator"]["pid"], signal.SIGINT)
            while status()["state"] == "running":
                time.sleep(0.05)
        return real_step(job, *args, **kwargs)

    def group(view, member_id):
        seats = real_group(view, member_id)
        return [replace(seat, share=2 ** int(seat.member.name[-1])) for seat in seats]

    real_group, View.group = View.group, group
    real_step, Job._step = Job._step, step


if __name__ == "__main__":
    add_faults(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    del sys.argv[:4]
    runpy.run_path(sys.argv[0], run_name="__main__")
