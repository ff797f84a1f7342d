"""The workers' script: least squares on arrays of one library, with a worker that kills itself once."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import pscluster
from pscluster.worker.script.participant import participant

OPTIMIZER = {"type": "adam", "lr": 0.01, "weight_decay": 0.1, "clip_norm": 0.5, "schedule": "linear"}
SAMPLES, BATCH, STEPS = 101, 32, 30


def problem():
    """Inputs, targets, each sample's weight, and the first parameters."""
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(SAMPLES, width)).astype(np.float32) for width in (150, 120))
    params = {
        "w": random.normal(size=(150, 120)) / 12,
        "b": 0.5,
        "idle": np.ones(3),
        "empty": np.ones((0, 2)),
    }
    weights = np.arange(1, SAMPLES + 1, dtype=np.float32) % 7 + 1
    return x, y, weights, {name: np.array(value, np.float32) for name, value in params.items()}


def converter(library):
    if library == "numpy":
        return np.asarray
    if library == "cupy":
        import cupy

        return cupy.asarray
    import torch

    return lambda array: torch.from_numpy(array).to(library.removeprefix("torch-"))


def main(library, marker):
    convert = converter(library)
    *data, params = problem()
    params = {name: convert(value) for name, value in params.items()}
    client = pscluster.Client()
    client.register(params, samples=SAMPLES, batch=BATCH, steps=STEPS, optimizer=OPTIMIZER)
    while step := client.pull():
        if step.number == 9 and participant().session.me.name == "worker-1" and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        x, y, weights = (convert(array[step.indices]) for array in data)
        error = x @ params["w"] + params["b"] - y
        scaled = error * (weights / weights.sum())[:, None] / 120
        grads = {"w": 2 * x.T @ scaled, "b": 2 * scaled.sum()}
        client.push(grads, weight=float(weights.sum()), loss=float((scaled * error).sum()))
    if client.is_chief:
        client.log(bias=params["b"])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
