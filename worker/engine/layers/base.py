"""What a layer is, what it is given when it runs, and the registry of layer types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import TensorSpec
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.initial import Init, scheme_of
from pscluster.worker.engine.base.shapes import Array, Shape, Window2d, describe, stored_shape
from pscluster.worker.engine.layers.options import LearnedOptions, Options, Param

OptionsT = TypeVar("OptionsT", bound=Options)
LayerT = TypeVar("LayerT", bound="type[Layer[Any]]")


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
    """Whether backward must find the tensors' gradients."""
    passes_back: bool
    """Whether backward must find an input's gradient."""


class Room(NamedTuple):
    """Memory of a layer's own. The span `both` keeps its contents from forward to backward."""

    shape: Shape
    span: Literal["forward", "backward", "both", "lasting"] = "both"
    """A `lasting` room lies outside the plan and starts as zeros, so the host may use it between passes."""
    dtype: type = np.float32


@dataclass(slots=True)
class Call:
    """One layer's arrays, all on the device and C-contiguous. A batch of images is [n, H, W, C].

    The same call serves every step. On a GPU the layer's work is recorded once and then replayed, so it
    must not depend on anything but these arrays, and must not read them on the host.
    """

    device: Device
    use: Use
    inputs: Sequence[Array]
    params: Sequence[Array]
    output: Array
    rooms: Mapping[str, Array]
    key: Array
    """For the device's random operations: the step's key, and the first sample's place in the batch."""
    dy: Array
    """The output's gradient, which backward may overwrite. A loss has one value here, to multiply by."""
    dx: Sequence[Array]
    """Backward fills each input's gradient, except where this has None."""
    grads: Sequence[Array]
    """Backward fills each parameter's gradient. This is empty if all of them are frozen."""

    @property
    def xp(self) -> ModuleType:
        """NumPy or CuPy."""
        return self.device.xp

    @property
    def training(self) -> bool:
        return self.use.training

    def aside(self) -> AbstractContextManager[None]:
        """Surrounds work that only fills `grads`. A GPU may run it beside any other work, aside or not."""
        return self.device.aside() if self.use.passes_back else nullcontext()


class Tensor(NamedTuple):
    spec: TensorSpec
    role: str
    init: Init
    fan_in: int


class Layer(ABC, Generic[OptionsT]):
    """A layer's description and arithmetic. It holds no arrays, so one instance serves any device.

    It never writes its inputs or its parameters. The attributes below are safe for any layer as they stand.
    """

    options_class: ClassVar[type[Options]]
    arity: ClassVar[tuple[int, int | None]] = (1, 1)
    """The fewest inputs that it takes, and the most."""
    integer_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that it gets as int64."""
    precision: ClassVar[Literal["float32", "either", "narrow"]] = "float32"
    """What it gets in a bf16 job: always float32, either type as its input comes, or always bfloat16."""
    fuses_relu: ClassVar[bool] = False
    reads: Literal["inputs", "output", "both", "neither"] = "both"
    """What backward needs of forward. The rest is overwritten by then."""
    opaque: ClassVar[bool] = False
    """Whether no gradient passes through it."""
    random = False
    """Whether it uses `call.key`."""
    indexes: int | None = None
    """If its first input picks among rows or classes, this is their number."""

    def __init__(self, name: str, options: OptionsT, input_shapes: Sequence[Shape]) -> None:
        self.name = name
        self.options = options
        self.input_shapes = input_shapes
        self.tensors: list[Tensor] = []
        self.output_shape = tuple(self.set_up())
        if len(options.params or ()) > len(self.tensors):
            roles = ", ".join(tensor.role for tensor in self.tensors) or "none"
            raise InputError(f"lists more than the tensors of {name}, which are: {roles}", key=("params",))

    def set_up(self) -> Shape:
        """Adds the tensors and returns one sample's output shape, or raises InputError keyed in the layer."""
        return self.input_shapes[0]

    def rooms(self, use: Use) -> Mapping[str, Room]:
        """Returns the further memory that it needs, which its calls will have under these names."""
        return {}

    def needs(self, use: Use) -> tuple[bool, bool]:
        """Tells whether backward reads the inputs, and whether it reads the output."""
        return self.reads in ("inputs", "both"), self.reads in ("output", "both") or use.relu

    def prepare(self, call: Call) -> None:
        """Runs once, before a call's first use. It may wait, and may overwrite all but the tensors."""

    @abstractmethod
    def forward(self, call: Call) -> None:
        """Fills `call.output`."""

    @abstractmethod
    def backward(self, call: Call) -> None:
        """Fills `call.dx` and `call.grads`. It runs only if one of those is needed."""

    def statistics(self, call: Call, new: Sequence[Array]) -> None:
        """Fills the new value of each tensor that is a buffer. It is called after forward, in training."""
        raise NotImplementedError(f"{type(self).__name__} has buffers, so it must define statistics")

    def add_tensor(
        self,
        role: str,
        shape: Shape,
        init: Init = "xavier",
        *,
        fan_in: int = 1,
        kind: Literal["param", "buffer", "constant"] = "param",
    ) -> None:
        """Appends NAME.ROLE to `call.params`. A role that starts with "bias" has the biases' multipliers."""
        index, given = len(self.tensors), self.options.params or ()
        own = given[index] if index < len(given) else Param.model_construct()

        def multiplier(key: str) -> float:
            value: Any = getattr(self.options, key, 1.0) if getattr(own, key) is None else getattr(own, key)
            return value[role.startswith("bias")] if isinstance(value, list) else value

        init, name = init if own.init is None else own.init, own.name or f"{self.name}.{role}"
        if scheme_of(init) == "bilinear" and len(shape) != 4:
            raise InputError(f"`bilinear` is for a convolution's filters, and {name} is {describe(shape)}")
        if kind == "param":
            rate, decay = multiplier("lr_mult"), multiplier("decay_mult")
            spec = TensorSpec(name, tuple(shape), "param", rate, decay, gradient_mult=own.gradient_mult)
        elif own.lr_mult or own.decay_mult:
            raise InputError(f"{name} is not learned, so it has no multipliers", key=("params", index))
        else:
            spec = TensorSpec(name, shape, kind) if kind == "buffer" else TensorSpec(name, shape, lr_mult=0)
        self.tensors.append(Tensor(spec, role, init, fan_in))

    def add_weight_and_bias(self, options: LearnedOptions, shape: Shape, outputs: int, fan_in: int) -> None:
        self.add_tensor("weight", shape, options.init, fan_in=fan_in)
        if options.bias:
            self.add_tensor("bias", (outputs,), options.bias_init, fan_in=fan_in)

    def like_input(self, use: Use, span: Literal["forward", "backward", "both"]) -> Room:
        return Room(stored_shape(use.n, self.input_shapes[0]), span)

    def check_axis(self, axis: int, key: str = "axis") -> int:
        """Returns an axis of the first input, where the batch is 0. A negative one counts from the end."""
        shape = self.input_shapes[0]
        if not 1 <= (found := axis + (len(shape) + 1) * (axis < 0)) <= len(shape):
            raise InputError(
                f"{self.name} gets samples of {describe(shape)}, whose axes are 1 to {len(shape)}, not "
                f"{axis}; axis 0 is the batch, which workers share",
                key=(key,),
            )
        return found

    def class_axis(self, axis: int | None) -> int:
        """Returns the axis of the classes: by default an image's channels, or else the last axis."""
        return self.check_axis((1 if len(self.input_shapes[0]) == 3 else -1) if axis is None else axis)

    def check_alike(self, verb: str) -> Shape:
        """Returns the shape that all inputs must have."""
        first = self.input_shapes[0]
        for index, shape in enumerate(self.input_shapes):
            if shape != first:
                raise InputError(
                    f"{self.name} cannot {verb} {describe(first)} and {describe(shape)}; give both branches "
                    "one shape, with padding, a 1x1 conv or a dense layer",
                    key=("inputs", index),
                )
        return first

    def image_shape(self) -> Shape:
        """Returns the input's shape, or raises InputError if it is not an image's."""
        shape = self.input_shapes[0]
        if len(shape) != 3:
            kind = "the vector " if len(shape) == 1 else ""
            raise InputError(
                f"{self.name} needs an image, [channels, height, width], but gets "
                f"{kind}{describe(shape)}; give the data an image's shape, and "
                "put this layer before any dense one"
            )
        return shape

    def window_positions(self, window: Window2d, *, ceil: bool = False) -> tuple[int, int]:
        shape = self.image_shape()
        positions = window.positions(shape[1], shape[2], ceil=ceil)
        if min(positions) < 1:
            raise InputError(
                f"the kernel {describe(window.reach)} of {self.name} does not fit its input "
                f"{describe(shape)}; use a smaller kernel or more padding, or shrink the image less before",
                key=("kernel",),
            )
        return positions


class Opaque(Layer[OptionsT]):
    """A layer without tensors through which no gradient passes, so that backward is never called."""

    opaque = True
    reads = "neither"

    def backward(self, call: Call) -> None:
        raise AssertionError(f"{self.name} has no gradient")


LAYERS: dict[str, type[Layer[Any]]] = {}


def register(type_name: str, options: type[Options] = Options) -> Callable[[LayerT], LayerT]:
    """Makes a layer class available to jobs as `type: type_name`, with the keys of `options`."""

    def add(cls: LayerT) -> LayerT:
        if type_name in LAYERS:
            raise ValueError(f"the layer type {type_name!r} is already registered")
        cls.options_class = options
        LAYERS[type_name] = cls
        return cls

    return add
