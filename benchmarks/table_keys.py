"""The keys of the table benchmark, which its workers and its peer share."""

import numpy as np

DIM, RATE = 32, 0.05
TIMED_STEPS, WARM_STEPS = 60, 10


def skewed(rows, count, seed):
    """Zipf's law with exponent 1: key k comes about 1/k as often as the first, and lies anywhere."""
    ranks = (rows ** np.random.default_rng(seed).random(count)).astype(np.int64)
    return ranks * 2_654_435_761 % rows
