"""`synthetic.py` for PyTorch: it trains `Adapters` with the script's own optimiser, and computes by sleeping.

Each worker appends the time, number and share of every finished step to a file of its own in `--times`.
"""

import argparse
import os
import time
from pathlib import Path

from adapters import CLIP_NORM, Adapters, adamw

import pscluster.torch as ps
from pscluster.worker.script.participant import participant

parser = argparse.ArgumentParser()
parser.add_argument("--values", type=int, required=True)
parser.add_argument("--times", type=Path, required=True)
parser.add_argument("--sample-seconds", type=float, nargs="+", help="for all workers, or for each")
options = parser.parse_args()

name = participant().session.me.name
seconds = options.sample_seconds[int(name.rpartition("-")[2]) % len(options.sample_seconds)]
model = Adapters(options.values)
job = ps.join(model, adamw(model), clip_norm=CLIP_NORM)
with (options.times / f"{name}-{os.getpid()}.times").open("w", buffering=1) as times:
    for samples in job.batches(range(10**9), shuffle=False):
        time.sleep(seconds * len(samples))
        loss = model(samples)
        loss.backward()
        if job.step(loss):
            print(time.time(), job.steps_done, len(samples), file=times)
