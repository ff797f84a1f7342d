"""The user's optimiser as an update rule: which rule, with which options, and with what state."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.rules import RULES, Rule, choose_rule
from pscluster.common.optim.update import Hyper
from pscluster.worker.torch.state.layout import ModelLayout, copy_all

_ADAM = ("betas", "eps", "amsgrad", "decoupled_weight_decay")
_CLASSES: dict[type, tuple[str, tuple[str, ...]]] = {
    optim.SGD: ("sgd", ("momentum", "dampening", "nesterov")),
    optim.Adam: ("adam", _ADAM),
    optim.AdamW: ("adamw", _ADAM),
    optim.Adagrad: ("adagrad", ("lr_decay", "initial_accumulator_value", "eps")),
    optim.RMSprop: ("rmsprop", ("alpha", "eps", "momentum", "centered")),
    optim.Adadelta: ("adadelta", ("rho", "eps")),
}
_ANY_CLASS = ("lr", "weight_decay", "foreach", "fused", "capturable", "initial_lr")
"""The last four change how PyTorch computes the update, or nothing; never what the update is."""
_VARIANTS = ("amsgrad", "centered", "decoupled_weight_decay")
_ELSE = "or let the workers run it: in sync mode with cluster.update: workers, or in local mode"


class Update(NamedTuple):
    """What a script asks of one step's update."""

    closure: Callable[[], Any] | None = None
    only: optim.Optimizer | None = None
    """The one optimiser that steps, if not all of them do."""
    clips: Sequence[Callable[[], object]] = ()
    """The script's own calls that clip, put off until `.grad` is the whole batch's gradient."""
    add_carry: Callable[[], object] = lambda: None
    """It comes before those calls, and adds the gradients that earlier steps have held back."""
    holds: bool = False
    """No optimiser steps, since the script accumulates by hand. The last of `clips` takes the gradient."""


class Optimizer:
    """Wraps the script's optimisers, of any class, for a worker that runs them itself."""

    rule = RULES["outer"]
    """The servers have no rule for these optimisers, so a rule without state stands in for them."""

    def __init__(self, *optimizers: optim.Optimizer) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, optim.Optimizer):
                raise InputError(
                    "join() takes a torch.optim.Optimizer second, or a list of them, not a "
                    f"{type(optimizer).__name__}"
                )
            if type(optimizer).__name__ == "AcceleratedOptimizer":
                raise InputError(
                    "join() takes no optimiser from accelerate's prepare(); leave out join() and its loop, "
                    "and use `from pscluster.accelerate import Accelerator`"
                )
        self.inners, self.name = optimizers, " and ".join(type(own).__name__ for own in optimizers)
        self._sizes = [len(group["params"]) for group in self.groups]
        self._first_state: dict[Tensor, Any] = {}
        self._stepping = False
        self.has_stepped = False
        """It becomes true when an optimiser's `step` is called, which a scaler skips after an overflow."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for inner in self.inners for group in inner.param_groups]

    def params(self, only: optim.Optimizer | None = None) -> list[Tensor]:
        return [param for group in (only.param_groups if only else self.groups) for param in group["params"]]

    def group_numbers(self) -> dict[int, int]:
        """Maps the id of each parameter to the number of its group."""
        return {id(param): number for number, group in enumerate(self.groups) for param in group["params"]}

    @property
    def is_stepping(self) -> bool:
        return self._stepping

    def guard(self) -> None:
        """From now on the script's own `optimizer.step()` raises."""
        for inner in self.inners:
            if inner not in _GUARDS:
                inner.register_step_pre_hook(_refuse_step)
            _GUARDS[inner] = weakref.ref(self)
            inner._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler warns of no step.

    def describe(self) -> str:
        return self.name

    def hyper(self) -> Hyper:
        return tuple((float(group.get("lr") or 0),) for group in self._checked_groups())

    def step(self, scaler: torch.amp.GradScaler | None, update: Update) -> None:
        self._stepping, arguments = True, () if update.closure is None else (update.closure,)
        try:
            for inner in self.stepped_by(update):
                scaler.step(inner, *arguments) if scaler else inner.step(*arguments)
        finally:
            self._stepping = False

    def stepped_by(self, update: Update) -> Sequence[optim.Optimizer]:
        """Of several optimisers, one whose parameters have no gradient sits the step out."""
        if update.only or len(self.inners) == 1:
            return [update.only or self.inners[0]]
        return [own for own in self.inners if any(param.grad is not None for param in self.params(own))]

    def remember_state(self) -> None:
        """Takes the present state for the one to which `reset` goes back."""
        self._first_state = {p: copy.deepcopy(own) for inner in self.inners for p, own in inner.state.items()}

    def reset(self) -> None:
        for inner in self.inners:
            inner.state.clear()
            first = self._first_state
            inner.state.update((p, copy.deepcopy(first[p])) for p in self.params(inner) if p in first)

    def export_state(self, layout: ModelLayout, rows: Sequence[Floats]) -> list[int]:
        return [0] * len(layout.specs)

    def import_state(self, states: Mapping[Tensor, tuple[int, Sequence[Tensor]]]) -> None:
        """Does nothing, since no server holds this optimiser's state."""

    def _checked_groups(self) -> list[dict[str, Any]]:
        groups = self.groups
        if [len(group["params"]) for group in groups] != self._sizes:
            raise InputError(
                "the optimiser's parameter groups changed after join(); give it every parameter at the "
                f"start, and switch requires_grad on when one should begin to train, {_ELSE}"
            )
        return groups


_GUARDS: "weakref.WeakKeyDictionary[optim.Optimizer, weakref.ref[Optimizer]]" = weakref.WeakKeyDictionary()
"""For each optimiser that has been joined, the wrapper that may step it. A later phase has a new one."""


def _refuse_step(inner: optim.Optimizer, *_: object) -> None:
    guard = _GUARDS.get(inner)
    if not (guard and (wrapper := guard()) and wrapper.is_stepping):
        raise InputError(
            "optimizer.step() would change only this worker's copy; "
            "job.step() takes its place, and that of scheduler.step(), scaler.step() and zero_grad()"
        )
    wrapper.has_stepped = True


def updates_of(state: Mapping[str, Any]) -> int:
    """Returns how often a parameter has been updated. SGD does not count, and only tells whether it has."""
    return int(state.get("step", state.get("momentum_buffer") is not None))


class ServedOptimizer(Optimizer):
    """An optimiser that the servers can run. Raises InputError for what they would compute differently."""

    def __init__(self, *optimizers: optim.Optimizer) -> None:
        super().__init__(*optimizers)
        self.inner = optimizer = optimizers[0]
        if len(optimizers) > 1:
            raise InputError(f"the servers run one optimiser, not {len(optimizers)}; use one, {_ELSE}")
        if type(optimizer) not in _CLASSES:
            kind, known = type(optimizer), ", ".join(known.__name__ for known in _CLASSES)
            raise InputError(
                f"the servers cannot run {kind.__module__}.{kind.__qualname__}; "
                f"use one of these classes of torch.optim itself: {known}; {_ELSE}"
            )
        hooks = {
            *optimizer._optimizer_step_pre_hooks.values(),
            *optimizer._optimizer_step_post_hooks.values(),
        }
        if hooks - {_refuse_step}:
            raise InputError(
                f"the optimiser has a step hook, which the servers cannot run; remove it, {_ELSE}"
            )
        if narrow := [p for p in self.params() if p.requires_grad and p.dtype != torch.float32]:
            raise InputError(
                f"a parameter of shape {list(narrow[0].shape)} is {narrow[0].dtype}, and the servers train "
                f"only float32; make it that and compute under torch.autocast, {_ELSE}"
            )
        if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
            raise InputError(
                "the optimiser has state from earlier steps, which the servers would lose; "
                f"pass a new one, and go on from a job's checkpoint with --resume, {_ELSE}"
            )
        self.rule = self._choose()
        plain = {*_CLASSES[type(optimizer)][1], *_ANY_CLASS} - {*_VARIANTS, "momentum"}
        self._switches = [option for option in optimizer.defaults if option not in plain]
        """The options that `_choose` looks at."""
        self._switched: list[bool] = []

    def describe(self) -> str:
        return f"{self.rule.name} {dict(zip(self.rule.options, self.hyper()[0], strict=True))}"

    def hyper(self) -> Hyper:
        groups = self._checked_groups()
        switched = [bool(group.get(option)) for group in groups for option in self._switches]
        if switched != self._switched:
            if (needed := self._choose()) is not self.rule:
                self._check_fits(needed)
            self._switched = switched
        return tuple(self.rule.pack(self._options(group)) for group in groups)

    def export_state(self, layout: ModelLayout, rows: Sequence[Floats]) -> list[int]:
        """Fills `rows`, which hold zeros, as a server would have them. Returns the counts of updates."""
        counts, views = [0] * len(layout.specs), [layout.views(row) for row in rows]
        for index in layout.optimized:
            state = self.inner.state.get(layout.params[index], {})
            counts[index] = updates_of(state)
            for name, row in zip(self.rule.state, views, strict=False):
                if counts[index] and state.get(name) is not None:
                    copy_all([row[index]], [state[name]])
        return counts

    def import_state(self, states: Mapping[Tensor, tuple[int, Sequence[Tensor]]]) -> None:
        """Takes each parameter's count of updates and its rows of state, as a server has them."""
        self.inner.state.clear()
        numbers = self.group_numbers()
        for param in self.params():
            group = self.groups[numbers[id(param)]]
            count, rows = states.get(param, (0, ()))
            if not rows or (not count and self.rule.name != "adagrad"):
                continue
            state = {
                name: torch.empty_like(param).copy_(row)
                for name, row in zip(self.rule.state, rows, strict=True)
            }
            if not count:
                state["sum"].fill_(self.inner.defaults["initial_accumulator_value"])
            if self.rule.name != "sgd_momentum":
                device = param.device if group.get("fused") or group.get("capturable") else "cpu"
                state["step"] = torch.tensor(float(count), dtype=torch.float32, device=device)
            self.inner.state[param] = state

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        if "betas" in group:
            return group | {"beta1": group["betas"][0], "beta2": group["betas"][1]}
        if "initial_accumulator_value" in group:  # PyTorch takes no notice of a group's own value.
            return group | {"initial_accumulator_value": self.inner.defaults["initial_accumulator_value"]}
        return group

    def _choose(self) -> Rule:
        name, known = _CLASSES[type(self.inner)]
        groups = self.inner.param_groups
        for option in self.inner.defaults:
            if option not in known and option not in _ANY_CLASS and any(g.get(option) for g in groups):
                cure = "negate the loss instead" if option == "maximize" else "remove it"
                raise InputError(
                    f"the servers cannot run {self.name} with the option {option}; {cure}, {_ELSE}"
                )
        variant = {o: any(g.get(o) for g in groups) for o in (*_VARIANTS, "momentum") if o in known}
        for option in _VARIANTS:
            if variant.get(option) and not all(group.get(option) for group in groups):
                raise InputError(
                    f"{option} differs between parameter groups; give it to all of them or to none"
                )
        return choose_rule("adamw" if variant.get("decoupled_weight_decay") else name, variant)

    def _check_fits(self, needed: Rule) -> None:
        """A momentum may fall to zero, but one that was zero at the start has no state on the servers."""
        if self.rule.name != f"{needed.name}_momentum":
            raise InputError(
                f"{self.name}'s options now make it {needed.name}, and the job began with {self.rule.name}; "
                "start with a momentum above 0, and leave the switches as they are"
            )
