"""Opens a job or a model in any format: ours, Caffe's or SINGA's. Each becomes the same spec."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.document import dump_yaml
from pscluster.common.spec.job import REQUIRED
from pscluster.common.spec.load import LoadedJob, find_job, load_job
from pscluster.common.spec.text import glimpse
from pscluster.worker.data.samples.form import Input

if TYPE_CHECKING:
    from pscluster.worker.engine.graph.build import Graph

Format = Literal["pscluster", "caffe", "singa"]

HEAD_BYTES = 1 << 20
_OURS = re.compile(r"""^["']?(model|data|script)["']?[ \t]*:|\A\s*[{%-]""", re.MULTILINE)
_SINGA = re.compile(r"\b(neuralnet|train_one_batch|updater|train_steps|srclayers)\s*[:{<]")
_CAFFE = re.compile(r"\b(layers?\s*:?\s*[{<]|(train_)?net(_param)?\s*[:{<]|(base_lr|max_iter|input_dim)\s*:)")


class Wish(NamedTuple):
    """What the caller wants of an importer."""

    training: bool = True
    """If False, only the model is wanted, and what keeps the job from being trained is no fault."""
    overrides: Sequence[str] = ()
    """The importer only looks at these. They are applied to the draft afterwards."""
    level: int | None = None
    stages: Sequence[str] = ()
    shape: tuple[int, ...] | None = None
    """The shape of one sample of `data`, for files that do not tell it."""


class Tops(NamedTuple):
    """A row of Caffe's "Memory required for data"."""

    layer: str
    shapes: list[tuple[int, ...]]
    """Each top's shape, with the batch as the first axis. A loss has no axes."""
    nbytes: int
    total: int


@dataclass(frozen=True)
class OpenedJob(LoadedJob):
    """A job from a file of any format. Errors within `located()` name the line that a key came from."""

    format: Format = "pscluster"
    notices: Sequence[str] = ()
    inputs: Mapping[str, Mapping[str, Input]] = field(default_factory=dict)
    """Each phase's inputs, if an imported file tells them without its data."""
    batches: Mapping[str, int] = field(default_factory=dict)
    """The samples of one pass in each phase, as an imported file has them."""
    tops: Callable[[str, int | None], list[Tops]] | None = None
    """For a Caffe net, `tops(phase, batch)` gives its table of data bytes, by default at its own batch."""
    without_gpu: str = ""
    """A notice for the case that no worker gets a GPU."""

    def graph(self) -> "Graph":
        """Returns the model without its data. Raises InputError, already located."""
        from pscluster.worker.engine.graph.build import build_graph

        if self.spec.model is None:
            raise InputError(f"{self.origins.file} has a script, and so no layers to work on")
        if self.format != "pscluster" and not (self.inputs or self.spec.model.inputs):
            problem = "its data cannot be read here, so the shape of a sample is not known"
            raise InputError(f"{self.origins.file}: {problem}; give it with --shape, as in --shape 3,32,32")
        with self.located():
            return build_graph(self.spec.model, self.inputs or None)

    def dump(self) -> str:
        if self.spec.data or self.spec.script:
            return super().dump()
        kept = {"name": True, "model": True, "train": {"batch"}}
        return dump_yaml(self.spec.model_dump(include=kept, exclude_none=True))  # type: ignore[arg-type]


def open_job(job: str, overrides: Sequence[str] = ()) -> OpenedJob:
    """Opens a job to train: whatever `load_job` takes, a Caffe solver or a SINGA job. Raises InputError."""
    opened = _open(job, Wish(True, overrides))
    if not (opened.spec.script or opened.spec.data):
        with opened.located():
            raise InputError(REQUIRED, key=("data",))
    return opened


def open_model(
    model: str,
    overrides: Sequence[str] = (),
    *,
    level: int | None = None,
    stages: Sequence[str] = (),
    shape: Sequence[int] | None = None,
) -> OpenedJob:
    """Opens a job for its model.

    Unlike `open_job`, it takes a Caffe net, and a job with `model.inputs` alone. So `spec.data` may be None,
    or may name absent files. `shape` is that of a sample of `data`, for imported files that do not tell it.
    """
    return _open(model, Wish(False, overrides, level, stages, tuple(shape) if shape else None))


def format_of(path: Path) -> Format:
    """Tells a job's format by its content, since these files go by many names, or else by its suffix."""
    if path.suffix in (".py", ".yaml", ".yml") or not path.is_file():
        return "pscluster"
    try:
        with path.open("rb") as file:
            text = glimpse(file.read(HEAD_BYTES))
    except OSError:
        return "pscluster"
    if is_binary(text):  # Only Caffe's have such a form.
        return "caffe"
    text = re.sub(r"#.*", "", text.replace("\r", "\n"))
    if _SINGA.search(text):
        return "singa"
    if not _OURS.search(text) and _CAFFE.search(text):
        return "caffe"
    if path.suffix in (".prototxt", ".pbtxt", ".caffemodel"):
        return "caffe"
    return "singa" if path.suffix == ".conf" and not _OURS.search(text) else "pscluster"


def is_binary(text: str) -> bool:
    return "\0" in text or bool(re.search(r"[\x01-\x08\x0e-\x19]", text[:4096]))


def _open(name: str, wish: Wish) -> OpenedJob:
    path = find_job(name)
    kind = format_of(path)
    if kind != "caffe" and (wish.level is not None or wish.stages):
        raise InputError(f"levels and stages belong to Caffe's nets, and {path} is not one; drop them")
    if kind != "pscluster":
        return import_module(f"{__package__}.{kind}").translate(path, wish)
    job = load_job(name, wish.overrides)
    return OpenedJob(job.spec, job.path, job.origins)
