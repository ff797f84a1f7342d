"""One NVIDIA GPU as a `Device`: its streams, its memory, and CUDA graphs."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import cupy
import cupyx
import numpy as np
import numpy.typing as npt
from cupy.cuda import nvtx

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.device import SIDE_LANES
from pscluster.worker.engine.base.shapes import Array, Shape
from pscluster.worker.engine.cuda.control import RingControl
from pscluster.worker.engine.cuda.lanes import CudaLane
from pscluster.worker.engine.cuda.operations import CudaOperations

EAGER = "PSCLUSTER_EAGER"
"""With this variable set, no graphs are made, so that a profiler sees each layer's range at every step."""


class CudaDevice(CudaOperations):
    """Owns a GPU's streams and the memory pool for temporaries. `open_device` makes it."""

    def __init__(self, name: str) -> None:
        """The process has been confined to the GPU of this name, which CUDA therefore numbers 0."""
        self.name = name
        self.xp: ModuleType = cupy
        try:
            cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise InputError(f"{name} cannot be used: CUDA does not start here ({error})") from None
        self._gpu = cupy.cuda.Device(0)
        self._gpu.use()
        self.has_bf16 = int(self._gpu.compute_capability) >= 80
        self._main, self._sides = CudaLane(priority=-1), [CudaLane() for _ in range(SIDE_LANES)]
        super().__init__(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), self._main)
        self.stream, self._uploads = self._main.stream, cupy.cuda.Stream(non_blocking=True)
        self._turns: deque[CudaLane] = deque()
        self._forked: set[CudaLane] = set()
        self.temporaries = cupy.cuda.MemoryPool()
        """What layers allocate as they run. Graphs keep those addresses, so nothing else may get them."""
        self.activate()

    def activate(self) -> None:
        self._gpu.use()
        self.stream.use()

    def synchronize(self) -> None:
        self.stream.synchronize()

    def allocate(self, nbytes: int) -> Array:
        cupy.get_default_memory_pool().free_all_blocks()
        return cupy.empty(nbytes, np.uint8)

    def from_host(self, array: npt.NDArray[Any]) -> Array:
        self.activate()
        copy = cupy.empty(array.shape, array.dtype)
        self.upload(array, copy)
        return copy

    def to_host(self, array: Array) -> npt.NDArray[Any]:
        self.activate()
        return array.get(self.stream, order="C", blocking=True)

    def upload(self, array: npt.NDArray[Any], out: Array) -> None:
        out.set(np.ascontiguousarray(array, out.dtype).reshape(out.shape), self.stream)
        self.synchronize()

    def staging(self, shape: Shape, dtype: type) -> tuple[npt.NDArray[Any], Array]:
        self.activate()
        self.synchronize()  # The pool may hand out what queued work still uses, and copies do not wait.
        return cupyx.empty_pinned(shape, dtype), cupy.empty(shape, dtype)

    def send(self, pairs: Sequence[tuple[npt.NDArray[Any], Array]]) -> Any:
        self._gpu.use()
        for host, table in pairs:
            table.data.copy_from_host_async(host.ctypes.data, host.nbytes, self._uploads)
        return self._uploads.record()

    def mark(self) -> Any:
        return self.stream.record()

    def follow(self, mark: Any) -> None:
        if mark is not None:
            self.stream.wait_event(mark)

    def wait(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()

    def control(self, dtype: np.dtype[Any]) -> RingControl:
        return RingControl(dtype, self.stream)

    @contextlib.contextmanager
    def working(self, tf32: bool, workspaces: Sequence[Array]) -> Iterator[None]:
        for lane, workspace in zip((self._main, *self._sides), workspaces, strict=False):
            lane.equip(tf32, workspace)
            lane.sums  # noqa: B018  Made here, so that they are not among the temporaries.
        self._turns.extend(self._sides[: max(0, len(workspaces) - 1)])
        try:
            with cupy.cuda.using_allocator(self.temporaries.malloc):
                yield
        finally:
            self.join()
            self._turns.clear()
            for lane in (self._main, *self._sides):
                lane.equip(False, None)

    @property
    def _has_side_lanes(self) -> bool:
        return bool(self._turns)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        if not self._turns or self._lane is not self._main:
            yield
            return
        self._turns.rotate()
        self._lane = side = self._turns[0]
        side.stream.wait_event(self.stream.record())
        self._forked.add(side)
        side.stream.use()
        try:
            yield
        finally:
            self._lane = self._main
            self.stream.use()

    def join(self) -> None:
        while self._forked:
            self.stream.wait_event(self._forked.pop().stream.record())

    @contextlib.contextmanager
    def labelled(self, layer: str, forward: bool) -> Iterator[None]:
        nvtx.RangePush(f"{layer} {'forward' if forward else 'backward'}")
        try:
            yield
        finally:
            nvtx.RangePop()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        if os.environ.get(EAGER):
            return work
        self.stream.begin_capture()
        try:
            work()
        except BaseException:
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                self.stream.end_capture()
            raise
        return functools.partial(self.stream.end_capture().launch, self.stream)

    def timer(self) -> Callable[[], Callable[[], float]]:
        return self._main.timer()
