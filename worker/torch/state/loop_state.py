"""What a step changes besides tensors: parameter groups, scheduler, scaler and modes. Versions hold it."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from pscluster.common.errors import InputError
from pscluster.common.optim.update import Hyper
from pscluster.worker.torch.state.layer_modes import LayerModes
from pscluster.worker.torch.state.optimizer import Optimizer, Update
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.torch.state.resume import ScriptStart, follows_another_function

BASE_BYTES, GROUP_BYTES = 8192, 1024
"""Room for the state on the servers. It is fixed for the job, like any tensor's size."""
_OWN_TO_A_WORKER = ("params", "param_names", "foreach", "fused", "capturable")
_COMPARED = ("lr", "weight_decay", "momentum", "betas", "eps")
"""Other keys of a group may hold what the optimiser has computed, which unlike devices round differently."""
_NAMED_GROUPS = 8
_clip_grad_norm = torch.nn.utils.clip_grad_norm_
_LARGEST = float(np.finfo(np.float32).max)


def _encode(state: dict[str, Any]) -> bytes:
    return json.dumps({key: to_plain(own, key) for key, own in state.items()}, separators=(",", ":")).encode()


def _difference(mine: Any, theirs: Any, path: str = "") -> str | None:
    if isinstance(mine, list) and isinstance(theirs, list) and len(mine) == len(theirs):
        mine, theirs = dict(enumerate(mine)), dict(enumerate(theirs))
    if isinstance(mine, dict) and isinstance(theirs, dict):
        inner = (_difference(mine.get(k), theirs.get(k), f"{path}.{k}") for k in {**mine, **theirs})
        return next(filter(None, inner), None)
    return None if repr(mine) == repr(theirs) else f"{path[1:]} is {mine} here, and {theirs} on the chief"


def _listed(schedules: Any) -> list[Any]:
    return schedules if isinstance(schedules, list) else [] if schedules is None else [schedules]


def _is_array(value: Any) -> bool:
    """Whether it is a tensor of several values, or a list of those."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, torch.Tensor) and first.dim() > 0


def set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    """An option that is a tensor stays that tensor, since a compiled step may have captured it."""
    for key, value in options.items():
        if isinstance(group.get(key), torch.Tensor) and not group[key].dim():
            group[key].fill_(value)
        else:
            group[key] = value


class TableSettings(Protocol):
    def changes(self) -> dict[str, Any]: ...

    def restore(self, changes: dict[str, Any]) -> None: ...


class LoopState:
    """Owns the script's optimisers, schedulers and scaler, and turns their state into JSON and back."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer,
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
        *,
        clip_norm: float | None = None,
        tables: TableSettings | None = None,
    ) -> None:
        for scheduler in schedulers:
            if not any(getattr(scheduler, "optimizer", None) is inner for inner in optimizer.inners):
                raise InputError(
                    "scheduler= must be a torch.optim.lr_scheduler of the optimiser that join() gets; "
                    "pass both without a wrapper. A script for Accelerate needs no join(), only "
                    "`from pscluster.accelerate import Accelerator`"
                )
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise InputError(f"scaler= must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
        self.optimizer, self.schedulers = optimizer, schedulers
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        self.room = BASE_BYTES + GROUP_BYTES * len(optimizer.groups) + len(optimizer.params())
        self._origin = ""
        self._model, self._modes = model, LayerModes(torch.nn.Module())
        self._start: ScriptStart | None = None
        self.steps = 0
        """The step that the schedulers are at."""
        self.tables = tables
        self.waits_for_update = self.was_skipped = False
        """Whether a step that the scaler skips holds the schedulers back, and whether the last one has."""
        self.clip_norm = None if clip_norm is None else float(clip_norm)

    def begin(self) -> str:
        """Takes the present state for the script's own start, and returns a checksum of it."""
        text = _encode(self._values({}))
        self._origin, self._modes = hashlib.sha256(text).hexdigest()[:8], LayerModes(self._model)
        self._start = ScriptStart(lambda: from_plain(json.loads(text)))
        return self._origin

    def note_modes(self) -> None:
        """At the end of a pass, since an evaluation between two steps may switch the modes too."""
        self._modes.note()

    def schedule_steps(self) -> list[Any]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self.schedulers]

    def glance(self) -> tuple[Hyper, Any, str, Any]:
        """Changes whenever a script changes the state in any usual way, and costs next to nothing."""
        tables = self.tables and self.tables.changes()
        return self.optimizer.hyper(), self.schedule_steps(), self._trained(), tables

    def dump(
        self, used: Hyper = (), script: dict[str, Any] | None = None, *, for_servers: bool = True
    ) -> bytes:
        """`used` are the options of the step that led here, so that workers can compare those too.

        `script` is what else they compare.
        """
        options = self.optimizer.rule.options
        more = {"used": [dict(zip(options, group, strict=True)) for group in used], "step": self.steps}
        more |= {"modes": self._modes.noted} if self._modes.noted else {}
        data = _encode(self._values(more | ({"script": script} if script else {})))
        if for_servers and len(data) > self.room:
            raise InputError(
                f"the scheduler and the parameter groups take {len(data)} bytes as JSON, and there is room "
                f"for {self.room}; compute the rate from the step, as LambdaLR does, rather than keep a table"
            )
        return data

    def brief(self, script: dict[str, Any]) -> bytes:
        """Returns what workers that run the optimiser compare in each step. Its size has a bound."""
        groups = [{key: group[key] for key in _COMPARED if key in group} for group in self.optimizer.groups]
        further = _encode({"groups": groups[_NAMED_GROUPS:]}) if len(groups) > _NAMED_GROUPS else b""
        brief = {
            "param_groups": groups[:_NAMED_GROUPS],
            "the checksum of further groups": zlib.crc32(further),
            "the checksum of requires_grad": zlib.crc32(self._trained().encode()),
            "modes": zlib.crc32(self._modes.noted.encode()),
            "script": script,
        }
        return _encode(brief)

    def group_arrays(self) -> dict[str, torch.Tensor]:
        """Returns the tensors that some optimisers keep in their groups. `dump` leaves those out."""
        return {
            f"pscluster.groups/{number}/{key}/{place}": tensor
            for number, group in enumerate(self.optimizer.groups)
            for key, own in group.items()
            if key not in _OWN_TO_A_WORKER and _is_array(own)
            for place, tensor in enumerate([own] if isinstance(own, torch.Tensor) else own)
        }

    def _trained(self) -> str:
        return "".join(["01"[param.requires_grad] for param in self.optimizer.params()])

    def _values(self, more: dict[str, Any]) -> dict[str, Any]:
        groups, schedules = self.optimizer.groups, [own.state_dict() for own in self.schedulers]
        state = {
            "used": [],
            **more,
            "param_groups": [
                {key: own for key, own in group.items() if key not in _OWN_TO_A_WORKER and not _is_array(own)}
                for group in groups
            ],
            "scheduler": schedules if len(schedules) > 1 else next(iter(schedules), None),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "requires_grad": self._trained(),
            "origin": self._origin,
        }
        if self._start:
            state["start"] = self._start.record(state)
        if self.tables and (changes := self.tables.changes()):
            state["tables"] = changes
        return state

    def load(self, data: bytes, step: int | None) -> None:
        """From version `step`. The state may be older, as when an async worker pushed it.

        With no `step`, the state is a worker's own, and each scheduler goes on from where that had it.
        """
        state = from_plain(json.loads(data))
        stored = _listed(state["scheduler"])
        for name, had, has in (
            ("scheduler", len(stored), len(self.schedulers)),
            ("scaler", int(state["scaler"] is not None), int(self.scaler is not None)),
        ):
            if had != has:
                count = {0: f"no {name}", 1: f"a {name}"}.get(had, f"{had} {name}s")
                raise InputError(
                    f"the checkpoint was taken with {count}; resume with the script that wrote it"
                )
        assert self._start is not None
        reached = state.setdefault("step", step)
        rescheduled = any(map(follows_another_function, self.schedulers, stored))
        if state["origin"] != self._origin or rescheduled:
            self._start.overrule(state, rescheduled)
        self._modes.load(state.get("modes", ""))
        for group, own in zip(self.optimizer.groups, state["param_groups"], strict=True):
            set_options(group, own)
        for scheduler, own in zip(self.schedulers, _listed(state["scheduler"]), strict=True):
            scheduler.load_state_dict(own)
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        if self.tables:
            self.tables.restore(state.get("tables", {}))
        for param, flag in zip(self.optimizer.params(), state["requires_grad"], strict=True):
            param.requires_grad_(flag == "1")
        self.steps = state["step"]
        if step is None and self.steps < reached:  # The schedule is new, and has been put back to its start.
            for scheduler, own in zip(self.schedulers, stored, strict=True):
                for _ in range(min(own.get("last_epoch", reached), reached)):
                    scheduler.step()
            self.steps = reached
        self.advance_to(step or 0)

    def check_agrees(self, mine: bytes, theirs: bytes, step: int) -> dict[str, Any] | None:
        """Returns the chief's `script`, for the caller to compare, unless all is the same."""
        if mine == theirs:
            return None
        states = json.loads(mine), json.loads(theirs)
        script = [state.pop("script", None) for state in states][1]
        if len({state.pop("modes", "") for state in states}) > 1:
            raise InputError(
                f"in step {step}, some layers were in eval mode on one worker and in training mode on "
                "another; call model.train() after each evaluation"
            )
        if repr(states[0]) != repr(states[1]) and (difference := _difference(*states)):
            raise InputError(
                f"the workers disagree in step {step}: {difference}. "
                "Every worker must make the same changes, so let them depend only on job.steps_done and on "
                "the figures of job.evaluate"
            )
        return dict(from_plain(script)) if script else None

    def advance_to(self, step: int) -> None:
        """Steps the schedulers until they are at that step. They never go back."""
        for _ in range(self.steps, step) if self.schedulers else ():
            self.advance(Update())
        self.steps = max(self.steps, step)

    def advance(self, update: Update) -> None:
        """Steps the schedulers of the optimisers whose turn it was."""
        self.was_skipped = self.waits_for_update and not self.optimizer.has_stepped
        self.optimizer.has_stepped = False
        for scheduler in () if self.was_skipped else self.schedulers:
            if update.only in (None, scheduler.optimizer):
                scheduler.step()
        self.steps += 1

    def step_optimizer(
        self, has_gradient: bool, clip_norm: float | None, update: Update, *, scaled: bool = True
    ) -> None:
        """What a plain loop does after backward, for a worker that runs the optimiser itself.

        A mean from the servers is no longer `scaled`.
        """
        if not has_gradient:
            return self.update_scaler(overflow=False)
        scaler = self.scaler if scaled else None
        if scaler and (update.clips or clip_norm is not None) and not self.unscaled():
            for inner in self.optimizer.stepped_by(update):
                scaler.unscale_(inner)
        update.add_carry()
        for clip in update.clips:
            clip()
        if update.holds:
            return None
        if clip_norm is not None:
            _clip_grad_norm(self.optimizer.params(update.only), clip_norm)
        self.optimizer.step(scaler, update)
        return scaler.update() if scaler else self.update_scaler(overflow=False)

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
