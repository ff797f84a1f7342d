"""What `ps-model` and a scoring process say to each other, through pipes that may run over ssh."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from pscluster.worker.data.samples.form import Form, Input
from pscluster.worker.engine.graph.stages import Precision
from pscluster.worker.tools.predict.scorer import Task

BEAT_SECONDS = 1.0

Dtype = Literal["uint8", "float32", "int64"]


class Packed(msgspec.Struct):
    """An array as it travels in a message."""

    dtype: Dtype
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        return cls(array.dtype.name, array.shape, np.ascontiguousarray(array).data.cast("B"))  # type: ignore[arg-type]

    @property
    def array(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class PackedForm(msgspec.Struct):
    """An input's `Form` as it travels in a message."""

    stored: tuple[int, ...]
    dtype: Dtype
    terms: dict[str, Packed]
    crop: tuple[int, int] | None
    corner: Literal["random", "centre", "top_left"]
    mirror: bool

    @classmethod
    def of(cls, form: Form) -> Self:
        terms = {
            name: Packed.of(term) for name in ("mean", "gain") if (term := getattr(form, name)) is not None
        }
        return cls(form.stored, np.dtype(form.dtype).name, terms, form.crop, form.corner, form.mirror)  # type: ignore[arg-type]

    @property
    def form(self) -> Form:
        mean, gain = (
            self.terms[name].array.copy() if name in self.terms else None for name in ("mean", "gain")
        )
        return Form(self.stored, np.dtype(self.dtype).type, mean, gain, self.crop, self.corner, self.mirror)


class Setup(msgspec.Struct, tag=True):
    """A `Task` that names no file. The weights follow, and then the batches."""

    model: str
    plugins: list[bytes]
    inputs: dict[str, dict[str, Input]]
    forms: dict[str, PackedForm]
    phase: str
    outputs: tuple[str, ...]
    batch: int
    seed: int
    precision: Precision
    device: str = "cpu"
    threads: int = 1
    patience: float | None = None
    """The process ends after so long a silence."""

    @classmethod
    def of(cls, task: Task) -> Self:
        model = task.model.model_copy(update={"weights": None, "plugins": None}).model_dump_json()
        plugins = [Path(path).read_bytes() for path in task.model.plugins or ()]
        inputs = {name: dict(phase.inputs) for name, phase in task.graph.phases.items()}
        forms = {name: PackedForm.of(form) for name, form in task.forms.items()}
        return cls(model, plugins, inputs, forms, *task[3:])


class Weights(msgspec.Struct, tag=True):
    start: int
    values: Packed
    last: bool


class Batch(msgspec.Struct, tag=True):
    first: int
    inputs: dict[str, Packed]


class ScorerBeat(msgspec.Struct, tag=True):
    pass


class ScorerReady(msgspec.Struct, tag=True):
    pass


class Done(msgspec.Struct, tag=True):
    first: int
    outputs: dict[str, Packed]
    totals: Mapping[str, float]


class Failed(msgspec.Struct, tag=True):
    why: str


Order = Setup | Weights | Batch | ScorerBeat
Report = ScorerReady | Done | Failed | ScorerBeat
