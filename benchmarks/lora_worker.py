"""The script that `benchmarks.lora` launches. It trains until it is stopped.

Each worker appends its measurements to a file of its own in `--figures`, as lines of JSON.
"""

import argparse
import json
import os
import time
from pathlib import Path

from lora_step import CLIP_NORM, Step
from timing import WARM_UP, block, now, profile

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("--figures", type=Path, required=True)
parser.add_argument("--device")
parser.add_argument("--size")
parser.add_argument("--export")
options = parser.parse_args()


def note(**figures):
    with (options.figures / f"{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps(figures), file=file)


def step():
    job.step(own.backward(next(batches)))


own = Step(options.device, options.size)
began = now()
job = ps.join(own.model, own.optimizer, clip_norm=CLIP_NORM, export=options.export)
batches = job.batches(range(10**7), epochs=1, collate_fn=len)
step()
trained = sum(param.numel() for param in own.trained)
note(first=now() - began, trained=trained, frozen=sum(p.numel() for p in own.model.parameters()) - trained)
block(step, WARM_UP)
request = options.figures / "profile"
while True:
    if job.is_chief and request.exists():
        request.unlink()
        note(profile=profile(step))
    note(began=time.time(), seconds=block(step))
