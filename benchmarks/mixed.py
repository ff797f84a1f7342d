"""One GPU worker with and without CPU workers beside it. They must not slow it down.

python -m benchmarks.mixed
"""

import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import yaml

from benchmarks.jobs import hardware
from pscluster.common.spec.load import load_job
from pscluster.deploy.placement.devices import look
from tests.harness import Run

STEPS, REPEATS = 1500, 2


def step_seconds(folder, name, **cluster):
    run = Run(
        folder / "job.yaml", folder / name, cwd=folder, **{f"cluster__{k}": v for k, v in cluster.items()}
    )
    points = [json.loads(line) for line in (run.wait().out / "metrics.jsonl").read_text().splitlines()]
    first, last = points[len(points) // 5], points[-1]
    return (last["time"] - first["time"]) / (last["step"] - first["step"]), run.events("view")[-1]["shares"]


def main():
    print(f"{look().gpus[0].name}, {hardware()}; LeNet, batch 64, 2 CPU workers")
    with tempfile.TemporaryDirectory() as temporary:
        folder, random = Path(temporary), np.random.default_rng(0)
        np.save(folder / "x.npy", random.random((6400, 1, 28, 28), np.float32))
        np.save(folder / "y.npy", random.integers(0, 10, 6400))
        job = {
            "model": load_job("lenet").spec.model.model_dump(),
            "data": {"train": {"inputs": "x.npy", "labels": "y.npy"}},
            "train": {"steps": STEPS},
            "cluster": {"gpus": [0]},
            "checkpoint": {"every": 0},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        for label, servers in (("default servers", "null"), ("2 servers", 2)):
            alone, helped = [], []
            for repeat in range(REPEATS):
                alone.append(step_seconds(folder, f"{servers}-{repeat}-alone", servers=servers)[0])
                seconds, shares = step_seconds(folder, f"{servers}-{repeat}", servers=servers, cpu_workers=2)
                helped.append(seconds)
            ratio = statistics.fmean(helped) / statistics.fmean(alone)
            alone, helped = ("/".join(f"{s * 1e3:.2f}" for s in times) for times in (alone, helped))
            print(f"{label}: alone {alone} ms; with CPU workers {helped} ms, shares {shares}; {ratio:.3f}x")


if __name__ == "__main__":
    main()
