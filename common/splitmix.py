"""SplitMix64 (Steele, Lea and Flood, 2014): the hash of tables, random layers and the order of samples.

Stored tables depend on it, and worker/engine/cuda/kernels/common.cuh computes the same on a GPU.
"""

from typing import Any

import numpy as np

GOLDEN, MIX_1, MIX_2 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def mix(x: Any) -> Any:
    """Hashes an array of uint64 or, compiled by Numba, a single one. No two values get the same hash."""
    x = (x ^ (x >> np.uint64(30))) * MIX_1
    x = (x ^ (x >> np.uint64(27))) * MIX_2
    return x ^ (x >> np.uint64(31))
