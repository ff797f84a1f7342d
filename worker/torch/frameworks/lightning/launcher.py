"""Surrounds each call of a Trainer's `fit`, `validate`, `test` and `predict` in a job."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.callbacks import Voice
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.checkpoints import Checkpoints
from pscluster.worker.torch.frameworks.lightning.fit import Fit
from pscluster.worker.torch.frameworks.lightning.outputs import Outputs
from pscluster.worker.torch.frameworks.lightning.package import check_version, replaced
from pscluster.worker.torch.frameworks.lightning.wording import CURES


class Launcher:
    """Lightning lets a strategy's launcher make those calls. This one starts no process.

    It owns what outlasts one call: the driver, and the say over who writes logs and checkpoints.
    """

    is_interactive_compatible = True
    has_fitted = False
    """This is kept on the class, since it holds for all of a script's trainers."""

    def __init__(self, pl: Any, export: str | None) -> None:
        self._pl, self._export = pl, export
        self._driver = Driver(pl, sys.modules[pl.__name__.partition(".")[0]], cures=CURES)
        self.outputs = Outputs(pl, self._driver, is_after_fit=Launcher.has_fitted)
        self.checkpoints = Checkpoints(pl, self._driver, self.outputs)
        self.fit: Fit | None = None
        """It is there during `trainer.fit`."""
        self._voice = Voice(lambda: self.outputs.is_heard)

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **options: Any) -> Any:
        check_version(trainer)
        self.checkpoints.trainer, call, data = trainer, self._pl.trainer.call, trainer._data_connector
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                replaced(
                    call,
                    _call_callback_hooks=functools.partial(self._call_callbacks, call._call_callback_hooks),
                    _call_lightning_module_hook=functools.partial(
                        self._call_module, call._call_lightning_module_hook
                    ),
                )
            )
            # The job has its own answer to SIGTERM, and to the end of a Slurm allocation.
            stack.enter_context(replaced(trainer._signal_connector, register_signal_handlers=lambda: None))
            stack.enter_context(
                replaced(data, prepare_data=functools.partial(self._prepare_data, trainer, data.prepare_data))
            )
            self.outputs.attach(trainer, stack)
            if trainer.state.fn != "fit":
                return function(*args, **options)
            self._fit(trainer, stack, functools.partial(function, *args, **options))
        if not self.outputs.is_heard:  # The lines after `fit` may need files that only the chief's host has.
            trainer.callbacks, trainer.datamodule = [], None  # Or they would be told of an exception.
            raise SystemExit(0)
        return None

    def kill(self, signum: int) -> None:
        """Does nothing, since there is no process of this launcher's."""

    def _fit(self, trainer: Any, stack: contextlib.ExitStack, function: Callable[[], Any]) -> None:
        if Launcher.has_fitted:
            raise InputError(
                "a job has one call of trainer.fit, and Lightning's Tuner counts as one. Run each as a job "
                "of its own, and let the next begin with trainer.fit(..., ckpt_path=...)"
            )
        Launcher.has_fitted = True
        self.fit = Fit(trainer, self._driver, self.outputs, self.checkpoints, self._export)
        self.fit.attach(stack)
        try:
            function()
        finally:
            self.fit = None

    def _prepare_data(self, trainer: Any, stock: Callable[[], None]) -> None:
        """As Lightning promises, one process on each host prepares the data, and the others wait for it."""
        is_overridden = self._pl.utilities.model_helpers.is_overridden
        wanted = any(
            is_overridden("prepare_data", own) for own in (trainer.datamodule, trainer.lightning_module)
        )
        if wanted and self._driver.is_first_on_host():
            stock()

    def _call_callbacks(self, stock: Callable[..., None], *args: Any, **options: Any) -> None:
        with self._voice.speaking():
            stock(*args, **options)

    def _call_module(
        self, stock: Callable[..., Any], trainer: Any, hook: str, *args: Any, **options: Any
    ) -> Any:
        """Only the hooks that tell of an event are quiet. Others, such as `setup`, may write files."""
        with self._voice.speaking() if hook.startswith("on_") else contextlib.nullcontext():
            return stock(trainer, hook, *args, **options)
