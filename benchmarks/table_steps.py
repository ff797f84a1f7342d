"""The table benchmark's worker. It fills a table, times steps of skewed keys, and then uses even ones."""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from table_keys import DIM, RATE, TIMED_STEPS, WARM_STEPS, skewed

import pscluster.torch as ps

folder, (rows, count, workers, filled) = Path(sys.argv[1]), map(int, sys.argv[2:])
table = ps.Embedding("table", DIM, "adagrad", RATE)
gradient, times, memory = torch.rand(count, DIM) - 0.5, [], []
job = ps.join(table)
for (number,) in job.batches(range(10**9), batch=workers, shuffle=False):
    number, step = int(number), job.steps_done
    if step < filled:
        keys = np.arange(number * count, (number + 1) * count) % rows
    elif step < filled + WARM_STEPS + TIMED_STEPS:
        keys = skewed(rows, count, number - filled * workers)
    else:
        keys = np.random.default_rng(number).integers(rows, size=count)
    began = time.perf_counter()
    table(torch.from_numpy(keys)).backward(gradient)
    job.step()
    times.append(time.perf_counter() - began)
    memory.append(psutil.Process().memory_info().rss)

if job.is_chief:
    timed, even = np.split(times[filled + WARM_STEPS :], [TIMED_STEPS])
    figures = {"skewed": statistics.median(timed), "slowest": max(even, default=0), "worker": max(memory)}
    figures["worker, filled"] = memory[filled - 1]
    (folder / "figures.json").write_text(json.dumps(figures | {"filling": sum(times[:filled])}))
