"""Logs figures that are hard to draw. It is slow until the file `hurry` exists, and raises at step 4,500."""

import math
import os
import time

import numpy as np

import pscluster

LONG_NAME = "validation/perplexity_on_the_held_out_wikipedia_set"


def figures(step):
    return {
        "tiny": -1.25e-4 * (1 + step / 9000),
        "huge": 1.25e15 * (1 + step / 1e5),
        "rate": 3e-4 * (1 - step * 1e-8),
        "test_accuracy": 85 if step else 0.5,
        "val_accuracy": 0.85,
        "spiky": 9 if step in (701, 2222, 3903) else 1 + math.sin(step) / 10,
        "lone": {1501: math.nan, 3001: math.inf}.get(step, 1),
        LONG_NAME: 32 + 46_968 * math.exp(-step / 150),
    }


if __name__ == "__main__":
    count, client = np.zeros(1, np.float32), pscluster.Client()
    client.register({"count": count}, samples=8, batch=4, steps=5000, optimizer={"type": "sgd", "lr": 1})
    while client.pull():
        if (step := int(count[0])) == 4500:
            raise ValueError('</script><img src=x onerror="window.hit=1"> \'é\u2028<!--')
        if step < 600 and not os.path.exists("hurry"):
            time.sleep(0.5)
        client.log(**figures(step))
        client.push({"count": -np.ones(1, np.float32)}, loss=30 if step == 2501 else 1)
