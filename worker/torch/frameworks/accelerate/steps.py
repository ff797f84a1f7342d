"""Turns a script's calls of `backward`, `clip_grad_norm_`, `step` and `zero_grad` into the job's steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.accelerate.carry import Carry
from pscluster.worker.torch.frameworks.accelerate.losses import WholeLosses
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.state.optimizer import Update

USE_ACCUMULATE = (
    "give Accelerator gradient_accumulation_steps, put the loop's body under `with "
    "accelerator.accumulate(model):`, and call optimizer.step() after every batch"
)


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _have_gradient(params: Sequence[Tensor]) -> bool:
    return any(param.grad is not None for param in reversed(params))


class Steps:
    """Owns one run of the training loop's body at a time. Its pass ends with the step, or else with the body.

    `TrainingLoop` calls `begin` and `end`, and the prepared objects make the calls in between.
    """

    def __init__(self, driver: Driver, networks: Mapping[Optimizer, Collection[int]], carry: Carry) -> None:
        """`networks` says which of the prepared models each optimiser trains."""
        self._driver, self._networks, self.carry = driver, networks, carry
        self._scaler = driver.training.state.scaler
        self.losses: WholeLosses | None = None
        self.scale = 1.0
        """`TrainingLoop` sets these two."""
        self.is_final = self.has_stepped = self.is_void = self.had_backward = False
        """These are about the present run of the body. The last of a step's batches is final."""
        self._takes_turns = self._others_had_backward = False
        self._losses: list[Tensor] = []
        self._clips: list[tuple[list[Tensor], Callable[[], object]]] = []
        self._unasked: list[Optimizer] = []
        """The optimisers that have stepped along with another, and that the script has yet to step."""
        self._left_over: set[int] = set()
        """The parameters to which the last batch has left a gradient that no optimiser has used."""
        self._objects: dict[str, object] = {}

    @property
    def has_loose_gradient(self) -> bool:
        """Whether the script has computed a gradient that is in no step yet."""
        is_open = self._losses or self._others_had_backward
        return bool(is_open) and not (self.has_stepped or self.is_void)

    def begin(self) -> None:
        place = self._driver.place
        self._others_had_backward = self.had_backward and not place.is_first
        self.is_final, self.carry.zeroed = place.is_last, set()
        self.has_stepped = self.is_void = self.had_backward = self._takes_turns = False
        self._losses, self._clips, self._unasked = [], [], []
        self._objects = {} if place.is_last else self._driver.training.script.large_fingerprints()
        if self.losses:
            self.losses.begin_pass()

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self.has_stepped and not self._takes_turns:
            raise InputError(
                "accelerator.backward() follows optimizer.step() on the same batch. Optimisers can take such "
                "turns only if each has a prepared model of its own, in sync mode, and with "
                "no accumulation; otherwise make all calls of backward() before the first step()"
            )
        self.had_backward = True
        self._losses.append(loss.detach())
        if self.losses and loss.numel() == 1:
            self.losses.note_loss(loss)
        (self._scaler.scale(loss) if self._scaler else loss).backward(**options)

    def clip(self, params: list[Tensor], clip: Callable[[], object]) -> None:
        """Puts the call off until the whole gradient is there."""
        if self.is_void:
            return
        if not self.is_final or (self.has_stepped and not self._takes_turns):
            raise InputError(
                "the script clips a gradient that is still being accumulated, or between two optimisers' "
                "steps; clip under `if accelerator.sync_gradients:`, before the first optimizer.step()"
            )
        self._clips.append((params, clip))

    def zero_grad(self, params: Collection[Tensor]) -> None:
        """Comes before the gradients of these parameters are zeroed."""
        if self._left_over:
            self._left_over -= set(map(id, params))
        if self.has_stepped or self.is_void:
            return
        self.carry.zero(params)
        if self._others_had_backward or (self._losses and not self.is_final):
            raise InputError(
                "zero_grad() here throws away the gradients that have been accumulated for the coming step; "
                "call the prepared optimiser's zero_grad(), right after its step()"
            )

    def step(self, optimizer: Optimizer) -> None:
        """Afterwards either `has_stepped` or `is_void` is true, unless there was no gradient to use."""
        if optimizer not in self._networks:
            raise InputError(
                "the script steps an optimiser whose parameters a later one has too, or that it has prepared "
                "within the loop. Give each parameter to one optimiser, and prepare one for a further phase "
                "just before that phase's loop"
            )
        if self.is_void:
            return
        if self.has_stepped and not self._takes_turns:
            self._unasked = [own for own in self._unasked if own is not optimizer]
            return
        if not self.is_final:
            raise InputError(f"the script steps before gradient_accumulation_steps batches; {USE_ACCUMULATE}")
        if self._left_over and self._left_over & set(map(id, params_of(optimizer))):
            raise InputError(
                "one optimiser accumulates gradients over several batches while another steps, which the job "
                "cannot do; call its zero_grad() in every batch"
            )
        if self._driver.training.state.scaler or self.scale != 1:
            self._require_backward()
        others = []
        if len(self._networks) > 1:
            if self.carry.is_empty and not _have_gradient(params_of(optimizer)):
                return
            others = [
                own for own in self._networks if own is not optimizer and _have_gradient(params_of(own))
            ]
            self._takes_turns = self._takes_turns or self._may_take_turns(optimizer, others)
        self._unasked = [] if self._takes_turns else others
        self._end_pass(Update(None, optimizer if self._takes_turns else None))

    def end(self) -> None:
        """Comes when the script asks for its next batch."""
        if self._unasked and not self.is_void:
            raise InputError(
                "two optimisers have gradients, and the script has stepped only one; step both after the "
                "same batches"
            )
        if self._takes_turns and not self.is_void:
            params = self._driver.training.layout.params
            self._left_over |= {id(param) for param in params if param.grad is not None}
        if self.has_stepped or self.is_void:
            return
        self._check_objects()
        if not self._driver.place.is_first and self.had_backward != self._others_had_backward:
            raise InputError(
                "the script leaves out some of a step's batches, which would shift all later steps; "
                "take those samples out of the dataset"
            )
        if not _have_gradient(self._driver.training.layout.params):
            self._end_pass(Update(holds=True), weight=0)
        elif not self.is_final:
            self._end_pass(Update())
        elif self._scaler or not self._driver.on_workers:
            raise InputError(
                "a batch has had no optimizer.step(). Accumulating by hand needs sync mode, "
                f"and no fp16; {USE_ACCUMULATE}"
            )
        else:
            self._end_pass(Update(holds=True))

    def _require_backward(self) -> None:
        if not self.had_backward:
            raise InputError("call accelerator.backward(loss), and not loss.backward(), before a step")

    def _check_objects(self) -> None:
        """A step that is done again takes back only what is cheap to copy, and what follows its update."""
        now = self._driver.training.script.large_fingerprints() if self._objects else {}
        for name in (name for name, own in self._objects.items() if now.get(name, own) != own):
            raise InputError(
                f"the script updates its {name} while gradients are being accumulated; update it under "
                "`if accelerator.sync_gradients:`"
            )

    def _may_take_turns(self, optimizer: Optimizer, others: list[Optimizer]) -> bool:
        """A GAN's optimisers must. Those that share one loss, as Muon and Adam do, step at once."""
        driver = self._driver
        if not (driver.on_workers and self.scale == 1 and self.carry.is_empty and driver.place.is_first):
            return False
        clipped = {id(param) for params, _ in self._clips for param in params}
        return not any(
            set(self._networks[own]) & set(self._networks[optimizer])
            or clipped & set(map(id, params_of(own)))
            for own in others
        )

    def _end_pass(self, update: Update, weight: float | None = None) -> None:
        driver, losses, clips = self._driver, self._losses, [clip for _, clip in self._clips]
        self._losses, self._clips = [], []
        if self.has_stepped:
            driver.training.figures.begin_step()
        if self.losses and weight is None:
            self.losses.end_pass(losses[0] if len(losses) == 1 and losses[0].numel() == 1 else None)
        if update.holds:
            clips.append(self.carry.take)
        loss = torch.stack([own.float().sum() for own in losses]).sum() if len(losses) > 1 else None
        loss = losses[0] if len(losses) == 1 and losses[0].numel() == 1 else loss
        stepped = driver.update(loss, weight, update._replace(clips=clips, add_carry=self.carry.add))
        if self.is_final:  # Outside sync mode no step is done again.
            self.has_stepped = stepped or not driver.shares_steps
            self.is_void = not self.has_stepped
        if stepped and weight == 0:
            self.carry.settle()
        if stepped and self.losses:
            self.losses.settle(self.scale)
