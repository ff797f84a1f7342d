"""Compiles and tunes before a worker joins, so that the others do not wait for it."""

import numpy as np

from pscluster.common.model.plan import Layout
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.train.batches import Batches

TRIAL_SECONDS = 0.05
"""Trial passes stop growing at the first that takes so long."""


def warm_up(
    net: Net, batches: Batches, size: int, *, trial: bool, accumulate: bool
) -> tuple[tuple[int, float], ...]:
    """Prepares for passes of `size` samples. A trial returns the seconds that several sizes took.

    Passes that `accumulate` need more memory, which is thus taken once.
    """
    device, layout = net.device, Layout(net.graph.tensors)
    params, grads = (layout.split(device.xp.zeros(layout.size, np.float32)) for _ in range(2))
    gpu = device.name != "cpu"

    def timed(n: int) -> float:
        own = net.begin(params, grads, batches.any_samples(n), Position(scale=0.0), accumulate=accumulate)
        stop = device.timer()
        own.finish()
        return stop()()

    with device.tuning():
        timed(size if gpu else 1)  # On a CPU any size loads the kernels, while a GPU has plans for each.
    timings: list[tuple[int, float]] = []
    n = 1
    while trial and (len(timings) < 2 or (timings[-1][0] < size and timings[-1][1] < TRIAL_SECONDS)):
        timings.append((n, min(timed(n) for _ in range(3))))
        n = max(2, size if gpu else min(size, n * 8))
    net.take_totals()
    net.forget()
    params.clear()
    grads.clear()
    device.allocate(0)
    return tuple(timings)
