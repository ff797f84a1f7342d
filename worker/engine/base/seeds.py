"""Randomness as a function of names and counters, so that it cannot depend on who computes a sample."""

import hashlib
import math

import numpy as np
import numpy.typing as npt

from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base.shapes import Shape

# SplitMix64's constants. cpu/kernels.py and cuda/kernels/common.cuh compute the same hash.
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def derive_key(seed: int, name: str, step: int = 0) -> int:
    """64 bits for one tensor, or for one layer at one step."""
    digest = hashlib.blake2b(f"{seed} {step} {name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def dropout_threshold(rate: float) -> int:
    """An element is kept if its hash is at least this."""
    return int(rate * 2.0**64)


def dropout_mask(
    seed: int, step: int, layer: str, first: int, shape: Shape, rate: float
) -> npt.NDArray[np.bool_]:
    """Which elements the dropout layer of that name keeps, on either device.

    `shape` is [n, features] or [n, C, H, W], and `first` is the first sample's place in the global batch.
    """
    bits = random_bits(derive_key(seed, layer, step), first, shape[0], math.prod(shape[1:]))
    return (bits >= np.uint64(dropout_threshold(rate))).reshape(shape)


def random_bits(key: int, first: int, n: int, count: int) -> npt.NDArray[np.uint64]:
    """[n, count] hashes, for the samples from place `first` on."""
    sample_keys = _hash(np.array([key], np.uint64), np.arange(first, first + n, dtype=np.uint64))
    return _hash(sample_keys[:, None], np.arange(count, dtype=np.uint64))


def uniform(key: int, first: int, n: int, count: int) -> npt.NDArray[np.float32]:
    """[n, count] numbers between 0 and 1, and never either."""
    return ((random_bits(key, first, n, count) >> 41).astype(np.float32) + 0.5) * np.float32(2.0**-23)


def augmentation(form: Form, key: int, first: int, n: int) -> npt.NDArray[np.int64]:
    """The `draws` of `Form.apply`."""
    choices = np.array([form.slack[0] + 1, form.slack[1] + 1, 1 + form.mirror], np.uint64)
    draws = ((random_bits(key, first, n, 3) >> 32) % choices).astype(np.int64)
    if form.corner != "random":
        draws[:, :2] = form.fixed_corner
    return draws


def _hash(key: npt.NDArray[np.uint64], counter: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    bits = key + counter * INCREMENT
    bits = (bits ^ (bits >> 30)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 31)
