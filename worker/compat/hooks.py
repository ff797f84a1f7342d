"""What a job that came from Caffe or SINGA needs at launch: its starting point, its log and its exports."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.worker.engine.graph.build import Graph

if TYPE_CHECKING:
    from pscluster.worker.compat.log_format import LogFormat
    from pscluster.worker.compat.snapshots import Exporter, Snapshot

EXPORT_BACKLOG = 64
"""This many checkpoints may wait to be exported."""


def starting_point(
    overrides: Sequence[str], weights: Sequence[str], snapshot: Path | None, resume: bool
) -> "tuple[list[str], Snapshot | None]":
    """Turns --weights and --snapshot into overrides. As in Caffe, a comma separates files of weights."""
    own = any(text.partition("=")[0].strip() == "model.weights" for text in overrides)
    given = {"--weights": weights, "--snapshot": snapshot, "--resume": resume, "--set model.weights": own}
    if len(options := [option for option, value in given.items() if value]) > 1 and (weights or snapshot):
        raise InputError(f"both {options[0]} and {options[1]} say where to start from; drop one")
    files = [name for text in weights for name in ([text] if os.path.exists(text) else text.split(","))]
    if not all(files):
        raise InputError("--weights has an empty name; give a file, or drop the option")
    state = None
    if snapshot:
        from pscluster.worker.compat.snapshots import Snapshot

        state = Snapshot(snapshot)
        files = [str(state.weights)]
    if not files:
        return list(overrides), state
    value = json.dumps(files[0] if len(files) == 1 else files, ensure_ascii=False)
    return [*overrides, f"model.weights={value}"], state


def weights_notices(graph: Graph) -> list[str]:
    """Returns a notice of the tensors that `model.weights` lacks. Raises InputError if it does not fit."""
    fresh = graph.check_weights()
    names = ", ".join(fresh[:12]) + (f" and {len(fresh) - 12} more" if len(fresh) > 12 else "")
    return [f"the weights lack {names}; those start afresh"] if fresh and graph.weights else []


def for_coordinator(spec: JobSpec) -> str:
    """Returns the job as JSON for the coordinator.

    If checkpoints are exported, the coordinator is told to keep more of them, and the exporter removes the
    old ones.
    """
    if spec.checkpoint.export:
        longer = spec.checkpoint.model_copy(update={"keep": spec.checkpoint.keep + EXPORT_BACKLOG})
        spec = spec.model_copy(update={"checkpoint": longer})
    return spec.model_dump_json()


class Hooks:
    """Owns a job's Caffe or SINGA log and its exporter, for whoever follows the job's events.

    For most jobs it does nothing, and imports nothing.
    """

    def __init__(self, spec: JobSpec, graph: Graph | None, model: Model | None, folder: RunFolder) -> None:
        self._log_format: LogFormat | None = None
        self._exporter: Exporter | None = None
        if graph and model and spec.train.display:
            from pscluster.worker.compat import log_format

            self._log_format = log_format.LogFormat(spec, graph, model.steps, folder)
        if graph and model and spec.checkpoint.export:
            from pscluster.worker.compat import snapshots

            self._exporter = snapshots.Exporter(spec, graph, model, folder)

    def lines(self, event: Mapping[str, Any]) -> list[str]:
        return self._log_format.lines(event) if self._log_format else [event.get("text", "")]

    def finish(self) -> None:
        if self._exporter:
            self._exporter.finish()
