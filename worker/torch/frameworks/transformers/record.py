"""All that a Trainer knows of its run, apart from the model and the optimiser. Joiners and resumes get it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerCallback

from pscluster.worker.torch.frameworks.callbacks import Attributes
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.note import Note
from pscluster.worker.torch.frameworks.transformers.events import only_reports
from pscluster.worker.torch.state.frozen import load_parts
from pscluster.worker.torch.state.keeper import copies
from pscluster.worker.torch.state.script_state import Settled, copy_of

STATE_FILE = "trainer_state.json"
"""It is the last file of a Trainer's checkpoint to be written."""
_OF_A_WORKER = ("model", "model_wrapped", "train_dataset", "eval_dataset", "_loads", "_lacks_checkpoint")
_BEFORE_A_STEP = ("on_epoch_begin", "on_step_begin")


@dataclasses.dataclass
class Position:
    epoch: int = 0
    batches: int = 0
    """How many of the loader's batches this epoch has had."""
    in_epoch: bool = False
    """Whether the callbacks have heard of this epoch's beginning."""
    has_steps: bool = False
    """Whether the job's present loop has had a step. One over an empty stream has none."""
    is_cut: bool = False
    """Whether the Trainer has left the job's present loop, which would have gone on."""
    is_stopped: bool = False
    """Whether a callback has ended the training before its last step."""
    saved_at: int | None = None
    """The step of the Trainer's newest checkpoint."""
    learning_rate: float | None = None
    grad_norm: Any = None
    """These two are of the last step."""


class Record(Settled):
    """Owns the Trainer's position and its best weights. It changes only when a step has counted.

    The exception is what callbacks do as a step begins, so a note of them is kept until it ends.
    """

    def __init__(self, trainer: Any, driver: Driver, position: Position) -> None:
        self._trainer, self._driver, self.position = trainer, driver, position
        self.was_loaded = False
        self._best: dict[str, Tensor] = {}
        model, roles = trainer.model, ("is_world_process_zero", "is_local_process_zero")
        self._parts = {
            "trainer": Attributes(trainer, model, _OF_A_WORKER),
            "state": Attributes(trainer.state, model, roles),
        }
        self._changing: dict[str, Any] = {}
        """The callbacks that are called as a step begins, and in `_before` what they were until then."""
        self._before: Note | None = None
        callbacks = [own for own in trainer.callback_handler.callbacks if not only_reports(own)]
        for number, own in enumerate(callbacks):
            kind = type(own)
            name = f"{kind.__name__} {sum(type(other) is kind for other in callbacks[:number])}"
            self._parts[name] = Attributes(own, model)
            if any(getattr(kind, event) is not getattr(TrainerCallback, event) for event in _BEFORE_A_STEP):
                self._changing[name] = own

    def state_dict(self) -> dict[str, Any]:
        now = Note(list(self._changing.values()))
        (self._before or now).restore()
        parts = {name: own.state_dict() for name, own in self._parts.items()}
        parts |= {name: dict(copy_of(parts[name])) for name in self._changing}
        now.restore()
        first = getattr(self._trainer, "_initial_global_step", 0)
        return {"parts": parts, "position": vars(self.position), "best": self._best, "first step": first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in self._parts.items():
            own.load_state_dict(state["parts"].get(name, {}))
        vars(self.position).update(state["position"])
        self._trainer._initial_global_step = state[
            "first step"
        ]  # A joiner may have found a later checkpoint.
        self._best, self.was_loaded, self._before = state["best"], True, None

    def begin_step(self) -> None:
        """If the last attempt at a step has not counted, this takes back what its callbacks have done."""
        if self._before:
            self._before.restore()
        self._before = Note(list(self._changing.values()))

    def end_step(self) -> None:
        self._before = None

    def note_checkpoint(self) -> None:
        """Comes on every worker when the chief writes the Trainer's checkpoint."""
        state = self._trainer.state
        self.position.saved_at = state.global_step
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self._folder())
            if self._trainer.args.load_best_model_at_end:
                self._best = copies(self._driver.weights(), "cpu")

    @property
    def lacks_checkpoint(self) -> bool:
        """Whether the present step has a checkpoint, which a former chief has not left on this host."""
        is_due = self.position.saved_at == self._trainer.state.global_step
        return is_due and not (self._folder() / STATE_FILE).exists()

    def load_best(self) -> bool:
        load_parts(self._trainer.model, self._best)
        return bool(self._best)

    def _folder(self) -> Path:
        return Path(self._trainer.args.output_dir, f"checkpoint-{self._trainer.state.global_step}")
