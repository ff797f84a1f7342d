"""The user's optimiser as an update rule: which rule, with which options, and with what state."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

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
_ELSE = "or set sync.mode to local, in which workers run any optimiser"


class Optimizer:
    """Wraps the script's optimiser, of any class, for a worker that runs it itself."""

    rule = RULES["outer"]
    """The servers have no rule for this optimiser, so a rule without state stands in for it."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise InputError(f"join() takes a torch.optim.Optimizer second, not a {type(optimizer).__name__}")
        self.inner, self._name = optimizer, type(optimizer).__name__
        self._groups = [len(group["params"]) for group in optimizer.param_groups]
        self._first_state = {param: copy.deepcopy(state) for param, state in optimizer.state.items()}
        self._stepping = False

    def guard(self) -> None:
        """From now on the script's own `optimizer.step()` raises."""
        self.inner.register_step_pre_hook(self._refuse_step)
        self.inner._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler warns of no step.

    def describe(self) -> str:
        return self._name

    def hyper(self) -> Hyper:
        return tuple((float(group.get("lr") or 0),) for group in self._checked_groups())

    def step(self, scaler: torch.amp.GradScaler | None, closure: Callable[[], Any] | None) -> None:
        self._stepping, arguments = True, () if closure is None else (closure,)
        try:
            scaler.step(self.inner, *arguments) if scaler else self.inner.step(*arguments)
        finally:
            self._stepping = False

    def reset(self) -> None:
        self.inner.state.clear()
        self.inner.state.update((param, copy.deepcopy(state)) for param, state in self._first_state.items())

    def export_state(self, layout: ModelLayout, rows: Sequence[Floats]) -> list[int]:
        return [0] * len(layout.specs)

    def import_state(self, layout: ModelLayout, rows: Sequence[Floats], counts: Sequence[int]) -> None:
        """Does nothing, since no version holds this optimiser's state."""

    def _checked_groups(self) -> list[dict[str, Any]]:
        groups = self.inner.param_groups
        if [len(group["params"]) for group in groups] != self._groups:
            raise InputError(
                "the optimiser's parameter groups changed after join(); give it every parameter at the "
                "start, and switch requires_grad on when one should begin to train"
            )
        return groups

    def _refuse_step(self, *_: object) -> None:
        if not self._stepping:
            raise InputError(
                "optimizer.step() would change only this worker's copy; "
                "job.step() takes its place, and that of scheduler.step(), scaler.step() and zero_grad()"
            )


class ServedOptimizer(Optimizer):
    """An optimiser that the servers can run. Raises InputError for what they would compute differently."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._first_state = {}
        if type(optimizer) not in _CLASSES:
            kind, known = type(optimizer), ", ".join(known.__name__ for known in _CLASSES)
            raise InputError(
                f"the servers cannot run {kind.__module__}.{kind.__qualname__}; "
                f"use one of these classes of torch.optim itself: {known}; {_ELSE}"
            )
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise InputError(
                f"the optimiser has a step hook, which the servers cannot run; remove it, {_ELSE}"
            )
        if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
            raise InputError(
                "the optimiser has state from earlier steps, which the job would lose; "
                "pass a new one, and go on from a job's checkpoint with --resume"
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
            # SGD does not count, and its rule only asks whether an update is the first.
            counts[index] = int(state.get("step", state.get("momentum_buffer") is not None))
            for name, row in zip(self.rule.state, views, strict=False):
                if counts[index] and state.get(name) is not None:
                    copy_all([row[index]], [state[name]])
        return counts

    def import_state(self, layout: ModelLayout, rows: Sequence[Floats], counts: Sequence[int]) -> None:
        self.inner.state.clear()
        if not rows:
            return
        views = [layout.views(row) for row in rows]
        for index in layout.optimized:
            param, group = layout.params[index], self.inner.param_groups[layout.specs[index].group]
            if not counts[index] and self.rule.name != "adagrad":
                continue
            state: dict[str, Tensor] = {
                name: torch.empty_like(param).copy_(row[index])
                for name, row in zip(self.rule.state, views, strict=True)
            }
            if not counts[index]:
                state["sum"].fill_(self.inner.defaults["initial_accumulator_value"])
            if self.rule.name != "sgd_momentum":
                device = param.device if group.get("fused") or group.get("capturable") else "cpu"
                state["step"] = torch.tensor(float(counts[index]), dtype=torch.float32, device=device)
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
                    f"the servers cannot run {self._name} with the option {option}; {cure}, {_ELSE}"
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
                f"{self._name}'s options now make it {needed.name}, and the job began with {self.rule.name}; "
                "start with a momentum above 0, and leave the switches as they are"
            )
