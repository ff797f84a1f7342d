"""The `optimizer` section: an update rule with PyTorch's names, a style, clipping and a schedule."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pscluster.common.spec.base import Section
from pscluster.common.spec.validate import WORDS_FOR_NONE, Refusal

MAX_STEPS = 10**12

Fraction = Annotated[float, Field(ge=0, lt=1)]

_ADAM: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
RULE_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.01, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "adagrad": {
        "lr": 0.01,
        "lr_decay": 0.0,
        "eps": 1e-10,
        "weight_decay": 0.0,
        "initial_accumulator_value": 0.0,
    },
    "rmsprop": {
        "lr": 0.01,
        "alpha": 0.99,
        "eps": 1e-8,
        "momentum": 0.0,
        "centered": False,
        "weight_decay": 0.0,
    },
    "adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
}
_CLASSIC: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.01, "momentum": 0.0, "nesterov": False},
    "adagrad": {"lr": 0.01, "eps": 1e-8},
    "rmsprop": {"lr": 0.01, "alpha": 0.99, "eps": 1e-8},
    "adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-8},
    "adam": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8},
}
_STYLES: dict[str, dict[str, dict[str, Any]]] = {
    "pytorch": RULE_DEFAULTS,
    "caffe": {rule: {**own, "weight_decay": 0.0, "regularization": "l2"} for rule, own in _CLASSIC.items()},
    "singa": {
        rule: {**own, "weight_decay": 0.0, "clip_value": (-math.inf, math.inf)}
        for rule, own in {**_CLASSIC, "adamax": _CLASSIC["adam"]}.items()
    },
}
_PAIRS = {"betas": ("beta1", "beta2"), "clip_value": ("clip_low", "clip_high")}

# For each schedule: the options that it needs, and those that it may have.
_SCHEDULE_OPTIONS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "constant": ((), ()),
    "step": (("step_size",), ("gamma",)),
    "multistep": (("milestones",), ("gamma",)),
    "exponential": (("gamma",), ()),
    "inv": (("gamma", "power"), ()),
    "polynomial": ((), ("power", "min_lr", "decay_steps")),
    "linear": ((), ("min_lr", "decay_steps")),
    "cosine": ((), ("min_lr", "decay_steps")),
    "sigmoid": (("gamma", "midpoint"), ()),
    "table": (("milestones", "rates"), ()),
    "ramp": (("final_lr", "decay_steps"), ()),
}
if TYPE_CHECKING:
    ScheduleName = str
else:
    ScheduleName = Literal[*_SCHEDULE_OPTIONS]


def _refuse_others(section: Section, owner: str, allowed: tuple[str, ...]) -> None:
    for name, value in section:
        if value is not None and name not in ("type", "style") and name not in allowed:
            raise Refusal(
                f"{owner} has no {name}; remove it or set it to null. Its options are {', '.join(allowed)}",
                name,
            )


class ScheduleSpec(Section):
    """The formulas are in `learning_rate.py`. None means that the option was not given."""

    type: ScheduleName = "constant"
    warmup: int = Field(0, ge=0, le=MAX_STEPS)
    step_size: int | None = Field(None, ge=1, le=MAX_STEPS)
    milestones: list[Annotated[int, Field(ge=0)]] | None = Field(None, min_length=1, max_length=1000)
    rates: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=1, max_length=1000)
    gamma: float | None = None
    power: float | None = None
    midpoint: int | None = Field(None, ge=0, le=MAX_STEPS)
    final_lr: float | None = Field(None, ge=0)
    min_lr: float | None = Field(None, ge=0)
    decay_steps: int | None = Field(None, ge=1, le=MAX_STEPS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed, optional = _SCHEDULE_OPTIONS[self.type]
        _refuse_others(self, f"the {self.type} schedule", (*needed, *optional, "warmup"))
        for name in needed:
            if getattr(self, name) is None:
                raise Refusal(f"the {self.type} schedule needs this key", name)
        if self.type != "sigmoid" and (self.gamma or 0) < 0:
            raise Refusal(f"must be at least 0, not {self.gamma}", "gamma")
        if self.type != "inv" and (self.power or 0) < 0:
            raise Refusal(f"must be at least 0, not {self.power}", "power")
        if self.rates and len(self.rates) != len(self.milestones or ()):
            raise Refusal("give one rate for each milestone; optimizer.lr holds before the first", "rates")
        return self

    def refuse_slips(self) -> None:
        """Refuses what Caffe and SINGA allow, but what is likely a mistake in a job written for neither."""
        if self.type not in ("inv", "sigmoid") and (self.gamma or 0) > 1:
            why = f"must be at most 1, not {self.gamma}: the rate is multiplied by it"
            raise Refusal(why, "schedule", "gamma")
        for key in ("gamma", "power"):
            if self.type != "sigmoid" and (value := getattr(self, key)) is not None and value <= 0:
                raise Refusal(f"must be above 0, not {value}", "schedule", key)
        if any(a >= b for a, b in pairwise([0, *(self.milestones or ())])):
            why = "each milestone must be a later step than the one before"
            raise Refusal(why, "schedule", "milestones")


class OptimizerSpec(Section):
    """The `optimizer` section. None means the rule's default, which `options()` fills in."""

    type: Literal["sgd", "adam", "adamw", "adagrad", "rmsprop", "adadelta", "adamax"] = "sgd"
    style: Literal["pytorch", "caffe", "singa"] = "pytorch"
    """The framework whose formulas apply."""
    lr: float = Field(0.01, ge=0)
    momentum: Fraction | None = None
    dampening: float | None = Field(None, ge=0, le=1)
    nesterov: bool | None = None
    weight_decay: float | None = Field(None, ge=0)
    betas: tuple[Fraction, Fraction] | None = None
    eps: float | None = Field(None, gt=0)
    amsgrad: bool | None = None
    lr_decay: float | None = Field(None, ge=0)
    initial_accumulator_value: float | None = Field(None, ge=0)
    alpha: Fraction | None = None
    centered: bool | None = None
    rho: float | None = Field(None, ge=0, le=1)
    regularization: Literal["l2", "l1"] | None = None
    clip_value: tuple[Annotated[float, Field(le=0)], Annotated[float, Field(ge=0)]] | None = None
    clip_norm: float | None = Field(None, gt=0)
    schedule: ScheduleSpec = Field(default_factory=lambda: ScheduleSpec.model_validate({}))

    def options(self) -> dict[str, float]:
        """Returns every option of the rule, with `lr`. A pair is two options, and booleans are 0.0 and 1.0.

        `regularization` is the norm's order. A style other than PyTorch's is an option that is 1.0.
        """
        flat: dict[str, float] = {} if self.style == "pytorch" else {self.style: 1.0}
        for name, default in _STYLES[self.style][self.type].items():
            value = default if getattr(self, name) is None else getattr(self, name)
            if name in _PAIRS:
                flat.update(zip(_PAIRS[name], value, strict=True))
            elif name == "regularization":
                flat[name] = 1.0 if value == "l1" else 2.0
            else:
                flat[name] = float(value)
        return flat

    @model_validator(mode="before")
    @classmethod
    def _rule_and_rate(cls, raw: Any) -> Any:
        if isinstance(raw, str):
            raw = {"type": raw}
        if not isinstance(raw, dict):
            return raw
        rule = str(raw.get("type", "sgd")).lower()
        defaults = RULE_DEFAULTS.get(rule) or _STYLES["singa"].get(rule)
        return {"lr": defaults["lr"], **raw, "type": rule} if defaults else raw

    @field_validator("style", "regularization", mode="before")
    @classmethod
    def _in_any_case(cls, raw: Any) -> Any:
        return raw.lower() if isinstance(raw, str) else raw

    @field_validator("schedule", mode="before")
    @classmethod
    def _schedule_by_name(cls, raw: Any) -> Any:
        if not isinstance(raw, str | bool):
            return raw
        name = str(raw).lower()
        return {"type": "constant" if name in WORDS_FOR_NONE else name}

    @model_validator(mode="after")
    def _check(self) -> Self:
        own = _STYLES[self.style].get(self.type)
        if own is None:
            style = next(style for style, rules in _STYLES.items() if self.type in rules)
            raise Refusal(f"{self.type} needs `style: {style}`", "type")
        for style, key in (("caffe", "regularization"), ("singa", "clip_value")):
            if getattr(self, key) is not None and self.style != style:
                raise Refusal(f"belongs to `style: {style}`; set that, or remove it", key)
        owner = self.type if self.style == "pytorch" else f"{self.type} with `style: {self.style}`"
        _refuse_others(self, owner, (*own, "clip_norm", "schedule"))
        if self.style == "pytorch":
            self.schedule.refuse_slips()
        if self.clip_value == (0, 0):
            raise Refusal("would make every gradient zero; widen it, or remove it", "clip_value")
        if self.style == "pytorch" and self.nesterov and (not self.momentum or self.dampening):
            raise Refusal("Nesterov's rule needs a momentum above 0 and no dampening", "nesterov")
        if self.dampening and not self.momentum:
            raise Refusal("has no effect without momentum; add a momentum or remove it", "dampening")
        if (self.schedule.min_lr or 0) > self.lr:
            raise Refusal(f"must be at most optimizer.lr, which is {self.lr}", "schedule", "min_lr")
        return self
