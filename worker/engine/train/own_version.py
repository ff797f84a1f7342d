"""The weights and the optimiser's state of a worker that runs the update itself, and their files."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Floats, Model, TensorSpec
from pscluster.common.optim.update import Hyper
from pscluster.common.stored.checkpoint_format import (
    MANIFEST,
    SCRIPT_STATE,
    STATE,
    WEIGHTS,
    Manifest,
    StoredTensor,
    Summary,
    entries_of,
)
from pscluster.common.stored.tensorfile import contents_in_memory, make_header
from pscluster.worker.engine.base.device import Device
from pscluster.worker.protocol.shelf import JoinedFile
from pscluster.worker.runtime.flat_optimizer import Arithmetic, FlatOptimizer
from pscluster.worker.runtime.own_state import Snapshot


def _file_of(tensors: Mapping[TensorSpec, Floats]) -> JoinedFile:
    header, spans = make_header(list(tensors))
    data = {
        name: own.view(np.uint8).data for spec, own in tensors.items() for name in (spec.name, *spec.aliases)
    }
    return JoinedFile(header, *(data[name] for name in spans))


def _tensors_of(file: bytearray) -> dict[str, Floats]:
    return {
        name: np.frombuffer(file, np.float32, spec.size, span.start)
        for name, (spec, span) in contents_in_memory(file).items()
    }


class OwnVersion:
    """Owns one version on the worker's device. Its files are the ones that servers give a checkpoint.

    `UpdatingTrainer` changes it, and the session asks it for snapshots.
    """

    def __init__(self, model: Model, device: Device, arithmetic: Arithmetic) -> None:
        self._model, self._device, self._layout = model, device, Layout(model.tensors)
        self.optimizer = FlatOptimizer(model, arithmetic)
        self._version = self.optimizer.version
        self.weights = self._version.weights
        self.apply: Callable[[Any, Hyper], None] = self._apply_on_cpu
        """Takes a step with a finite mean gradient, which it only reads. A GPU only queues that."""
        if device.name != "cpu":
            from pscluster.worker.engine.cuda.update import GraphUpdate

            self.apply = GraphUpdate(device, model, self._version, None, 0).apply

    def start_from(self, weights: Floats) -> None:
        self._device.upload(weights, self.weights)
        self._version.state.fill(0)
        self._version.counts = [0] * len(self._model.tensors)

    def restore(self, files: Mapping[str, bytearray]) -> None:
        """Takes a checkpoint's files, or another worker's."""
        if MANIFEST in files:
            stored = msgspec.json.decode(files[MANIFEST], type=Manifest).tensors
        else:
            stored = msgspec.json.decode(files[SCRIPT_STATE], type=Summary).tensors
        updates = {tensor.name: tensor.updates for tensor in stored}
        found = {name: _tensors_of(files[name]) for name in (WEIGHTS, STATE)}
        self._version.state.fill(0)
        self._version.counts = [updates[tensor.name] for tensor in self._model.tensors]
        for tensor, start in zip(self._model.tensors, self._layout.offsets, strict=True):
            rows = [self.weights, *(self._version.state if updates[tensor.name] else ())]
            for (file, entry), row in zip(entries_of(self._model, tensor), rows, strict=False):
                self._device.upload(found[file][entry.name], row[start : start + tensor.size])

    def snapshot(self, *, with_state: bool, agreed: Floats | None = None) -> Snapshot:
        """Other workers also get the summary, for the update counts that a checkpoint has in its manifest."""
        model, version = self._model, self._version
        rows = [self._device.to_host(row) for row in (self.weights, *(version.state if with_state else ()))]
        files: dict[str, dict[TensorSpec, Floats]] = {WEIGHTS: {}, STATE: {}}
        stored, not_finite = [], ""
        for tensor, start, count in zip(model.tensors, self._layout.offsets, version.counts, strict=True):
            for (file, entry), row in zip(entries_of(model, tensor), rows, strict=False):
                files[file][entry] = row[start : start + tensor.size]
            stored.append(StoredTensor(tensor.name, tensor.shape, count, tensor.kind, tensor.dtype))
            if not (not_finite or np.isfinite(rows[0][start : start + tensor.size]).all()):
                not_finite = tensor.name
        summary = msgspec.json.encode(Summary(stored, model.rule, False, not_finite))
        names = (WEIGHTS, STATE) if with_state else (WEIGHTS,)
        return Snapshot(
            {name: _file_of(files[name]) for name in names}, summary, {SCRIPT_STATE: JoinedFile(summary)}
        )

    def _apply_on_cpu(self, mean: Floats, hyper: Hyper) -> None:
        self.optimizer.gradient[:] = mean[: self._layout.size]  # Clipping writes to it.
        self.optimizer.apply(hyper, ())
