"""The script that the benchmarks' workers run: a model of one tensor, whose "compute" is a sleep.

Each worker appends the time, step and share of every turn to a file of its own in `--times`.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

import pscluster
from pscluster.worker.script.participant import participant

parser = argparse.ArgumentParser()
parser.add_argument("--values", type=int, required=True)
parser.add_argument("--times", type=Path, required=True)
parser.add_argument("--sample-seconds", type=float, default=0)
parser.add_argument("--step-seconds", type=float, default=0)
parser.add_argument("--slow", default="", help="the name of a worker that takes four times as long")
options = parser.parse_args()

name = participant().session.me.name
factor = 4 if name == options.slow else 1
client = pscluster.Client()
optimizer = {"type": "sgd", "lr": 0.01, "momentum": 0.9}
client.register(
    {"w": np.zeros(options.values, np.float32)}, samples=10**9, optimizer=optimizer, shuffle=False
)
filled = False
with (options.times / f"{name}-{os.getpid()}.times").open("w", buffering=1) as times:
    while step := client.pull(copy=False):
        print(time.time(), step.number, len(step.indices), file=times)
        if not filled:
            np.random.default_rng().random(dtype=np.float32, out=step.grads["w"])
            filled = True
        if seconds := options.step_seconds + options.sample_seconds * len(step.indices):
            time.sleep(factor * seconds)
        client.push(step.grads)
