"""The script that `benchmarks.resnet` launches. The chief prints its measurements as JSON."""

import argparse
import json
import statistics

from resnet_step import BATCH, Step
from timing import BLOCK, BLOCKS, WARM_UP, block, measure
from torch.utils.data import DataLoader

import pscluster.torch as ps

PAIRS = 40

parser = argparse.ArgumentParser()
parser.add_argument("--optimizer", default="sgd")
parser.add_argument("--beside-plain", action="store_true", help="take turns with the plain loop")
options = parser.parse_args()

own = Step(options.optimizer)
job = ps.join(own.model, own.optimizer)
steps = WARM_UP + BLOCK * (PAIRS if options.beside_plain else BLOCKS) + 1  # The last one exports the model.
batches = job.batches(range(10**7), steps=steps, collate_fn=len)


def step():
    next(batches)
    job.step(own.backward())


if options.beside_plain:
    other = Step(options.optimizer)
    loader = iter(DataLoader(range(10**7), BATCH, collate_fn=len))

    def plain_step():
        next(loader)
        other.plain()

    block(step, WARM_UP), block(plain_step, WARM_UP)
    ours, plain = zip(*((block(step), block(plain_step)) for _ in range(PAIRS)), strict=True)
    found = {"seconds": statistics.median(ours), "plain_seconds": statistics.median(plain)}
    found["ratios"] = statistics.quantiles(a / b for a, b in zip(ours, plain, strict=True))
else:
    found = measure(step)
for _ in batches:
    job.step(own.backward())
if job.is_chief:
    print("measured", json.dumps(found))
