"""The script that the fault tests train: a small regression net, and a tensor that counts each sample's uses.

Its arguments are a folder, the seconds that a sample takes, the number of samples, and the slow workers.
A worker waits to join while a file `hold-NAME` is in that folder, and writes its step to `step-NAME`.
"""

import sys
import time
from pathlib import Path

import numpy as np

SAMPLES, BATCH, RATE, MOMENTUM, SEED = 1 << 17, 24, 0.01, 0.5, 7
INPUTS, OUTPUTS = 64, 512


def table():
    random = np.random.default_rng(1)
    return (random.normal(size=(997, size)).astype(np.float32) for size in (INPUTS, OUTPUTS))


if __name__ == "__main__":
    import pscluster
    from pscluster.worker.script.participant import participant

    folder, name = Path(sys.argv[1]), participant().session.me.name
    sample_seconds = float(sys.argv[2]) * (4 if name in sys.argv[4:] else 1)
    samples = int(sys.argv[3])
    while (folder / f"hold-{name}").exists():
        time.sleep(0.02)
    x, y = table()
    w, used = np.zeros((INPUTS, OUTPUTS), np.float32), np.zeros(samples, np.float32)
    client = pscluster.Client()
    optimizer = {"lr": RATE, "momentum": MOMENTUM}
    client.register({"w": w, "used": used}, samples=samples, batch=BATCH, seed=SEED, optimizer=optimizer)
    with (folder / f"step-{name}").open("a", buffering=1) as log:
        while step := client.pull():
            rows, count = step.indices % len(x), len(step.indices)
            output = np.tanh(x[rows] @ w)
            error = (output - y[rows]) * (1 - output**2)
            uses = np.bincount(step.indices, minlength=samples)
            time.sleep(sample_seconds * count)
            print(step.number, file=log)
            client.push({"w": x[rows].T @ error / count / 100, "used": -uses / count}, loss=np.mean(error**2))
