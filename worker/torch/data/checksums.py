"""Sums over what the workers must have alike, though it is never sent: samples, and tensors in no state_dict.

Processors and image decoders round differently, so the coordinator compares these with a tolerance.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pscluster.common.protocol.messages import Marks
from pscluster.worker.torch.state.tensors import clean

MAX_VALUES, MAX_PARTS, MAX_TENSORS = 1 << 16, 8, 512

_SAME_DATA = (
    "; give every worker the same data in the same order: sort lists of files and sets, "
    "and seed what splits or makes the data"
)
_SAME_TENSOR = "; it is in no state_dict, so make it a persistent buffer, or fill it alike on every worker"


def _sums(tensor: Tensor) -> tuple[float, float]:
    """A sum with changing signs, which shows the order of the values too, and their norm."""
    flat = tensor.detach().reshape(-1)
    values = flat[:: len(flat) // MAX_VALUES + 1].cpu().double().nan_to_num(0, 0, 0).clamp(-1e20, 1e20)
    return float(values @ torch.arange(len(values), device="cpu").double().square().cos()), float(
        values.norm()
    )


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_complex() or value.is_quantized or value.is_nested)
    )


def _parts(sample: Any) -> Iterator[tuple[float, float]]:
    if isinstance(sample, Mapping | list | tuple):
        for part in sample.values() if isinstance(sample, Mapping) else sample:
            yield from _parts(part)
    elif isinstance(sample, str) and "/" not in sample:  # A path may differ from host to host.
        yield float(zlib.crc32(sample.encode(errors="replace"))), 0.0
    elif isinstance(sample, int | float | np.number | np.ndarray) and np.asarray(sample).dtype.kind in "biuf":
        yield _sums(torch.from_numpy(np.array(sample, np.float64)))
    elif _is_plain(sample):
        yield _sums(sample)


def sample_sums(samples: Any) -> list[tuple[float, float]]:
    """Takes the place of a `collate_fn`."""
    return [sums for sums, _ in zip(_parts(samples), range(MAX_PARTS), strict=False)]


def sample_marks(readings: Mapping[int, list[list[tuple[float, float]]]]) -> Marks:
    """`readings` has, by index, the `sample_sums` of several readings of one sample.

    A part that varies for any sample is augmented, perhaps by a generator that nobody can seed. It is left
    out for all of them, since a coin may well fall the same way a few times.
    """
    varying = {
        number
        for first, *others in readings.values()
        for other in others
        for number, (one, two) in enumerate(itertools.zip_longest(first, other, fillvalue=(math.nan, 0.0)))
        if not math.isclose(one[0], two[0], abs_tol=1e-6 * one[1])
    }
    return tuple(
        (f"sample {index} of its dataset differs (in part {number + 1}){_SAME_DATA}", total, norm)
        for index, (first, *_) in readings.items()
        for number, (total, norm) in enumerate(first)
        if number not in varying
    )


def tensor_marks(model: nn.Module) -> Marks:
    found: list[tuple[str, Any]] = []
    for prefix, module in model.named_modules():
        # A hook, such as that of weight_norm, computes such a tensor anew before each pass.
        attributes = {} if module._forward_pre_hooks else vars(module)
        unsaved = {name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)}
        found += [
            (clean(f"{prefix}.{name}").lstrip("."), own) for name, own in (attributes | unsaved).items()
        ]
    saved = {own.data_ptr() for own in model.state_dict().values() if _is_plain(own)}
    plain = [
        (name, own)
        for name, own in found
        if _is_plain(own) and not own.grad_fn and own.data_ptr() not in saved
    ]
    return tuple(
        (f"its tensor {name} differs{_SAME_TENSOR}", *_sums(own)) for name, own in plain[:MAX_TENSORS]
    )
