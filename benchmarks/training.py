"""Whole jobs of the layer engine on one GPU, through `ps-launch`, with warm caches.

python -m benchmarks.training [lenet] [alexnet [streamed]] [--precision tf32] [--servers 12 ...]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.jobs import hardware
from benchmarks.mnist import DATA
from pscluster.deploy.placement.devices import look
from pscluster.worker.data.formats.write import datum, numbered, write_lmdb
from pscluster.worker.engine.train.loader import RESIDENT_BYTES
from tests.harness import Run

ALONE = {"cluster__workers": 1, "cluster__servers": 0, "cluster__gpus": "only"}
BATCH, IMAGE = 256, (3, 256, 256)


def lenet(folder, options):
    keys = {**ALONE, "data__folder": DATA, "train__precision": options.precision}
    Run("lenet", folder / "warm", cwd=folder, train__steps=500, **keys).wait()
    began = time.perf_counter()
    run = Run("lenet", folder / "lenet", cwd=folder, **keys)
    run.process.wait(300)
    seconds, result = time.perf_counter() - began, run.wait().result
    training = run.events("test")[-1]["time"] - run.events("view")[0]["time"]
    print(
        f"LeNet, {result['steps']:,} steps: {training:.2f} s of training with its {len(run.events('test'))} "
        f"tests, {seconds:.2f} s in all; accuracy {result['metrics']['test_accuracy']:.2%}"
    )


def alexnet(folder, options):
    random, few = np.random.default_rng(0), RESIDENT_BYTES // int(np.prod(IMAGE)) // BATCH * BATCH
    images = random.integers(256, size=(64, *IMAGE), dtype=np.uint8)
    for name, count in {"few": few, **({"many": 2 * few} if "streamed" in options.parts else {})}.items():
        write_lmdb(folder / f"{name}_lmdb", numbered(datum(images[i % 64], i % 1000) for i in range(count)))

    def speed(label, data, **keys):
        source = {"path": str(folder / f"{data}_lmdb"), "mean": 128, "crop": 227, "mirror": True}
        keys = {**ALONE, "train__batch": BATCH, **keys}
        run = Run(
            "alexnet",
            folder / label,
            cwd=folder,
            data=json.dumps({"train": source}),
            train__steps=options.steps * BATCH // keys["train__batch"],
            train__test_every="null",
            train__precision=options.precision,
            optimizer__lr=1e-4,
            checkpoint__every=0,
            **keys,
        ).wait(seconds=300)
        points = [json.loads(line) for line in (run.out / "metrics.jsonl").read_text().splitlines()]
        first, last = points[len(points) // 5], points[-len(points) // 10]
        return keys["train__batch"] * (last["step"] - first["step"]) / (last["time"] - first["time"])

    resident = speed("resident", "few")
    print(f"AlexNet, data on the GPU: {resident:,.0f} samples/s")
    if "streamed" in options.parts:
        streamed = speed("streamed", "many")
        print(f"AlexNet, streamed from an LMDB: {streamed:,.0f} samples/s ({streamed / resident:.0%})")
    cases = {"the defaults": {"cluster__servers": "null"}}
    for count in options.servers:
        cases[f"the update on {count} servers"] = {"cluster__servers": count, "cluster__update": "servers"}
    for number, (words, keys) in enumerate(cases.items()):
        two = speed(f"two-{number}", "few", train__batch=2 * BATCH, cluster__workers=2, **keys)
        print(f"AlexNet, two workers, {words}: {two:,.0f} samples/s; {resident / two:.3f}x two steps of one")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["lenet", "alexnet", "streamed"])
    parser.add_argument("--precision", default="tf32")
    parser.add_argument("--servers", type=int, nargs="*", default=[], help="also let so many servers update")
    parser.add_argument("--steps", type=int, default=400, help="of one AlexNet worker")
    options = parser.parse_args()
    print(f"{look().gpus[0].name}, {hardware()}; {options.precision}")
    with tempfile.TemporaryDirectory() as folder:
        for part in (lenet, alexnet):
            if part.__name__ in options.parts:
                part(Path(folder), options)


if __name__ == "__main__":
    main()
