"""The `sync` section: when workers exchange with the servers, and in what form."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.tensors import Model, Sync
from pscluster.common.protocol.modes import MODES, Mode
from pscluster.common.protocol.view import View
from pscluster.common.spec.base import Section
from pscluster.common.spec.cluster import MAX_MEMBERS
from pscluster.common.spec.optimizer import MAX_STEPS, Fraction
from pscluster.common.spec.validate import Refusal

if TYPE_CHECKING:
    CodecName = str
else:
    CodecName = Literal[*CODECS]

MAX_PERIOD = 100_000
ROUND_MOMENTUM, ROUND_DAMPING = 0.5, 0.4
"""For overlapped steps: the highest outer momentum, and how far the outer rate falls with the momentum."""

_MOMENTUM_KEYS = ("outer_lr", "outer_momentum", "nesterov")
_OF_OUTER = {"average": (), "elastic": ("outer_lr",)}


class Outer(NamedTuple):
    """What the servers do with the mean of the workers' changes, and what the workers do then."""

    rule: str
    options: tuple[float, ...]
    pull: float | None
    """For elastic averaging, how far a worker moves towards the centre. Otherwise it starts there."""

    @property
    def gain(self) -> float:
        """What the rule multiplies a new change by."""
        return self.options[0] * (sum(self.options[2:]) or 1.0)


class SyncSpec(Section):
    """The `sync` section. None means that the key was not given."""

    mode: Literal["sync", "async", "local", "auto"] = "sync"
    codec: CodecName = "none"
    exact_steps: int | None = Field(None, ge=0, le=MAX_STEPS)
    period: int | None = Field(None, ge=1, le=MAX_PERIOD)
    overlap: bool | None = None
    outer: Literal["block_momentum", "average", "diloco", "elastic"] | None = None
    outer_lr: float | None = Field(None, gt=0)
    outer_momentum: Fraction | None = None
    nesterov: bool | None = None
    reset_momentum: bool | None = None
    staleness: int | None = Field(None, ge=0, le=MAX_STEPS)
    group_size: int | None = Field(None, ge=1, le=MAX_MEMBERS)
    scale_rate: bool | None = None

    @property
    def is_auto(self) -> bool:
        return self.mode == "auto"

    @property
    def kind(self) -> Mode:
        """The mode for which the model is declared. Under `auto`, a view may take another."""
        if self.mode == "local" and self.overlap:
            return MODES["overlap"]
        return MODES["sync" if self.is_auto else self.mode]

    @property
    def may_overlap(self) -> bool:
        return self.kind.overlaps or self.is_auto

    @property
    def needs_servers(self) -> bool:
        return CODECS[self.codec].packs or not self.kind.is_lockstep

    @property
    def steps_per_push(self) -> int:
        return self.period or self.kind.default_period

    def workers_per_batch(self, workers: int) -> int:
        """Returns how many of the job's `workers` share one batch."""
        return min(self.group_size or 1, workers) if self.kind.hands_out_batches else workers

    def declare(self, model: Model) -> Model:
        """Returns `model` with these settings.

        In local mode the job's own optimiser and its clipping stay on the workers, so the model gets the
        servers' outer rule instead.
        """
        scale_rate = model.rule.startswith("sgd") if self.scale_rate is None else self.scale_rate
        terms = Sync(
            self.kind.name,
            self.codec,
            self.exact_steps or 0,
            1 if self.kind.overlaps else self.steps_per_push,
            self.staleness,
            self.group_size or 1,
            self.kind.hands_out_batches and scale_rate,
            self.steps_per_push if self.kind.overlaps else 1,
            self.is_auto,
        )
        if self.kind.has_periods:
            model = replace(model, rule=self.outer_step(1).rule, clip_norm=None)
        return replace(model, sync=terms)

    def misfit(self, steps: int) -> Refusal | None:
        """Returns why the codec makes no sense in a job of so many steps, if it does not."""
        period = self.steps_per_push
        if self.exact_steps and -(-self.exact_steps // period) * period >= steps:
            why = f"the job has only {steps} steps, so the codec would never be used; lower it"
            return Refusal(why, "sync", "exact_steps")
        if self.kind.has_periods and CODECS[self.codec].packs and 0 < steps <= period:
            why = f"{steps} steps are a single push, so what the codec misses is never made up for; lower it"
            return Refusal(why, "sync", "period")
        return None

    def outer_step(self, workers: int, *, last: bool = False) -> Outer:
        """Block momentum in the paper's Nesterov form is SGD with Nesterov's momentum on the mean change.

        Its weights look ahead of the model, so the `last` step takes that back by adding no momentum.
        """
        if self.outer == "average":
            return Outer("outer", (1.0,), None)
        if self.outer == "elastic":
            beta = self.outer_lr or 0.9
            return Outer("outer", (beta,), beta / workers)
        rate, momentum = (0.7, 0.9) if self.outer == "diloco" else (1.0, 1 - 1 / workers)
        is_round = self.may_overlap and self.outer != "diloco"
        momentum = min(momentum, ROUND_MOMENTUM) if is_round else momentum
        momentum = momentum if self.outer_momentum is None else self.outer_momentum
        rate = 1 - ROUND_DAMPING * momentum if is_round else rate
        ahead = self.nesterov is not False
        mix = (1.0, 0.0 if last and self.outer != "diloco" else momentum) if ahead else (0.0, 1.0)
        return Outer("outer_momentum", (self.outer_lr or rate, momentum, *mix), None)

    def outer_round(self, view: View, last: bool) -> Outer:
        """Returns the outer rule where the exchange overlaps the steps."""
        return self.outer_step(len(view.workers), last=last)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_auto and (given := self.model_dump(exclude_defaults=True, exclude={"mode"})):
            raise Refusal(
                "`mode: auto` chooses this itself; remove it, or set another mode", next(iter(given))
            )
        if self.kind.overlaps and self.reset_momentum is not None:
            raise Refusal("with `overlap`, a worker's optimiser is never reset; remove it", "reset_momentum")
        if self.kind.overlaps and self.outer == "elastic":
            raise Refusal("elastic averaging cannot overlap the steps; remove this key", "overlap")
        if self.kind.has_periods and self.staleness is not None:
            raise Refusal("in local mode it needs `overlap: true`; set that, or remove it", "staleness")
        for name in ("local", "async"):
            for key in MODES[name].keys:
                if key not in self.kind.keys and getattr(self, key) is not None:
                    raise Refusal(f"belongs to `mode: {name}`, not {self.mode}; set that, or remove it", key)
        for key in _MOMENTUM_KEYS:
            if getattr(self, key) is not None and key not in _OF_OUTER.get(self.outer or "", _MOMENTUM_KEYS):
                raise Refusal(f"`outer: {self.outer}` has no {key}; remove it, or use block_momentum", key)
        if self.outer == "elastic" and (self.outer_lr or 0) > 1:
            raise Refusal("must be at most 1, or the centre would overshoot the workers", "outer_lr")
        if self.exact_steps and not CODECS[self.codec].packs:
            raise Refusal("every step is exact without a codec; set sync.codec, or remove it", "exact_steps")
        return self
