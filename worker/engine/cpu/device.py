"""The CPU as a `Device`. Each operation is complete when it returns, so nothing is queued or recorded."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from pscluster.common import trace
from pscluster.common.model.tensors import aligned_zeros
from pscluster.worker.engine.base.shapes import Array, Shape
from pscluster.worker.engine.cpu.operations import CpuOperations

_PLAINLY = contextlib.nullcontext()


class HostControl:
    """A `Control` whose fields are in host memory, so that sending them is enough."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._record = np.zeros(1, dtype)
        self.fields: Mapping[str, Array] = {name: self._record[name][0] for name in dtype.names or ()}

    def send(self, values: tuple[Any, ...]) -> None:
        self._record[0] = values

    def fetch(self) -> None:
        """Does nothing: `send` has put the values in place."""


class CpuDevice(CpuOperations):
    name, has_bf16 = "cpu", True
    xp: ModuleType = np
    stream: Any = None

    def tuning(self) -> AbstractContextManager[None]:
        return _PLAINLY

    def activate(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def allocate(self, nbytes: int) -> Array:
        return aligned_zeros(-(-nbytes // 4)).view(np.uint8)

    def from_host(self, array: npt.NDArray[Any]) -> Array:
        return np.array(array, order="C")

    def to_host(self, array: Array) -> npt.NDArray[Any]:
        return np.array(array, order="C")

    def upload(self, array: npt.NDArray[Any], out: Array) -> None:
        np.copyto(out, array)

    def staging(self, shape: Shape, dtype: type) -> tuple[npt.NDArray[Any], Array]:
        array: npt.NDArray[Any] = np.empty(shape, dtype)
        return array, array

    def send(self, pairs: Sequence[tuple[npt.NDArray[Any], Array]]) -> Any:
        return None

    def mark(self) -> Any:
        return None

    def follow(self, mark: Any) -> None:
        pass

    def wait(self, mark: Any) -> None:
        pass

    def control(self, dtype: np.dtype[Any]) -> HostControl:
        return HostControl(dtype)

    def working(self, tf32: bool, workspaces: Sequence[Array]) -> AbstractContextManager[None]:
        return np.errstate(all="ignore")

    def aside(self) -> AbstractContextManager[None]:
        return _PLAINLY

    def join(self) -> None:
        pass

    def labelled(self, layer: str, forward: bool) -> AbstractContextManager[None]:
        return trace.span(f"{layer} {'forward' if forward else 'backward'}") if trace.ON else _PLAINLY

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def timer(self) -> Callable[[], Callable[[], float]]:
        began = time.perf_counter()

        def stop() -> Callable[[], float]:
            seconds = time.perf_counter() - began
            return lambda: seconds

        return stop
