"""`trainer.fit` in a job. Lightning's own loop goes over the epochs, and the job's passes fill them."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.checkpoints import Checkpoints, local, portable
from pscluster.worker.torch.frameworks.lightning.epochs import Epochs
from pscluster.worker.torch.frameworks.lightning.following import FollowingEpochs
from pscluster.worker.torch.frameworks.lightning.outputs import Outputs
from pscluster.worker.torch.frameworks.lightning.package import package_of, replaced
from pscluster.worker.torch.frameworks.lightning.refusals import check_settings
from pscluster.worker.torch.frameworks.lightning.state import TrainerState
from pscluster.worker.torch.frameworks.lightning.steps import Steps

FOLDERS = "Lightning's folders"
"""The key in `job.state` under which the chief tells the others where the run's logs and checkpoints go."""


class Fit:
    """Joins the job once Lightning has made the optimisers, and sees to a change of chief."""

    steps: Steps

    def __init__(
        self, trainer: Any, driver: Driver, outputs: Outputs, checkpoints: Checkpoints, export: str | None
    ) -> None:
        self._trainer, self._driver, self._export, self._pl = trainer, driver, export, package_of(trainer)
        self._outputs, self._checkpoints = outputs, checkpoints
        self._has_folders = self._has_met = False
        self._automatic: list[Any] = []
        """The loggers and the checkpoint callbacks whose folders the script has left to Lightning."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._automatic = [own for own in trainer.loggers if getattr(own, "_version", 0) is None]
        self._automatic += [own for own in self._checkpoints.callbacks if own.dirpath is None]
        self._checkpoints.attach(stack)
        stack.enter_context(replaced(loop, run=functools.partial(self._run, loop.run)))
        stack.enter_context(replaced(self._pl.loops.fit_loop, _select_data_fetcher=self._idle_fetcher))

    def decide(self, decision: bool) -> bool:
        hook = self._trainer.lightning_module._current_fx_name
        return bool(self._driver.agree(lambda: decision, str(hook))) if self._has_met else decision

    def _idle_fetcher(self, *_: Any) -> Any:
        """The job reads the DataLoader. Lightning's own start on it would draw from its generator."""
        kinds = self._pl.utilities.combined_loader._SUPPORTED_MODES

        def measure(fetcher: Any) -> Any:
            loader = fetcher.combined_loader  # It has a length only once it has an iterator.
            loader._iterator = kinds[loader._mode]["iterator"](loader.flattened, loader.limits)
            return fetcher

        return type("Idle", (self._pl.loops.fetchers._PrefetchDataFetcher,), {"__iter__": measure})()

    def _run(self, stock: Callable[[], None]) -> None:
        trainer, driver, loop = self._trainer, self._driver, self._trainer.fit_loop
        check_settings(trainer, driver)
        loop.setup_data()
        self._state = TrainerState(trainer, self._checkpoints)
        self.steps = Steps(trainer, driver, self._state, self._outputs, self._on_step)
        kind = Epochs if driver.shares_steps else FollowingEpochs
        epochs = kind(trainer, driver, self._state, self.steps, self._outputs, self._on_pass)
        self._join(epochs.schedulers())
        with contextlib.ExitStack() as stack:
            self._checkpoints.begin(stack)
            epochs.attach(stack)
            try:
                stock()
            except BaseException:
                self._state.take_back()
                driver.close_loop(raised=True)  # This must come before Lightning moves the model to the CPU.
                raise

    def _join(self, schedulers: list[Any]) -> None:
        """`schedulers` are those that the job steps."""
        trainer, module = self._trainer, self._trainer.lightning_module
        has_adapters = any(type(own).__module__.startswith("peft.") for own in module.modules())
        state = {f"scheduler {at}": own.scheduler for at, own in enumerate(trainer.lr_scheduler_configs)}
        self._driver.join(
            module,
            trainer.optimizers,
            schedulers,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            clip_norm=trainer.gradient_clip_val or None,
            state=state | {"trainer": self._state},
            export=self._export or ("trained" if has_adapters else "all"),
            overflow_holds_schedule=False,
        )
        self._driver.keep_apart(trainer.callbacks)
        if self._outputs.is_heard:
            self._tell_folders()

    def _on_pass(self) -> None:
        """Comes whenever the job has answered a request for a pass, or a loop has been closed."""
        if self._state.was_loaded:  # What this worker has logged on its way here is not the job's.
            self._outputs.forget()
        elif not self._has_met:
            self._checkpoints.check_start()
        self._has_met, self._state.was_loaded = True, False
        self._adopt_folders()
        if self._driver.is_chief and not self._outputs.is_heard:
            self._lead()
        elif self._outputs.is_heard and not self._driver.is_chief:
            self._outputs.fall_silent()

    def _on_step(self) -> None:
        self._adopt_folders()
        self._outputs.forget()
        self._checkpoints.forget()

    def _lead(self) -> None:
        trainer = self._trainer
        if not self._driver.shares_steps:
            self._outputs.adopt(self._outputs.newest_versions(), self._automatic)
            for own in self._checkpoints.callbacks:
                if own in self._automatic:
                    own.dirpath = None
                    own.setup(trainer, trainer.lightning_module, "fit")
            self._checkpoints.recall()
        self._outputs.lead()
        self._checkpoints.make_up()
        self._tell_folders()

    def _tell_folders(self) -> None:
        if self._driver.shares_steps:
            folders = [os.fspath(own.dirpath) for own in self._checkpoints.callbacks]
            self._driver.job.state[FOLDERS] = [self._outputs.versions(), portable(folders)]
            self._has_folders = True

    def _adopt_folders(self) -> None:
        if self._driver.shares_steps and not self._has_folders and FOLDERS in self._driver.job.state:
            (versions, folders), self._has_folders = self._driver.job.state[FOLDERS], True
            self._outputs.adopt(versions, self._automatic)
            for own, folder in zip(self._checkpoints.callbacks, local(folders), strict=False):
                own.dirpath = folder if own in self._automatic else own.dirpath
