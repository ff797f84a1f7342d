"""Checkpoints in other frameworks' formats: exported while a job runs, and taken in to start one from."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.rules import RULES
from pscluster.common.protocol.messages import Part
from pscluster.common.protocol.view import Stamp
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.checkpoint_format import STATE, WEIGHTS, list_checkpoints
from pscluster.common.stored.checkpoint_writer import CheckpointWriter, NotFinite
from pscluster.common.stored.runfolder import RunFolder, append_line, set_aside, write_whole
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.caffe_weights import holders, write_caffemodel
from pscluster.worker.proto import caffemodel, singa
from pscluster.worker.proto.binary import Malformed

POLL_SECONDS = 0.2
CHUNK_VALUES = 1 << 22


def _history(graph: Graph, model: Model) -> list[tuple[int | None, str | None, tuple[int, ...]]]:
    """Returns, for each blob of a solver's state, its tensor, its row of our state, and its shape.

    Caffe keeps one for every blob of the training net, even where it stays zero.
    """
    trained = {index for node in graph.phases["train"].nodes for index in node.tensors}
    blobs: dict[int | str, tuple[int, ...]] = {}
    for holder in holders(graph):
        if trained.issuperset(holder.tensors):
            own: list[int | str] = [*holder.tensors, holder.name]
            for key, shape in zip(own, holder.blob_shapes, strict=False):
                blobs.setdefault(key, shape)
    return [
        (key, row, shape)
        if isinstance(key, int) and model.tensors[key].kind == "param"
        else (None, None, shape)
        for row in RULES[model.rule].state or (None,)
        for key, shape in blobs.items()
    ]


class _Stored(Mapping[str, Floats]):
    """A safetensors file, read a tensor at a time."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getitem__(self, name: str) -> Floats:
        return np.asarray(self._file.get_tensor(name), np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.keys())

    def __len__(self) -> int:
        return len(self._file.keys())


class Exporter:
    """Exports a run's checkpoints as they appear, on a thread that it owns.

    `Hooks` starts and ends it. It also removes old checkpoints, once it has seen them.
    """

    def __init__(self, spec: JobSpec, graph: Graph, model: Model, folder: RunFolder) -> None:
        assert spec.checkpoint.export
        self._spec, self._graph, self._model, self._folder = spec, graph, model, folder
        self._options, self._target = spec.checkpoint.export, folder.path / "snapshots"
        self._seen = {step for step, _ in list_checkpoints(folder.checkpoints)}
        self._exported: set[int] = set()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="export", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Writes what is left, however long that takes. Call it after the job's processes have ended."""
        self._ended.set()
        self._thread.join()
        result = self._folder.read_result()
        if not result or result["steps"] in self._exported:
            return
        step, finished = result["steps"], result["state"] == "finished"
        checkpoint = dict(list_checkpoints(self._folder.checkpoints)).get(step)
        if self._options.last if finished else checkpoint:
            self._export(step, checkpoint or self._folder.path)

    def _follow(self) -> None:
        while not self._ended.wait(POLL_SECONDS):
            self._catch_up()
        self._catch_up()

    def _catch_up(self) -> None:
        cadence = self._spec.checkpoint.cadence
        with contextlib.suppress(OSError):
            found = list_checkpoints(self._folder.checkpoints)
            for age, (step, path) in reversed(list(enumerate(found))):
                # One that a view change has put off counts too, but not one that only the clock asked for.
                before = max((seen for seen in self._seen if seen < step), default=0)
                regular = cadence and cadence.falls(before if step < self._model.steps else step - 1, step)
                if step not in self._seen and self._options.periodic and regular:
                    self._export(step, path)
                self._seen.add(step)
                if age >= self._spec.checkpoint.keep:
                    shutil.rmtree(
                        path.rename(path.with_name(f".partial-exported-{step}")), ignore_errors=True
                    )

    def _export(self, step: int, source: Path) -> None:
        self._exported.add(step)
        try:
            self._target.mkdir(exist_ok=True)
            with safe_open(source / WEIGHTS, framework="numpy") as file:
                write = self._singa if self._options.format == "singa" else self._caffe
                for path, text in write(step, _Stored(file), source / STATE):
                    self._note("snapshot", text, step)
                    if self._options.copy_to:
                        self._copy(path, Path(self._options.copy_to), step)
        except (OSError, SafetensorError) as error:
            why = getattr(error, "strerror", None) or error
            self._note("warning", f"step {step} could not be exported: {why}", step)

    def _caffe(self, step: int, values: _Stored, state: Path) -> Iterator[tuple[Path, str]]:
        hdf5, spec = self._options.format == "caffe_hdf5", self._spec
        stem, suffix = f"{self._options.prefix or spec.slug}_iter_{step}", ".h5" if hdf5 else ""
        weights, form = self._target / f"{stem}.caffemodel{suffix}", "HDF5" if hdf5 else "binary proto"
        write_caffemodel(weights, self._graph, values, spec.name)
        yield weights, f"Snapshotting to {form} file {weights}"
        if spec.optimizer.style != "caffe" or spec.sync.kind.steps_locally or not state.exists():
            return
        schedule, path = spec.optimizer.schedule, self._target / f"{stem}.solverstate{suffix}"
        down = sum(milestone < step for milestone in schedule.milestones or ())
        down += max(step - 1, 0) // schedule.step_size if schedule.step_size else 0
        with safe_open(state, framework="numpy") as file:
            history = (
                _Stored(file)[f"{self._model.tensors[index].name}/{row}"].reshape(shape)
                if index is not None and row
                else np.zeros(shape, np.float32)
                for index, row, shape in _history(self._graph, self._model)
            )
            write_whole(
                path, lambda to: caffemodel.write_state(to, step, str(weights), down, history, hdf5=hdf5)
            )
        yield path, f"Snapshotting solver state to {form} file {path}"

    def _singa(self, step: int, values: _Stored, _: Path) -> Iterator[tuple[Path, str]]:
        step //= self._options.step_divisor
        path = self._target / f"step{step}-worker0"

        def write(to: Path) -> None:
            with to.open("wb") as file:
                file.writelines(
                    singa.checkpoint_parts(((t.name, values[t.name]) for t in self._model.tensors), step)
                )

        write_whole(path, write)
        yield path, f"checkpoint to {path}"

    def _copy(self, path: Path, folder: Path, step: int) -> None:
        """Copies an export to where the next job of a chain reads it. An earlier file there is set aside."""
        if os.path.lexists(copy := folder / path.name):
            self._note("warning", f"the earlier {copy} is now {set_aside(copy).name}", step)
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(copy, lambda to: shutil.copyfile(path, to))

    def _note(self, kind: str, text: str, step: int) -> None:
        append_line(
            self._folder.events, {"time": round(time.time(), 3), "kind": kind, "text": text, "step": step}
        )


class Snapshot:
    """The solver's state that `--snapshot` names, which becomes the first checkpoint of a new run.

    The launcher calls `check` and then `install`. All methods raise InputError.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        if not os.path.isfile(path):
            raise InputError(
                f"--snapshot: there is no file {path}; a run writes its own to its folder `snapshots`"
            )
        try:
            self._state = caffemodel.read_state(path)
        except Malformed as error:
            raise InputError(
                f"{path} {error}; --snapshot takes a .solverstate, and --weights a .caffemodel"
            ) from None
        named = Path(self._state.weights)
        twin = path.with_name(path.name.replace(".solverstate", ".caffemodel"))
        # Snapshots are moved and copied in pairs, while the old place may have been written again.
        found = [
            own for own in (path.parent / named.name, named, twin) if own != path and os.path.isfile(own)
        ]
        if not found:
            raise InputError(f"{path} goes with the weights {named}, which are missing; put them beside it")
        self.weights = found[0]

    def check(self, spec: JobSpec, graph: Graph | None, model: Model | None) -> None:
        step, blobs = self._state.iteration, self._state.history
        if spec.script or spec.optimizer.style != "caffe" or spec.sync.kind.steps_locally:
            problem = "a solver's state needs a job with `optimizer.style: caffe`, in sync or async mode"
            raise InputError(f"--snapshot: {problem}; use --weights {self.weights}")
        if graph is None or model is None:
            return
        if not 0 <= step <= model.steps:
            raise InputError(
                f"{self._path} is of iteration {step}, and the job ends at {model.steps}; raise max_iter"
            )
        wanted = _history(graph, model)
        if len(blobs) != len(wanted):
            raise self._misfit(f"it has {len(blobs)} blobs of history, not {len(wanted)}")
        for number, (blob, (*_, shape)) in enumerate(zip(blobs, wanted, strict=True)):
            if not blob.fits(shape):
                raise self._misfit(f"its blob {number} is {describe(blob.shape)}, not {describe(shape)}")

    def _misfit(self, why: str) -> InputError:
        return InputError(
            f"{self._path} is of another net or solver type: {why}; use --weights {self.weights}"
        )

    def install(self, folder: RunFolder, graph: Graph, model: Model) -> None:
        step, rows = self._state.iteration, RULES[model.rule].state
        plan, stamp = Plan(model.tensors, CHUNK_VALUES), Stamp(step, 0)
        flats = np.zeros((1 + len(rows), plan.size), np.float32)
        views = [plan.split(flat) for flat in flats]
        writer = CheckpointWriter(folder.checkpoints, stamp, model, plan, with_state=True)
        try:
            for target, values in zip(views[0], graph.initial_values(model.seed), strict=True):
                target[...] = values
            for blob, (index, row, _) in zip(self._state.history, _history(graph, model), strict=True):
                if index is not None and row:
                    views[1 + rows.index(row)][index].reshape(-1)[:] = blob.read()
            for chunk in plan.chunks:
                part = Part(0, stamp, chunk, (step,) * len(plan.segments[chunk]))
                writer.write(part, list(flats[:, plan.span(chunk)]))
            writer.commit(keep=1)
        except Malformed as error:
            raise InputError(f"{self._path} {error}") from None
        except OSError as error:
            raise folder.cannot_write(error) from None
        except NotFinite as tensor:
            raise InputError(f"{self.weights}: {tensor} is not finite; use an earlier snapshot") from None
        finally:
            writer.discard()
