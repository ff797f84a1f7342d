"""GPU memory that processes share, by the driver's calls for virtual memory.

Such memory is named by a file descriptor, and the driver counts who has it mapped. The older `cudaIpc`
handles would not do: their memory belongs to one process, and must not be touched once that has freed it.
"""

import contextlib
import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from pscluster.common.model.tensors import Floats
from pscluster.worker.runtime.cuda_driver import Driver
from pscluster.worker.runtime.pool.device import Block

MOST_PARTS, THREADS = 64, 256
_PINNED, _BY_DESCRIPTOR, _ON_DEVICE, _READ_AND_WRITE, _NON_BLOCKING, _DEVICE_MAPPED = 1, 1, 1, 3, 1, 2
_URGENT = -100
"""The driver takes this for the highest priority that a stream can have."""
_NO_FLAGS = c_uint64(0)


class _Properties(ctypes.Structure):
    """The driver's `CUmemAllocationProp`."""

    _fields_ = (
        *((name, c_int) for name in ("kind", "handle_kind", "place", "device")),
        ("for_windows", c_void_p),
        ("flags", c_uint64),
    )


class _Order(ctypes.Structure):
    """The argument of the kernel in average.cu."""

    _fields_ = (
        ("parts", c_uint64 * MOST_PARTS),
        ("targets", c_uint64 * MOST_PARTS),
        ("scales", ctypes.c_float * MOST_PARTS),
        ("flags", c_void_p),
        ("quads", ctypes.c_int64),
        ("part_count", c_int),
        ("target_count", c_int),
    )


class CudaDevice:
    """A `SharedDevice` on one GPU. It owns a stream, so that a sum can run while backward does."""

    def __init__(self, index: int, cuda_major: str) -> None:
        self._driver = driver = Driver(index)
        self._properties = _Properties(_PINNED, _BY_DESCRIPTOR, _ON_DEVICE, index)
        self._access = (c_int * 3)(_ON_DEVICE, index, _READ_AND_WRITE)
        self._grain, self._stream, flags = c_size_t(), c_void_p(), c_void_p()
        with driver.current():
            driver.call("cuMemGetAllocationGranularity", byref(self._grain), byref(self._properties), 0)
            driver.call("cuStreamCreateWithPriority", byref(self._stream), _NON_BLOCKING, _URGENT)
            driver.call("cuMemHostAlloc", byref(flags), c_size_t(4 * (MOST_PARTS + 1)), _DEVICE_MAPPED)
        self._flags = (c_int * (MOST_PARTS + 1)).from_address(flags.value or 0)
        source = Path(__file__).with_name("average.cu").read_text()
        (self._kernel,) = driver.build(source, cuda_major, "average")

    def allocate(self, values: int) -> tuple[Block, int]:
        call, handle, descriptor = self._driver.call, c_uint64(), c_int()
        with self._driver.current(), contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            call("cuMemCreate", byref(handle), self._bytes(values), byref(self._properties), _NO_FLAGS)
            always.callback(call, "cuMemRelease", handle)
            block = self._map(handle, values)
            on_failure.callback(self.free, block)
            self._run("cuMemsetD32Async", c_uint64(block.address), 0, c_size_t(values))
            call("cuMemExportToShareableHandle", byref(descriptor), handle, _BY_DESCRIPTOR, _NO_FLAGS)
            on_failure.pop_all()
        return block, descriptor.value

    def open(self, descriptor: int, values: int) -> Block:
        call, handle = self._driver.call, c_uint64()
        with self._driver.current():
            call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _BY_DESCRIPTOR)
            try:
                return self._map(handle, values)
            finally:
                call("cuMemRelease", handle)

    def free(self, block: Block) -> None:
        with self._driver.current():
            self._driver.call("cuMemUnmap", c_uint64(block.address), self._bytes(block.values))
            self._driver.call("cuMemAddressFree", c_uint64(block.address), self._bytes(block.values))

    def upload(self, host: Floats, block: Block) -> None:
        there, here = c_uint64(block.address), c_void_p(host.ctypes.data)
        self._run("cuMemcpyHtoDAsync_v2", there, here, c_size_t(host.nbytes))

    def download(self, block: Block, host: Floats) -> None:
        there, here = c_uint64(block.address), c_void_p(host.ctypes.data)
        self._run("cuMemcpyDtoHAsync_v2", here, there, c_size_t(host.nbytes))

    def average(
        self, parts: Sequence[Block], scales: Sequence[float], targets: Sequence[Block]
    ) -> list[int] | None:
        """Blocks must start and end at multiples of four values."""
        if max(len(parts), len(targets)) > MOST_PARTS:
            raise OSError(f"one sum takes at most {MOST_PARTS} workers")
        order = _Order(
            tuple(part.address for part in parts),
            tuple(target.address for target in targets),
            tuple(scales),
            ctypes.addressof(self._flags),
            parts[0].values // 4,
            len(parts),
            len(targets),
        )
        ctypes.memset(self._flags, 0, ctypes.sizeof(self._flags))
        with self._driver.current():
            blocks = -(-order.quads // THREADS)
            self._driver.launch(self._kernel, blocks, THREADS, self._stream.value or 0, order)
            self._driver.call("cuStreamSynchronize", self._stream)
        return [index for index in range(len(parts)) if self._flags[index]] if self._flags[-1] else None

    def _run(self, name: str, *arguments: object) -> None:
        with self._driver.current():
            self._driver.call(name, *arguments, self._stream)
            self._driver.call("cuStreamSynchronize", self._stream)

    def _bytes(self, values: int) -> c_size_t:
        return c_size_t(-(-4 * values // self._grain.value) * self._grain.value)

    def _map(self, handle: c_uint64, values: int) -> Block:
        """The mapping keeps the memory alive, so the handle can be released afterwards."""
        call, address, size = self._driver.call, c_uint64(), self._bytes(values)
        with contextlib.ExitStack() as on_failure:
            call("cuMemAddressReserve", byref(address), size, c_size_t(0), c_uint64(0), _NO_FLAGS)
            on_failure.callback(call, "cuMemAddressFree", address, size)
            call("cuMemMap", address, size, c_size_t(0), handle, _NO_FLAGS)
            on_failure.callback(call, "cuMemUnmap", address, size)
            call("cuMemSetAccess", address, size, self._access, c_size_t(1))
            on_failure.pop_all()
        return Block(address.value, values)
