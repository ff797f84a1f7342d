"""What a layer is told of the memory that it may plan for, and what it is given when it runs."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from pscluster.worker.engine.base.shapes import Array, Shape

if TYPE_CHECKING:
    from pscluster.worker.engine.base.device import Device


class Use(NamedTuple):
    """How one pass uses a layer."""

    n: int
    gpu: bool
    dtype: type
    """The type of its inputs and output, and of their gradients."""
    training: bool
    relu: bool
    """Whether it also does the work of the ReLU that follows."""
    learns: bool
    passes_back: bool
    """`learns` says that backward must find the tensors' gradients, and `passes_back` that it must find an
    input's.
    """


class Room(NamedTuple):
    """Memory of a layer's own.

    Only with the span `both` does it keep its contents from forward to backward.
    """

    shape: Shape
    span: Literal["forward", "backward", "both"] = "both"
    dtype: type = np.float32


@dataclass(slots=True)
class Call:
    """One layer's arrays, all on the device and C-contiguous. A batch of images is [n, H, W, C].

    The same call serves every step. On a GPU the layer's work is recorded once and then replayed, so it
    must not depend on anything but these arrays, and must not read them on the host.
    """

    device: "Device"
    use: Use
    inputs: Sequence[Array]
    params: Sequence[Array]
    output: Array
    rooms: Mapping[str, Array]
    key: Array
    """For the device's random operations: the step's key, and the first sample's place in the batch."""
    dy: Array = None
    """The output's gradient, which backward may overwrite. A loss has one value here, to multiply by."""
    dx: Sequence[Array] = ()
    """Backward fills each input's gradient, except where this has None."""
    grads: Sequence[Array] = ()
    """Backward fills each parameter's gradient. This is empty if all of them are frozen."""

    @property
    def xp(self) -> ModuleType:
        """NumPy or CuPy."""
        return self.device.xp

    @property
    def training(self) -> bool:
        return self.use.training

    def aside(self) -> AbstractContextManager[None]:
        """Surrounds work that only fills `grads`.

        A GPU may run it beside the rest, and beside other such work.
        """
        return self.device.aside() if self.use.passes_back else nullcontext()
