"""The model that a subcommand is about: its job, its weights, and what is known of its data."""

import contextlib
import dataclasses
import filecmp
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.common.spec.load import load_job
from pscluster.common.spec.model import ModelSpec
from pscluster.common.stored.checkpoint import newest_sound
from pscluster.common.stored.checkpoint_format import WEIGHTS, frozen_path
from pscluster.common.stored.runfolder import RunFolder
from pscluster.worker.compat.open import open_model
from pscluster.worker.data.inspect import DataInfo, stored_data
from pscluster.worker.data.samples.form import TEST, Input
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.graph.build import Graph, build_graph
from pscluster.worker.engine.graph.weights import KEY
from pscluster.worker.tools.terminal import Tell

Inputs = Mapping[str, Mapping[str, Input]]


_FILES_OF_A_SET = [("inputs",), ("labels",), ("path",), ("root",)]


def parse_shape(text: str | None) -> Shape | None:
    if text is None:
        return None
    words = re.split(r"[\s,x]+", text.strip("[]() \t"))
    if not (len(words) <= 8 and all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words)):
        raise InputError(f"--shape {text}: write one sample's sizes, without the batch, such as 3,227,227")
    return tuple(map(int, words))


def weights_in(folder: Path, tell: Tell) -> list[Path]:
    """Returns the files with the newest weights of a run, or with those of a checkpoint. The last one wins.

    A run that was resumed and has not finished again still has its earlier model, beside newer checkpoints.
    """
    run = RunFolder(folder)
    model = [run.model] if run.model.is_file() else []
    if model and (run.read_result() or {}).get("state") == "finished":
        return model
    checkpoint = newest_sound(run.checkpoints, lambda path, fault: tell(f"{path} is corrupt: {fault}"))
    if checkpoint is None:
        return model
    checkpoint.close()
    checkpoint.check_frozen()
    if not (model and filecmp.cmp(run.model, checkpoint.path / WEIGHTS)):
        tell(f"{folder} has not finished, so the weights are those of step {checkpoint.manifest.step}")
    frozen = frozen_path(run.checkpoints, checkpoint.manifest.frozen or "")
    return [*([frozen] if frozen.is_file() else ()), checkpoint.path / WEIGHTS]


def _is_trained(folder: RunFolder) -> bool:
    """The tools only read, so a model and data.json beside a user's own job file also count as a run."""
    return folder.is_run() or folder.has_data()


def _refuse_weights(name: str) -> None:
    path = Path(name)
    if (os.path.isfile(path / WEIGHTS) and not os.path.exists(RunFolder(path).job)) or (
        path.suffix == ".safetensors" and os.path.isfile(path)
    ):
        raise InputError(
            f"{name} holds weights and no layers; name the run's folder or the job, and add --weights {name}"
        )


class OpenedModel:
    """Owns the job and the files of weights that `ps-model` was given. Every subcommand works on one.

    Its methods raise InputError with a key, which `located` turns into a file and a line.
    """

    def __init__(
        self,
        name: str,
        tell: Tell,
        weights: Sequence[str] = (),
        overrides: Sequence[str] = (),
        *,
        level: int | None = None,
        stages: Sequence[str] = (),
        shape: Shape | None = None,
    ) -> None:
        self.name, self.tell, self.shape = name, tell, shape
        _refuse_weights(name)
        self.job = job = open_model(name, overrides, level=level, stages=stages, shape=shape)
        for notice in job.notices:
            tell(notice)
        folder = RunFolder(job.path.parent)
        self.run = folder if job.path == folder.job and _is_trained(folder) else None
        self.spec, self._given = job.spec, [file for text in weights for file in self._weights_files(text)]
        if self.run and not weights and not job.origins.override_of(KEY) and job.spec.model:
            self._given = [str(path) for path in weights_in(self.run.path, tell)]
        if job.spec.model and (self._given or (self.run and not job.origins.override_of(KEY))):
            files = self._given[0] if len(self._given) == 1 else self._given or None
            model = job.spec.model.model_copy(update={"weights": files})
            self.spec = job.spec.model_copy(update={"model": model})

    def _weights_files(self, text: str) -> list[str]:
        path = Path(os.path.expanduser(text))
        if not os.path.exists(path) or not text:
            raise InputError(f"--weights {text}: there is no such file")
        if not (found := weights_in(path, self.tell) if path.is_dir() else [path]):
            raise InputError(f"--weights {text}: this folder has no {WEIGHTS} and no checkpoint; name a file")
        return [os.path.abspath(file) for file in found]

    @property
    def model(self) -> ModelSpec:
        if self.spec.model is None:
            raise InputError(
                f"{self.name} has a script and no layers; of ps-model, only time --trace takes it"
            )
        return self.spec.model

    @contextlib.contextmanager
    def located(self) -> Iterator[None]:
        """Gives errors their place in the job's file, except those in weights that the job does not name."""
        with self.job.located():
            try:
                yield
            except InputError as error:
                if self._given and error.key[:2] == KEY:
                    raise InputError(str(error)) from None
                raise

    @functools.cached_property
    def _trained_in(self) -> RunFolder | None:
        """The model's own run, or else the run that its weights come from, if that had the same `data`."""
        if self.run or not (self._given and self.spec.data):
            return self.run
        near = Path(self._given[-1]).parent
        for folder in filter(_is_trained, map(RunFolder, (near, near.parent.parent))):
            with contextlib.suppress(InputError):
                if load_job(str(folder.job)).spec.data == self.spec.data:
                    return folder
        return None

    def stored_data(self) -> DataInfo | None:
        """Returns what the run learned of its training data, unless an override reads that differently.

        Other files do not count, since the weights suit the statistics and the classes of the first.
        """
        changed = [key[2:] for key in self.job.origins.overrides if key[:2] == ("data", "train")]
        if not (run := self._trained_in) or (self.run and any(k not in _FILES_OF_A_SET for k in changed)):
            return None
        return stored_data(run)

    @property
    def sets(self) -> list[str]:
        data = self.spec.data
        if data is None:
            return []
        return [*data.sources, TEST] if data.holdout and TEST not in data.sources else [*data.sources]

    def usual_batch(self, phase: str) -> int:
        """Returns the number of samples in one pass of inference."""
        data, train = self.spec.data, self.spec.train
        source = data.sources.get(phase) if data else None
        own = (source.batch if source else None) or self.job.batches.get(phase)
        return own or min(train.batch, train.micro_batch or train.batch)

    def graph(self, found: Inputs | None = None) -> Graph:
        """Builds the graph.

        `found` has the inputs of some sets, and the run, the model's own file or --shape tells those of the
        others.
        """
        stored = self.stored_data() if self.shape is None else None
        if known := {**(stored.inputs if stored else self.job.inputs), **(found or {})}:
            return build_graph(self.model, dict.fromkeys(self.sets, next(iter(known.values()))) | known)
        shape = self.shape or (None if self.model.inputs else self._stated_shape())
        if shape is None and not self.model.inputs:
            problem = "without the data, the shape of a sample is not known; give it, as in --shape 3,227,227"
            raise InputError(problem, key=("data",))
        return build_graph(self.model, shape)

    def _stated_shape(self) -> Shape | None:
        source = self.spec.data.train if self.spec.data else None
        if source is None or source.window:
            return (source.window,) if source and source.window else None
        side = source.crop or source.resize
        if side and (source.shape or source.color or source.format == "images"):
            channels = source.shape[0] if source.shape else 1 if source.color == "gray" else 3
            return (channels, *([side] * 2 if isinstance(side, int) else side))
        return tuple(source.shape) if source.shape else None

    def trained(self, graph: Graph, phase: str = "", names: Sequence[str] = ()) -> Floats:
        """Returns the weights as one flat array.

        The files must have every tensor, or with a `phase` those that the layers `names` need.
        """
        if not graph.weights and graph.tensors:
            lack = (
                f"{self.run.path} has no model and no checkpoint"
                if self.run
                else f"{self.name} has no weights"
            )
            raise InputError(f"{lack}; name them with --weights FILE")
        nodes = graph.phases[phase].leading_to(names) if phase else ()
        needed = {graph.tensors[index].name for node in nodes for index in node.tensors}
        if lacking := [name for name in graph.check_weights() if name in needed or not phase]:
            raise InputError(
                f"{' and '.join(graph.weights)} {'have' if graph.weights[1:] else 'has'} no "
                f"{', '.join(lacking[:8])}{', ...' if len(lacking) > 8 else ''}; give weights that were "
                "trained for this model, whose layers have the same names"
            )
        return graph.initial_flat(self.spec.train.seed)

    def any_values(self, graph: Graph) -> Iterator[Floats]:
        """Returns weights for timing, which are random if the files that the job names cannot be used."""
        try:
            graph.check_weights()
        except InputError:
            if self._given:
                raise
            declared = [tensor._replace(init="pytorch") for tensor in graph.declared]
            graph = dataclasses.replace(graph, weights=(), declared=declared)
        return graph.initial_values(self.spec.train.seed)
