"""A model's embedding tables within a job: where their modules read, and what a step pushes."""

import functools
import math
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper, clip_factor
from pscluster.common.stored.table_files import TableWriter, put_in_place
from pscluster.common.tables.gradient import Gradient, KeyedRows, mean_of, weighted_sum
from pscluster.common.tables.terms import Keys
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.embedding import TableModule
from pscluster.worker.torch.update.local_shard import TorchShard


def _check_untrained(module: TableModule) -> None:
    name = module.spec.name
    if module.source.kind == "export":
        raise InputError(
            f"the table {name} was loaded from an export, which serves inference only; "
            "remove load(), and go on from a run's checkpoint with --resume"
        )
    if module.source.kind == "job":
        raise InputError(
            f"the rows of the table {name} belong to an earlier job, and a new one would lose them; "
            "train in one loop over job.batches(), or make the model anew"
        )


class ModelTables:
    """Modules of one name share a table."""

    def __init__(self, modules: list[TableModule], participant: Participant) -> None:
        self._participant = participant
        self._named: dict[str, list[TableModule]] = {}
        for module in modules:
            name = module.spec.name
            first = self._named.setdefault(name.lower(), [module])[0]
            if (module.spec, module.options()) != (first.spec, first.options()):
                raise InputError(f"two tables are called {name}, with different options; rename one")
            _check_untrained(module)
            self._named[name.lower()] += [module] if module is not first else []
        self.specs = tuple(own[0].spec for own in self._named.values())
        self._passes: list[tuple[Gradient, float]] = []
        self._first: dict[str, Any] = {}
        self._pid = os.getpid()

    @property
    def shard_type(self) -> type[TorchShard]:
        return ShardWithTables

    def begin(self) -> str:
        """Takes the present settings for the script's own start, and says them in words."""
        self._first = self._settings()
        return f", tables {[tuple(own[0].options()) for own in self._named.values()]}"

    def connect(self) -> None:
        for index, modules in enumerate(self._named.values()):
            for module in modules:
                _check_untrained(module)
                module.connect(functools.partial(self._read, index))

    def changes(self) -> dict[str, Any]:
        """The settings that the loop has changed. The others stay the script's, also in a resumed job."""
        return {name: own for name, own in self._settings().items() if own != self._first.get(name, own)}

    def restore(self, changes: dict[str, Any]) -> None:
        for name, modules in self._named.items():
            for module, (rate, trains) in zip(modules, changes.get(name, self._first[name]), strict=False):
                module.lr = rate
                module.anchor.requires_grad_(trains)

    def _settings(self) -> dict[str, Any]:
        named = self._named.items()
        return {name: [[float(own.lr), own.anchor.requires_grad] for own in same] for name, same in named}

    def end_pass(self, weight: float) -> None:
        rows, options = [], []
        for spec, modules in zip(self.specs, self._named.values(), strict=True):
            if any(module.lr != modules[0].lr for module in modules[1:]):
                raise InputError(f"the modules of the table {spec.name} differ in lr; set it on all of them")
            found = [module.take_gradients() for module in modules]
            rows.append(weighted_sum(spec, [(KeyedRows(*pair), 1.0) for own in found for pair in own or ()]))
            options.append(tuple(modules[0].options()) if any(found) else ())
        self._passes.append((Gradient(rows, tuple(options)), weight))

    def push(self, turn: Turn, scaler: torch.amp.GradScaler | None) -> None:
        passes, self._passes = [] if turn.skipped else self._passes, []
        gradient = mean_of(self.specs, passes)
        if scaler:
            inverse = np.float32(1 / scaler.get_scale())
            gradient = gradient._replace(
                rows=[KeyedRows(keys, values * inverse) for keys, values in gradient.rows]
            )
        self._participant.session.tables.push(
            turn.view, turn.step, sum(weight for _, weight in passes), gradient
        )

    def save(self, folder: Path) -> None:
        partial = folder.with_name(f".{folder.name}.{os.getpid()}")
        try:
            for index, spec in enumerate(self.specs):
                writer = TableWriter(partial, spec, self._participant.model.seed, with_state=False)
                for records in self._participant.session.tables.scan(index):
                    writer.write(records)
                writer.finish()
            put_in_place(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _read(self, index: int, keys: Keys) -> Floats:
        if os.getpid() != self._pid:
            raise InputError(
                f"only the script's own process can read the table {self.specs[index].name}; "
                "let the dataset give the keys, and look them up in the loop's body"
            )
        wanted = [keys if own == index else keys[:0] for own in range(len(self.specs))]
        return self._participant.session.tables.read(wanted)[index]


class ShardWithTables(TorchShard):
    """The tables' gradient is on the host, so each step waits for the device, and any can be skipped."""

    @property
    def can_take_back(self) -> bool:
        return not self._training.state.scaler

    def _clip_norm(self) -> None:
        """`_apply` clips by the norm of the tables' gradient and the model's together."""

    def _apply(self, hyper: Hyper, absent: Collection[int]) -> bool:
        assert self.tables is not None
        state = self._training.state
        everything, scaler, limit = range(len(self._plan.tensors)), state.scaler, state.clip_norm
        if len(absent) == len(everything):
            return super()._apply(hyper, absent)
        grads = [grad for grad in self._grads if grad.numel()]
        values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
        norms = [torch.linalg.vector_norm(own, dtype=torch.float64) for own in values]
        norm = float(torch.stack(norms).norm()) if grads else 0.0
        norm /= scaler.get_scale() if scaler and not state.unscaled() else 1
        squares = norm * norm + self.tables.squares
        if not math.isfinite(squares):
            return super()._apply(hyper, everything) if scaler else self._refuse()
        self.tables.factor = 1.0 if limit is None else clip_factor(squares, limit)
        if grads and self.tables.factor < 1:
            torch._foreach_mul_(grads, self.tables.factor)
        return super()._apply(hyper, absent)
