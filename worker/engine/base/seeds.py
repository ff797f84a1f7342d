"""Randomness as a function of names and counters, so that it cannot depend on who computes a sample."""

import hashlib

import numpy as np
import numpy.typing as npt

from pscluster.common.splitmix import GOLDEN, mix
from pscluster.worker.data.samples.form import Form


def derive_key(seed: int, name: str, step: int = 0) -> int:
    """Returns 64 bits for one tensor, or for one layer at one step."""
    digest = hashlib.blake2b(f"{seed} {step} {name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def dropout_threshold(rate: float) -> int:
    """Returns the least hash with which dropout keeps an element."""
    return int(rate * 2.0**64)


def random_bits(key: int, first: int, n: int, count: int) -> npt.NDArray[np.uint64]:
    """Returns [n, count] hashes, for the samples from place `first` on."""
    sample_keys = mix(np.uint64(key) + np.arange(first, first + n, dtype=np.uint64) * GOLDEN)
    return mix(sample_keys[:, None] + np.arange(count, dtype=np.uint64) * GOLDEN)


def uniform(key: int, first: int, n: int, count: int) -> npt.NDArray[np.float32]:
    """Returns [n, count] numbers between 0 and 1, and never either."""
    return ((random_bits(key, first, n, count) >> 41).astype(np.float32) + 0.5) * np.float32(2.0**-23)


def augmentation(form: Form, key: int, first: int, n: int) -> npt.NDArray[np.int64]:
    """Returns the `draws` of `Form.apply`."""
    choices = np.array([form.slack[0] + 1, form.slack[1] + 1, 1 + form.mirror], np.uint64)
    draws = ((random_bits(key, first, n, 3) >> 32) % choices).astype(np.int64)
    if form.corner != "random":
        draws[:, :2] = form.fixed_corner
    return draws
