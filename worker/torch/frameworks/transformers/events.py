"""Calls a Trainer's callbacks, so that the job as a whole is heard once."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import PartialState
from accelerate.state import AcceleratorState
from transformers import PrinterCallback, ProgressCallback

from pscluster.worker.torch.frameworks.callbacks import Voice
from pscluster.worker.torch.frameworks.driver import Driver

_ROLES = {"is_world_process_zero", "is_local_process_zero", "should_save", "is_main_process", "process_index"}
_RECORDED = {"on_log": "logs", "on_evaluate": "metrics"}
_NOT_SHOWN = ("loss", "train_loss", "epoch", "total_flos")
"""The job has its own curve of the loss."""
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


def only_reports(callback: Any) -> bool:
    """Whether it is one of transformers' loggers or progress bars, which never steer the training."""
    return isinstance(callback, ProgressCallback | PrinterCallback) or any(
        kind.__module__.startswith(("transformers.integrations", "transformers.utils.notebook"))
        for kind in type(callback).__mro__
    )


def _begins_on_chief(callback: Any) -> bool:
    """Whether its `on_train_begin` does more on the chief, such as opening a file that it later needs."""
    code = getattr(callback.on_train_begin, "__code__", None)
    return only_reports(callback) or bool(code and _ROLES.intersection(code.co_names))


class Events:
    """Takes the place of the handler's `call_event`, and tells the Trainer whether it is the chief."""

    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._trainer, self._driver, self._handler = trainer, driver, trainer.callback_handler
        self._handler.call_event = self._call
        self._is_chief = self._is_repeating = self._has_joined = self._has_begun_as_chief = False
        self._was_heard_to_begin = False
        self._voice = Voice(lambda: self._is_chief and not self._is_repeating)
        self._recorded: list[tuple[str, Any]] | None = None
        self._take_role()

    def begin(self) -> None:
        """Comes when the worker has the job's state. Until then nobody knows the epoch, or the chief."""
        self._has_joined = True

    def follow_role(self) -> bool:
        """Returns whether this worker has just begun to lead the present call of `train`."""
        began_as_chief = self._has_begun_as_chief
        self._take_role()
        if not (self._is_chief and self._has_joined) or began_as_chief:
            return False
        self._has_begun_as_chief, trainer = True, self._trainer
        late = [
            own
            for own in self._handler.callbacks
            if only_reports(own) or (_begins_on_chief(own) and not self._was_heard_to_begin)
        ]
        kept = [
            (own, {k: v for k, v in vars(own).items() if v is not None})
            for own in late
            if not only_reports(own)
        ]
        for own in late:
            with self.repeating(not only_reports(own)):
                self._fire([own], "on_train_begin", trainer.args, trainer.state, trainer.control)
        for own, attributes in kept:  # It must not begin its counts again.
            vars(own).update(attributes)
        return True

    @contextlib.contextmanager
    def repeating(self, is_repeating: bool) -> Iterator[None]:
        """Callbacks are not heard again in a step that is done again."""
        self._is_repeating = is_repeating
        try:
            yield
        finally:
            self._is_repeating = False

    @property
    def is_recording(self) -> bool:
        return self._recorded is not None

    def record(self, evaluate: Callable[[], Any]) -> dict[str, Any]:
        """Runs an evaluation, and returns its figures with all that it would have logged."""
        history, self._recorded = self._trainer.state.log_history, []
        before = len(history)
        try:
            return {"metrics": evaluate(), "events": self._recorded, "history": history[before:]}
        finally:
            del history[before:]
            self._recorded = None
            getattr(self._trainer, "_metrics", {}).get("eval", {}).clear()  # TRL's, if it was cut short.

    def replay(self, recorded: dict[str, Any]) -> dict[str, Any]:
        """Returns the figures, with any that callbacks have added."""
        trainer, metrics = self._trainer, recorded["metrics"]
        trainer.state.log_history += recorded["history"]
        events = [
            (event, metrics if own.keys() == metrics.keys() else own) for event, own in recorded["events"]
        ]
        for event, own in events:
            trainer.control = getattr(self._handler, event)(trainer.args, trainer.state, trainer.control, own)
            metrics.update(own if event == "on_evaluate" else {})
        return dict(metrics)

    def _take_role(self) -> None:
        """The Trainer believes that it is the only process. One whose index is not 0 writes nothing."""
        self._is_chief, state = self._driver.is_chief, self._trainer.state
        state.is_world_process_zero = state.is_local_process_zero = self._is_chief
        for shared in (PartialState._shared_state, AcceleratorState._shared_state):
            shared.update(process_index=int(not self._is_chief), local_process_index=int(not self._is_chief))

    def _call(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        if self._recorded is not None and event in _RECORDED:
            self._recorded.append((event, details[_RECORDED[event]]))
            return control
        if event == "on_train_begin":
            self._has_joined = self._has_begun_as_chief = False
            self._was_heard_to_begin = self._is_chief
            for callback in self._handler.callbacks:
                for value in vars(callback).values():
                    self._voice.gate(value)
        if event == "on_epoch_begin" and not self._has_joined:
            return control
        if event == "on_log" and (self._driver.shares_steps or self._is_chief):
            logs = details["logs"]
            self._driver.log(
                {k: v for k, v in logs.items() if k not in _NOT_SHOWN and not k.endswith(_TIMINGS)}
            )
        if event == "on_save" and not self._is_chief:
            return control
        waits = self._trainer.is_in_train and not self._has_begun_as_chief
        reports = self._is_chief and not (waits or self._is_repeating)
        callbacks = [own for own in self._handler.callbacks if reports or not only_reports(own)]
        return self._fire(callbacks, event, args, state, control, **details)

    def _fire(
        self, callbacks: list[Any], event: str, args: Any, state: Any, control: Any, **details: Any
    ) -> Any:
        """On a worker that is not the chief, a callback may miss a file that only the chief has written."""
        one, misses = copy.copy(self._handler), () if self._is_chief else (FileNotFoundError,)
        with self._voice.speaking():
            for callback in callbacks:
                one.callbacks = [callback]
                with contextlib.suppress(*misses):
                    control = type(one).call_event(one, event, args, state, control, **details)
        return control
