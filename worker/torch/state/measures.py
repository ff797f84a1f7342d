"""The norms and maxima by which a step's checks notice edits. They stay on the device, and nothing waits.

PyTorch makes an object for each tensor's result. For hundreds of tensors that takes a millisecond, and a step
measures them several times. So on a GPU a kernel of our own measures those of float32.
"""

import ctypes
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from pscluster.worker.runtime.cuda_driver import Driver

log = logging.getLogger(__name__)

CUDA_MAJOR = str(torch.version.cuda).partition(".")[0]
MOST_ARRAYS, PARTS, THREADS = 240, 128, 256
"""A launch names its arrays in its arguments, which have room for 4 KiB."""
_Arrays = ctypes.c_int64 * (2 * MOST_ARRAYS)
Table = npt.NDArray[np.int64]


def _table_of(tensors: Sequence[Tensor]) -> Table:
    """Returns each tensor's address and length, and then enough zeros to fill a launch's arguments."""
    count = len(tensors)
    table = np.zeros((count + MOST_ARRAYS, 2), np.int64)
    table[:count, 0], table[:count, 1] = [*map(Tensor.data_ptr, tensors)], [*map(Tensor.numel, tensors)]
    return table


class _Kernels:
    def __init__(self, device: torch.device) -> None:
        self._device, self._driver = device, Driver(device.index)
        source = Path(__file__).with_suffix(".cu").read_text()
        self._measure, self._join = self._driver.build(source, CUDA_MAJOR, "measure", "join")

    def run(self, table: Table) -> Tensor:
        """Returns a row of norms and a row of maxima."""
        count, launch, number = len(table) - MOST_ARRAYS, self._driver.launch, ctypes.c_int64
        parts = torch.empty(2 * count * PARTS, dtype=torch.float32, device=self._device)
        out, stream = parts.new_empty((2, count)), torch.cuda.current_stream(self._device).cuda_stream
        with self._driver.current():
            for first in range(0, count, MOST_ARRAYS):
                arrays = _Arrays.from_buffer(table[first:].data)
                blocks = min(MOST_ARRAYS, count - first) * PARTS
                own_parts = number(parts.data_ptr() + 8 * first * PARTS)
                launch(self._measure, blocks, THREADS, stream, arrays, own_parts)
            arguments = number(parts.data_ptr()), number(out.data_ptr()), number(count)
            launch(self._join, -(-count // 32), 32, stream, *arguments)
        return out


@functools.cache
def _kernels(device: torch.device) -> _Kernels | None:
    try:
        return _Kernels(device)
    except OSError as error:
        log.info("cannot build a kernel for this GPU (%s), so a step's checks take longer", error)
        return None


def _fits_kernel(tensor: Tensor) -> bool:
    return (
        tensor.dtype is torch.float32
        and type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
    )


def _by_pytorch(tensors: list[Tensor], with_maxima: bool) -> Tensor:
    with torch.no_grad():
        found = [*torch._foreach_norm(tensors), *(torch._foreach_max(tensors) if with_maxima else ())]
        return torch.stack(found).float().view(-1, len(tensors))


def _measure(tensors: Sequence[Tensor], *, with_maxima: bool) -> Tensor:
    """A tensor always goes the same way, so that its result does not depend on the others in the list."""
    kernels = _kernels(tensors[0].device) if tensors[0].is_cuda else None
    fits = [own.is_cuda and _fits_kernel(own) for own in tensors] if kernels else []
    if not (kernels and any(fits)):
        return _by_pytorch(list(tensors), with_maxima)
    if all(fits):
        return kernels.run(_table_of(tensors))
    order = sorted(range(len(tensors)), key=fits.__getitem__)
    ordered, split = [tensors[index] for index in order], fits.count(False)
    others = _by_pytorch(ordered[:split], with_maxima)
    both = torch.cat([others, kernels.run(_table_of(ordered[split:]))[: len(others)]], 1)
    return both[:, torch.from_numpy(np.argsort(order)).pin_memory().to(both.device, non_blocking=True)]


def norms(tensors: Sequence[Tensor]) -> Tensor:
    return _measure(tensors, with_maxima=False)[0]


class Norms:
    """Gives `norms` of the same tensors again and again, and inspects them only when one has moved."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._kernels = _kernels(tensors[0].device) if tensors[0].is_cuda else None
        self._addresses: list[int] = []
        self._table: Table | None = None

    def __call__(self) -> Tensor:
        if self._kernels and (addresses := [*map(Tensor.data_ptr, self._tensors)]) != self._addresses:
            fit = all(own.is_cuda and _fits_kernel(own) for own in self._tensors)
            self._addresses, self._table = addresses, _table_of(self._tensors) if fit else None
        if self._kernels and self._table is not None:
            return self._kernels.run(self._table)[0]
        return norms(self._tensors)


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """Returns numbers that even an edit of the sign changes. The tensors are real, and not empty."""
    return _measure(tensors, with_maxima=True).flatten()
