"""Validation during `fit`: every worker runs it, and all go on with the same figures."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.package import replaced, with_hook
from pscluster.worker.torch.frameworks.lightning.state import FIGURES, TrainerState


class Validation:
    """Takes the place of the `run` of the trainer's validation loop.

    A slow worker stops when another has finished, unless the script's own hooks would then miss batches.
    """

    def __init__(self, trainer: Any, driver: Driver, state: TrainerState) -> None:
        self._trainer, self._driver, self._state = trainer, driver, state
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._stock: Callable[[], Any] = self._loop.run
        self._has_hooks = bool(with_hook(trainer, "on_validation_batch_end", "on_validation_epoch_end"))

    def run(self) -> Any:
        loop, connector = self._loop, self._trainer._logger_connector
        if not (self._driver.has_peers and self._driver.shares_steps):
            return self._stock()
        name = f"validation {self._trainer.fit_loop.total_batch_idx}"
        if not (agreed := self._driver.agree(self._evaluate, name)):
            return []
        device = self._trainer.strategy.root_device
        results, outputs, *figures = tree_map_only(
            float | int, lambda own: torch.tensor(own, device=device), agreed[:-1]
        )
        connector.epoch_end_reached()
        connector._evaluation_epoch_end()
        for key in results.keys() & loop._results.keys():
            loop._results[key]._computed = results[key]
        loop._logged_outputs = outputs
        for own, values in zip(FIGURES, [*figures, agreed[-1]], strict=True):
            getattr(connector, own).update(values)
        if bar := self._trainer.progress_bar_callback:  # It has missed this, if the loop was cut short.
            bar.on_validation_epoch_end(self._trainer, self._trainer.lightning_module)
        with torch.no_grad(), replaced(loop, _on_evaluation_epoch_end=lambda: None):
            return loop.on_run_end()

    def _evaluate(self) -> Any:
        """Runs Lightning's loop up to the point at which it would log its figures."""
        loop, note, stock_step = self._loop, self._state.note(), self._loop._evaluation_step

        def step(*args: Any, **options: Any) -> None:
            stock_step(*args, **options)
            logs_batches = any(own.meta.on_step for own in loop._results.values())
            if not (self._has_hooks or logs_batches) and note.holds:
                self._driver.check_race()

        with replaced(loop, _evaluation_step=step, on_run_end=self._figures):
            return tree_map_only(torch.Tensor, lambda own: own.tolist(), self._stock())

    def _figures(self) -> list[Any]:
        loop, connector = self._loop, self._trainer._logger_connector
        connector.epoch_end_reached()
        connector._evaluation_epoch_end()
        loop._on_evaluation_epoch_end()
        results = {key: own._computed for key, own in loop._results.items() if own._computed is not None}
        return [results, loop._logged_outputs, *(getattr(connector, name) for name in FIGURES)]
