"""What the engine and its layers may ask of a device. ../devices.py opens one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from pscluster.worker.engine.base.operations import Operations
from pscluster.worker.engine.base.shapes import Array, Shape

SIDE_LANES = 3
"""A GPU has this many streams for work that is done `aside`."""


class Control(Protocol):
    """The few numbers that differ from one run of recorded work to the next."""

    fields: Mapping[str, Array]
    """The numbers' arrays on the device."""

    def send(self, values: tuple[Any, ...]) -> None:
        """Queues one value for each field, for the next `fetch` that runs."""

    def fetch(self) -> None: ...


class Device(Operations, Protocol):
    """One CPU budget or one GPU. One thread at a time may use it, and another may `wait` and `send`.

    A GPU only queues work. A mark is a point in such a queue; on a CPU it is None.
    """

    name: str
    xp: ModuleType
    """NumPy or CuPy, for element-wise work."""
    stream: Any
    """The CuPy stream that carries a GPU's work; None on the CPU."""
    has_bf16: bool
    """Whether it can run a bf16 job. A CPU can, since it computes every precision in float32."""

    def tuning(self) -> AbstractContextManager[None]:
        """Surrounds passes whose new convolutions are worth timing, which takes about a second for each."""

    def activate(self) -> None:
        """Makes this GPU and its stream current in the calling thread."""

    def synchronize(self) -> None: ...

    def allocate(self, nbytes: int) -> Array:
        """Returns a block of uint8. A GPU first gives back the memory that it keeps unused."""

    def from_host(self, array: npt.NDArray[Any]) -> Array:
        """Returns a C-contiguous copy on the device. Like `to_host` and `upload`, it waits for the copy."""

    def to_host(self, array: Array) -> npt.NDArray[Any]:
        """Returns a C-contiguous copy on the host."""

    def upload(self, array: npt.NDArray[Any], out: Array) -> None:
        """Copies into `out`, in its dtype."""

    def staging(self, shape: Shape, dtype: type) -> tuple[npt.NDArray[Any], Array]:
        """Returns an array on the host, and the one on the device that `send` copies it to."""

    def send(self, pairs: Sequence[tuple[npt.NDArray[Any], Array]]) -> Any:
        """Copies parts of staging arrays, beside the work. Returns the mark after that."""

    def mark(self) -> Any: ...

    def follow(self, mark: Any) -> None:
        """Makes later work wait for the mark."""

    def wait(self, mark: Any) -> None: ...

    def control(self, dtype: np.dtype[Any]) -> Control: ...

    def working(self, tf32: bool, workspaces: Sequence[Array]) -> AbstractContextManager[None]:
        """Surrounds all operations. With several workspaces, what is done `aside` runs beside the rest."""

    def aside(self) -> AbstractContextManager[None]:
        """Runs the work within beside the rest.

        It waits for all earlier work that was not aside, and later work waits for it only after `join`.
        With exactly two workspaces, it also waits for what was aside. The end of `working` joins.
        """

    def join(self) -> None: ...

    def labelled(self, layer: str, forward: bool) -> AbstractContextManager[None]:
        """Names the work within, for a profiler."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that does the same as `work`, which must have run once. Nothing is run now."""

    def timer(self) -> Callable[[], Callable[[], float]]:
        """`timer()` starts, calling that stops, and calling its result waits and gives the seconds."""
