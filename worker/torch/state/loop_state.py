"""What a step changes besides tensors: parameter groups, scheduler, scaler and modes. Versions hold it."""

import hashlib
import json
import numbers
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from pscluster.common.errors import InputError
from pscluster.common.optim.update import Hyper
from pscluster.worker.torch.state.layer_modes import LayerModes
from pscluster.worker.torch.state.optimizer import Optimizer
from pscluster.worker.torch.state.resume import ScriptStart, follows_another_function

BASE_BYTES, GROUP_BYTES = 8192, 1024
"""Room for the state. It is fixed for the job, like any tensor's size."""
_TAG = "__type__"
_OWN_TO_A_WORKER = ("params", "param_names", "foreach", "fused", "capturable")
_LARGEST = float(np.finfo(np.float32).max)


def _plain(value: Any, path: str) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_plain(item, path) for item in value]
    if isinstance(value, tuple):
        return {_TAG: "tuple", "items": _plain(list(value), path)}
    if isinstance(value, dict):
        # Functions are the script's code, which every worker has.
        items = {key: _plain(item, f"{path}.{key}") for key, item in value.items() if not callable(item)}
        if type(value) is dict and all(isinstance(key, str) for key in items):
            return items
        pairs = [[_plain(key, path), item] for key, item in items.items()]
        return {_TAG: "Counter" if isinstance(value, Counter) else "dict", "items": pairs}
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, torch.Tensor) and not value.dim():
        return value.item()
    raise InputError(
        f"{path} is a {type(value).__name__}, which cannot be passed to a worker that joins later; "
        "keep only numbers, strings, lists and dicts there"
    )


def _typed(value: dict[str, Any]) -> Any:
    if _TAG not in value:
        return value
    if value[_TAG] == "tuple":
        return tuple(value["items"])
    return (Counter if value[_TAG] == "Counter" else dict)(dict(value["items"]))


def _difference(mine: Any, theirs: Any, path: str = "") -> str | None:
    if isinstance(mine, list) and isinstance(theirs, list) and len(mine) == len(theirs):
        mine, theirs = dict(enumerate(mine)), dict(enumerate(theirs))
    if isinstance(mine, dict) and isinstance(theirs, dict):
        inner = (_difference(mine.get(k), theirs.get(k), f"{path}.{k}") for k in {**mine, **theirs})
        return next(filter(None, inner), None)
    return None if repr(mine) == repr(theirs) else f"{path[1:]} is {mine} here, and {theirs} on the chief"


class TableSettings(Protocol):
    def changes(self) -> dict[str, Any]: ...

    def restore(self, changes: dict[str, Any]) -> None: ...


class LoopState:
    """Owns the script's optimiser, scheduler and scaler, and turns their state into JSON and back."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        scaler: torch.amp.GradScaler | None,
        *,
        clip_norm: float | None = None,
        tables: TableSettings | None = None,
    ) -> None:
        groups = optimizer.inner.param_groups
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise InputError(
                "ReduceLROnPlateau follows a metric, not the steps; use a scheduler that counts steps"
            )
        if scheduler is None and any("initial_lr" in group for group in groups):
            raise InputError(
                "the optimiser has a scheduler; pass it as join(..., scheduler=...), which steps it"
            )
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer.inner:
            raise InputError(
                "scheduler= must be a torch.optim.lr_scheduler of the optimiser that join() gets"
            )
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise InputError(f"scaler= must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
        self.optimizer, self._scheduler = optimizer, scheduler
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        self._params = [param for group in groups for param in group["params"]]
        self.room = BASE_BYTES + GROUP_BYTES * len(groups) + len(self._params)
        self._origin = ""
        self._model, self._modes = model, LayerModes(torch.nn.Module())
        self._start: ScriptStart | None = None
        self.steps = 0
        """The step that the scheduler is at."""
        self.tables = tables
        self.clip_norm = None if clip_norm is None else float(clip_norm)

    def begin(self) -> str:
        """Takes the present state for the script's own start, and says it in words."""
        text = self._json({})
        self._origin, self._modes = hashlib.sha256(text).hexdigest()[:8], LayerModes(self._model)
        self._start = ScriptStart(lambda: json.loads(text, object_hook=_typed))
        return f"{self.optimizer.describe()}, with groups, scheduler and scaler {self._origin}"

    def note_modes(self) -> None:
        """At the end of a pass, since an evaluation between two steps may switch the modes too."""
        self._modes.note()

    def glance(self) -> tuple[Hyper, Any, list[bool], Any]:
        """Changes whenever a script changes the state in any usual way, and costs next to nothing."""
        trained = [param.requires_grad for param in self._params]
        tables = self.tables and self.tables.changes()
        return self.optimizer.hyper(), getattr(self._scheduler, "last_epoch", None), trained, tables

    def dump(self, used: Hyper = ()) -> bytes:
        """`used` are the options of the step that led here, so that workers can compare those too."""
        options = self.optimizer.rule.options
        more = {"used": [dict(zip(options, group, strict=True)) for group in used], "step": self.steps}
        return self._json(more | ({"modes": self._modes.noted} if self._modes.noted else {}))

    def _json(self, more: dict[str, Any]) -> bytes:
        groups = self.optimizer.inner.param_groups
        state = {
            "used": [],
            **more,
            "param_groups": [{k: v for k, v in g.items() if k not in _OWN_TO_A_WORKER} for g in groups],
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "requires_grad": "".join("01"[param.requires_grad] for param in self._params),
            "origin": self._origin,
        }
        if self._start:
            state["start"] = self._start.record(state)
        if self.tables and (changes := self.tables.changes()):
            state["tables"] = changes
        data = json.dumps({k: _plain(v, k) for k, v in state.items()}, separators=(",", ":")).encode()
        if len(data) > self.room:
            raise InputError(
                f"the scheduler and the parameter groups take {len(data)} bytes as JSON, and there is room "
                f"for {self.room}; compute the rate from the step, as LambdaLR does, rather than keep a table"
            )
        return data

    def load(self, data: bytes, step: int) -> None:
        """From version `step`. The state may be older, as when an async worker pushed it."""
        state = json.loads(data, object_hook=_typed)
        for name, own in (("scheduler", self._scheduler), ("scaler", self.scaler)):
            if (state[name] is None) != (own is None):
                had = "no" if state[name] is None else "a"
                raise InputError(
                    f"the checkpoint was taken with {had} {name}; resume with the script that wrote it"
                )
        assert self._start is not None
        state.setdefault("step", step)
        if state["origin"] != self._origin or follows_another_function(self._scheduler, state["scheduler"]):
            self._start.overrule(state, self._scheduler)
        self._modes.load(state.get("modes", ""))
        for group, stored in zip(self.optimizer.inner.param_groups, state["param_groups"], strict=True):
            for key, value in stored.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        if self.tables:
            self.tables.restore(state.get("tables", {}))
        for param, flag in zip(self._params, state["requires_grad"], strict=True):
            param.requires_grad_(flag == "1")
        self.steps = state["step"]
        self.advance_to(step)

    def check_agrees(self, mine: bytes, theirs: bytes, step: int) -> None:
        if mine == theirs:
            return
        states = json.loads(mine), json.loads(theirs)
        if len({state.pop("modes", "") for state in states}) > 1:
            raise InputError(
                f"in step {step}, some layers were in eval mode on one worker and in training mode on "
                "another; call model.train() after each evaluation"
            )
        if difference := _difference(*states):
            raise InputError(
                f"the workers disagree in step {step}: {difference}. "
                "Every worker must make the same changes, so let them depend only on job.steps_done"
            )

    def advance_to(self, step: int) -> None:
        """Steps the scheduler until it is at that step. It never goes back."""
        if self._scheduler is not None:
            for _ in range(self.steps, step):
                self._scheduler.step()
        self.steps = max(self.steps, step)

    def step_optimizer(
        self, has_gradient: bool, clip_norm: float | None, closure: Callable[[], Any] | None = None
    ) -> None:
        """What a plain loop does after backward, for a worker that runs the optimiser itself."""
        if not has_gradient:
            return self.update_scaler(overflow=False)
        if clip_norm is not None:
            if self.scaler and not self.unscaled():
                self.scaler.unscale_(self.optimizer.inner)
            torch.nn.utils.clip_grad_norm_(self._params, clip_norm)
        self.optimizer.step(self.scaler, closure)
        if self.scaler:
            self.scaler.update()

    def check_scaled(self) -> None:
        if self.scaler and self.scaler._scale is None:
            raise InputError("join() was given a scaler, so call scaler.scale(loss).backward()")

    def unscaled(self) -> bool:
        """Whether the script has called `scaler.unscale_` in this step."""
        return bool(self.scaler and self.scaler._per_optimizer_states)

    def update_scaler(self, overflow: bool) -> None:
        """What `scaler.update()` does, for a step whose overflow the servers judge."""
        if self.scaler is None:
            return
        state = self.scaler.state_dict()
        scale, clean = state["scale"], state["_growth_tracker"] + 1
        if overflow:
            scale, clean = scale * state["backoff_factor"], 0
        elif clean == state["growth_interval"]:
            grown = scale * state["growth_factor"]
            scale, clean = grown if grown <= _LARGEST else scale, 0
        if self.unscaled():
            self.scaler.update(scale)
        self.scaler.load_state_dict(state | {"scale": float(np.float32(scale)), "_growth_tracker": clean})
