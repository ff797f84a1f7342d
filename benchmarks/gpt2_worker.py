"""The script that `benchmarks.gpt2` launches. It trains until it is stopped, and the chief prints JSON."""

import argparse
import importlib
import json

from timing import measure, profile

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("module")
parser.add_argument("arguments", nargs="*", help="those of the module's Step")
parser.add_argument("--profile", action="store_true")
options = parser.parse_args()

module = importlib.import_module(options.module)
own = module.Step(*options.arguments)
job = ps.join(own.model, own.optimizer, clip_norm=getattr(module, "CLIP_NORM", None))
batches = job.batches(range(10**7), epochs=1, collate_fn=len)


def step():
    job.step(own.backward(next(batches)))


found = measure(step) | {"values": sum(param.numel() for param in own.model.parameters())}
if job.is_chief:
    print("measured", json.dumps(found | {"profile": profile(step) if options.profile else ""}), flush=True)
while True:
    step()
