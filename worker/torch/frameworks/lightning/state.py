"""The state of a trainer that joining workers and the job's checkpoints get."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils._pytree import tree_map

from pscluster.worker.torch.frameworks.callbacks import Attributes
from pscluster.worker.torch.frameworks.lightning.checkpoints import Checkpoints, local, portable
from pscluster.worker.torch.frameworks.lightning.metrics import metrics_of, set_state, state_of
from pscluster.worker.torch.frameworks.lightning.package import is_built_in, package_of
from pscluster.worker.torch.frameworks.lightning.tally import OPTIONS, log_again
from pscluster.worker.torch.frameworks.note import Note
from pscluster.worker.torch.state.script_state import Settled

_CLOCKS = ("_last_time_checked", "_start_time", "_end_time")
_OF_A_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")
FIGURES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
"""The dicts in which Lightning's logger connector keeps the latest figures."""


class TrainerState(Settled):
    """Has the counters, the figures of the epoch so far, and the state of the module and the callbacks.

    Within a step, only the script's own hooks change any of that. `begin_step` takes a note of their objects,
    by which the step is left out of an export, or taken back.
    """

    def __init__(self, trainer: Any, checkpoints: Checkpoints) -> None:
        pl, module = package_of(trainer), trainer.lightning_module
        self._trainer, self._checkpoints, self._pl = trainer, checkpoints, pl
        self._epoch = trainer.fit_loop.epoch_loop
        self._lightnings = frozenset([*vars(pl.LightningModule()), "_hparams", "_hparams_initial", *_CLOCKS])
        self._lightnings |= {"_metric_attributes", "file_exists", "log", "log_dict"}
        self._callbacks = [own for own in trainer.callbacks if not isinstance(own, pl.callbacks.ProgressBar)]
        self._changing = [module, *(own for own in self._callbacks if not is_built_in(type(own)))]
        self._attributes = {
            key: Attributes(own, module, self._lightnings) for key, own in [("", module), *self._keyed()]
        }
        self._before: Note | None = None
        self._before_turns: dict[str, Any] | None = None
        self.validated_ahead = -1
        """The last batch of the whole run after which a validation has been run before its step."""
        self.was_loaded = False

    def note(self, *things: Any) -> Note:
        return Note(list(things) or self._changing, self._lightnings)

    def begin_step(self) -> bool:
        """Returns whether an earlier attempt at this step has been taken back."""
        is_repeat = self.take_back()
        self._before = self.note()
        if not self._trainer.lightning_module.automatic_optimization:
            self._before_turns = self._turns()
        return is_repeat

    def end_step(self) -> None:
        self._before = self._before_turns = None

    def take_back(self) -> bool:
        before = self._before
        if before:
            before.restore()
        if self._before_turns:
            self._set_turns(self._before_turns)
        self.end_step()
        return before is not None

    def state_dict(self) -> dict[str, Any]:
        now = self.note()
        try:
            if self._before:
                self._before.restore()
            return dict(tree_map(lambda own: own, self._export()))
        finally:
            now.restore()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer, epoch, connector = self._trainer, self._epoch, self._trainer._logger_connector
        self.end_step()
        for name, own in self._counters():
            own.load_state_dict(state["counters"][name])
        self._set_turns(state["turns"])
        epoch._batches_that_stepped, trainer.should_stop, self.validated_ahead = state["place"]
        epoch.val_loop._has_run, connector._first_loop_iter, connector._current_fx = state["flags"]
        epoch.val_loop._seen_batches_per_dataloader.update(state["validated"])
        for name, own in zip(FIGURES, state["figures"], strict=True):
            setattr(connector, name, own)
        self._load_results(state["results"])
        objects = state["objects"] | local(state["savers"])
        for key, own in self._attributes.items():
            own.load_state_dict(objects.get(key, {}).get("attributes", {}))
        for key, callback in self._keyed():
            if own_state := objects.get(key, {}).get("state"):
                callback.load_state_dict(own_state)
        self._checkpoints.taken = set(local(state["taken"]))
        self.was_loaded = True

    def _export(self) -> dict[str, Any]:
        trainer, epoch, connector = self._trainer, self._epoch, self._trainer._logger_connector
        objects = {key: {"attributes": own.state_dict()} for key, own in self._attributes.items()}
        savers = {}
        for key, own in self._keyed():
            if isinstance(own, self._pl.callbacks.ModelCheckpoint):
                savers[key] = objects.pop(key)
            else:
                objects[key]["state"] = own.state_dict()
        return {
            "counters": {name: own.state_dict() for name, own in self._counters()},
            "turns": self._before_turns or self._turns(),
            "place": [epoch._batches_that_stepped, trainer.should_stop, self.validated_ahead],
            "flags": [epoch.val_loop._has_run, connector._first_loop_iter, connector._current_fx],
            "validated": dict(epoch.val_loop._seen_batches_per_dataloader),
            "figures": [getattr(connector, name) for name in FIGURES],
            "results": [self._export_result(own) for own in epoch._results.values()],
            "objects": objects,
            "savers": portable(savers),
            "taken": portable(sorted(self._checkpoints.taken)),
        }

    def _keyed(self) -> Iterator[tuple[str, Any]]:
        """Two callbacks of a class may have one key, if they have no state of Lightning's kind."""
        keys = [own.state_key for own in self._callbacks]
        return ((f"{keys[at]} {keys[:at].count(keys[at])}", own) for at, own in enumerate(self._callbacks))

    def _counters(self) -> list[tuple[str, Any]]:
        epoch = self._epoch
        return [
            ("epochs", self._trainer.fit_loop.epoch_progress),
            ("schedulers", epoch.scheduler_progress),
            ("steps", epoch.automatic_optimization.optim_progress),
            ("validation", epoch.val_loop.batch_progress),
        ]

    def _turns(self) -> dict[str, Any]:
        """Returns what is under way when manual optimisation steps, in the middle of `training_step`."""
        module = self._trainer.lightning_module
        return {
            "batches": self._epoch.batch_progress.state_dict(),
            "steps": self._epoch.manual_optimization.optim_step_progress.state_dict(),
            "trained": [own.requires_grad for own in module.parameters()],
            "metrics": {name: state_of(own) for name, own in metrics_of(module).items()},
        }

    def _set_turns(self, turns: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        self._epoch.batch_progress.load_state_dict(turns["batches"])
        self._epoch.manual_optimization.optim_step_progress.load_state_dict(turns["steps"])
        module._param_requires_grad_state = {}  # `toggle_optimizer` has its notes there.
        for param, flag in zip(module.parameters(), turns["trained"], strict=True):
            param.requires_grad_(flag)
        for name, own in metrics_of(module).items():
            set_state(own, turns["metrics"].get(name, {}))

    def _export_result(self, result: Any) -> list[Any]:
        meta = result.meta
        special = {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
        special["rank_zero_only"] = meta.sync.rank_zero_only
        options = [special[name] if name in special else getattr(meta, name) for name in OPTIONS]
        names = [
            name for name in _OF_A_RESULT if name in vars(result) and (result.is_tensor or name != "value")
        ]
        return [meta.fx, meta.name, options, {name: vars(result)[name] for name in names}]

    def _load_results(self, exported: list[list[Any]]) -> None:
        results = self._epoch._results
        results.clear()
        for hook, name, options, values in exported:
            log_again(self._trainer, hook, name, options, values.get("value"), 1)
            vars(results[f"{hook}.{name}"]).update(values)
