"""The methods of a `Trainer` that differ in a job. `distribute` puts them in front of the script's class."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import transformers
from transformers.trainer_utils import get_last_checkpoint

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.cures import EDITED_GRADIENT
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.transformers.epochs import Epochs, Plan
from pscluster.worker.torch.frameworks.transformers.events import Events
from pscluster.worker.torch.frameworks.transformers.record import STATE_FILE

_CURES = {
    EDITED_GRADIENT: r"\1 Clip with max_grad_norm, and make other edits in a callback's on_pre_optimizer_step"
}


def _read_here(loader: Any) -> Any:
    """Accelerate's loader for a stream reads it only in the first process, and here every worker must."""
    if "state" in vars(loader):
        loader.state = SimpleNamespace(**vars(loader.state) | {"process_index": 0})
    return loader


class InJob(transformers.Trainer):
    """The Trainer prepares and finishes as ever. In between, `Epochs` runs its steps on the job's loop."""

    def enter_job(self, export: str | None) -> None:
        self._driver = Driver(transformers, accelerate, cures=_CURES)
        self._events, self._export = Events(self, self._driver), export
        self._epochs: Epochs | None = None
        self._lacks_checkpoint: object = None
        self._loads: list[Callable[[], None]] = []
        """What the Trainer would have loaded from its own checkpoint, which must wait until it has joined."""
        self.accelerator.prepare_optimizer = lambda optimizer, **_: optimizer  # The job steps it.
        prepare = self.accelerator.prepare_data_loader
        self.accelerator.prepare_data_loader = lambda *args, **options: _read_here(prepare(*args, **options))
        if self.pop_callback(transformers.ProgressCallback):  # The launcher has a progress bar.
            self.add_callback(transformers.PrinterCallback)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """A checkpoint that is on another host only is no fault, if the job's state comes from there."""
        folder = resume_from_checkpoint
        if folder is True:
            folder = Path(self.args.output_dir).is_dir() and get_last_checkpoint(self.args.output_dir)
        is_whole = bool(folder) and Path(folder, STATE_FILE).exists()
        self._lacks_checkpoint, self._loads = not is_whole and resume_from_checkpoint, []
        return super().train(folder if is_whole else None, *args, **options)

    def hyperparameter_search(self, *_: Any, **__: Any) -> Any:
        raise InputError("a job trains one model; start one for each trial, as with pscluster.launch()")

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self._loads.append(functools.partial(super()._load_optimizer_and_scheduler, checkpoint))

    def _load_scaler(self, checkpoint: str) -> None:
        self._loads.append(functools.partial(super()._load_scaler, checkpoint))

    def _run_epoch(self, **arguments: Any) -> None:
        """Runs all epochs, since a worker that joins begins in any of them."""
        plan = Plan(**{name: arguments[name] for name in Plan._fields})
        self._epochs = Epochs(self, self._driver, self._events, plan, self._export)
        self._epochs.run(self._loads, self._lacks_checkpoint)
        self.control.should_training_stop = True

    def compute_loss(self, *args: Any, **options: Any) -> Any:
        if self._epochs is None:
            return super().compute_loss(*args, **options)
        self._epochs.passes.is_in_loss = True
        try:
            return super().compute_loss(*args, **options)
        finally:
            self._epochs.passes.is_in_loss = False

    # Evaluation.

    def evaluate(self, *args: Any, **options: Any) -> dict[str, Any]:
        """Nothing is logged or called back until the workers have agreed on the figures."""
        evaluate = functools.partial(super().evaluate, *args, **options)
        if self._events.is_recording:  # It calls itself for each of several sets.
            return dict(evaluate())
        return self._events.replay(self._driver.agree(lambda: self._events.record(evaluate)))

    def prediction_step(self, *args: Any, **options: Any) -> Any:
        if (
            not self.args.batch_eval_metrics
        ):  # Those keep sums of their own, which must not be left half done.
            self._driver.check_race()
        return super().prediction_step(*args, **options)

    # Files, which only the chief writes.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        if self._epochs:
            self._epochs.record.note_checkpoint()
        if self._driver.is_chief:
            super()._save_checkpoint(model, trial)

    def save_model(self, *args: Any, **options: Any) -> None:
        if self._driver.is_chief:
            super().save_model(*args, **options)

    def _load_best_model(self) -> None:
        """The best checkpoint may lie on a former chief's host, so every worker has kept its weights."""
        folder = Path(self.state.best_model_checkpoint)
        is_kept = self._epochs and self._epochs.record.load_best()
        if is_kept and not folder.exists():
            self.save_model(str(folder), _internal_call=True)
        elif not is_kept and folder.exists():
            super()._load_best_model()
