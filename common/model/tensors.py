"""What a job knows about each tensor of its model."""

import hashlib
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
"""The types in which a tensor can be exported, by their names in safetensors."""

MAX_SKIPPED_IN_A_ROW = 5
ENDLESS = 2**62
"""The last step of a job whose script has not said how long it trains. It ends when the script does."""
LOOP_STATE = "pscluster.loop_state"
"""The hidden tensor that holds a script's parameter groups, scheduler and scaler as JSON."""
MEAN = "mean"
"""The rule of servers that only average: their version t+1 is the mean gradient of step t."""

LastBatch = Literal["short", "dropped", "filled"]
"""What becomes of the samples at an epoch's end that do not make a whole batch."""


class TensorSpec(msgspec.Struct, frozen=True):
    """One named tensor, in the shape in which it is exported. It travels as float32 whatever its `dtype`.

    A `param` goes through the update rule, with the optimiser's rate and weight decay scaled by the
    two multipliers and the options of its parameter `group`. A `buffer` (a batch-norm statistic)
    does not: workers push its new value in place of a gradient, and it becomes their weighted mean.
    `bytes` (a counter, a scheduler's state) are pushed like a buffer, one byte in each float32, and
    become exactly those of the first worker that has a weight.
    """

    name: str
    shape: tuple[int, ...]
    kind: Literal["param", "buffer", "bytes"] = "param"
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    group: int = 0
    dtype: str = "F32"
    """The type in files. Only `bytes` may have one that float32 cannot hold."""
    aliases: tuple[str, ...] = ()
    """Further names of a tied tensor. The export has a copy under each."""
    hidden: bool = False
    """Whether it is stored only in checkpoints, and not in the exported model."""
    gradient_mult: float = 1.0
    """Scales the gradient before weight decay is added. SINGA averages a tied tensor's with it."""

    @property
    def size(self) -> int:
        """The number of float32 values that it travels as."""
        return math.prod(self.shape) * (ITEM_BYTES[self.dtype] if self.kind == "bytes" else 1)


class TableSpec(msgspec.Struct, frozen=True):
    """An embedding table: `dim` values for every int64 key, which start out near normal."""

    name: str
    dim: int
    rule: Literal["sgd", "adagrad", "adam"] = "adagrad"
    std: float = 0.01
    mean: float = 0.0


class Sync(msgspec.Struct, frozen=True):
    """The part of a job's `sync` section that the protocol goes by. Every view carries one."""

    mode: str = "sync"
    """A key of `protocol.modes.MODES`."""
    codec: str = "none"
    """A key of `codec.registry.CODECS`."""
    exact_steps: int = 0
    period: Annotated[int, msgspec.Meta(ge=1)] = 1
    """The steps from one version to the next."""
    staleness: int | None = None
    group_size: Annotated[int, msgspec.Meta(ge=1)] = 1
    scale_rate: bool = False
    stride: Annotated[int, msgspec.Meta(ge=1)] = 1
    """Where the exchange overlaps the steps, the fewest steps from one round's start to the next."""
    auto: bool = False
    """Whether the coordinator chooses the rest, from what the job measures."""


class Model(msgspec.Struct, frozen=True):
    """What a worker declares when it joins. All workers of a job declare the same."""

    tensors: tuple[TensorSpec, ...]
    rule: str
    steps: int
    batch: int
    samples: int | None = None
    """The length of the training set; None where each host has its own."""
    seed: int = 0
    clip_norm: float | None = None
    classes: tuple[str, ...] = ()
    setup: str = ""
    """In words, a script's optimiser and schedule."""
    max_skipped: int = MAX_SKIPPED_IN_A_ROW
    """A step whose gradient is not finite is skipped; so many in a row fail the job."""
    sync: Sync = Sync()
    tables: tuple[TableSpec, ...] = ()
    shuffle: bool = True
    last_batch: LastBatch = "short"
    subset: str = ""
    """A checksum of the indices, if a script trains on a `Subset` of its data."""
    script_seed: int = 0
    """What the global generators were seeded with before a script began."""
    worker_state: bool = False
    """Whether a part of each version lives on the workers: the script's own state, and under the rule `MEAN`
    also the weights and the optimiser's state. Such a script may go on after `steps`."""
    contents: tuple[TensorSpec, ...] = ()
    """Under the rule `MEAN`, the model's tensors as files have them, since `tensors` are only gradients."""
    frozen: tuple[TensorSpec, ...] = ()
    """The tensors that stay on the workers, and are in no step."""
    stores_frozen: bool = True
    pieces: int = 0
    """Each batch is cut into so many fixed pieces. 0 leaves the cut to the workers' shares."""

    @property
    def updates_on_workers(self) -> bool:
        return self.rule == MEAN

    @property
    def step_limit(self) -> int:
        """The step beyond which no view can take the job."""
        return ENDLESS if self.worker_state else self.steps

    def version_from(self, step: int) -> int:
        """Returns the first version at `step` or later. In local mode only the end of a period has one."""
        return min(-(-step // self.sync.period) * self.sync.period, self.step_limit)

    def after(self, step: int) -> int:
        return self.version_from(step + 1)

    def slot(self, step: int) -> int:
        """Returns which of two alternating buffers holds a version."""
        whole, rest = divmod(step, self.sync.period)
        return (whole + bool(rest and step == self.steps)) % 2

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()[:16]

    def difference(self, other: "Model") -> str | None:
        """Says in words the first way in which `other` departs from this model."""
        for own, others in (
            (self.frozen, other.frozen),
            (self.contents, other.contents),
            (self.tensors, other.tensors),
        ):
            if found := tensor_difference(own, others):
                return found
            for mine, theirs in zip(own, others, strict=True):
                if mine != theirs:
                    return f"tensor {theirs.name} has another place or other options"
        for field in self.__struct_fields__:
            if getattr(self, field) != getattr(other, field):
                return f"its {field} is {getattr(other, field)}, not {getattr(self, field)}"
        return None


def tensor_difference(expected: Sequence[TensorSpec], found: Sequence[TensorSpec]) -> str | None:
    """Names the first tensor that is missing, extra or of another shape in `found`."""
    shapes = {tensor.name: tensor.shape for tensor in found}
    for tensor in expected:
        shape = shapes.pop(tensor.name, None)
        if shape is None:
            return f"it has no tensor {tensor.name}"
        if shape != tensor.shape:
            return f"its tensor {tensor.name} has shape {list(shape)}, not {list(tensor.shape)}"
    return f"it has an extra tensor {next(iter(shapes))}" if shapes else None


def aligned_zeros(*shape: int) -> Floats:
    """Returns zeros that start on a cache line, as the update kernels need of what they write."""
    size = math.prod(shape)
    raw = np.zeros(size + 16, np.float32)
    skip = -raw.ctypes.data % 64 // 4
    return raw[skip : skip + size].reshape(shape)
