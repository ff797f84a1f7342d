"""Watches what happens between a script's backward and its `job.step()`.

One process would have the whole batch's gradient there, and a worker has only a part. So calls that clip are
put off until the mean is here, and any other edit of a gradient is refused.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map
from torch.utils.hooks import RemovableHandle

from pscluster.common.errors import InputError
from pscluster.worker.torch.checks.loss import LossKind, kind_of
from pscluster.worker.torch.state.async_scalars import AsyncFlag
from pscluster.worker.torch.state.measures import norms
from pscluster.worker.torch.state.training import Training

_CLIPS = ("clip_grad_norm_", "clip_grad_value_")


class BackwardWatch:
    """Stands between the script and a few of PyTorch's functions while a loop runs. The learner calls it."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._is_partial = False
        """Whether a pass is open that has only a part of its batch."""
        self._parts = 1.0
        self._depth = 0
        self._after_backward: tuple[list[int], Tensor] | None = None
        self._count: tuple[Tensor, Any] | None = None
        self.kind = LossKind()
        """That of the loss which `count` is about."""
        self._weights: Tensor | None = None
        """The parameters' norms at a pass's further backward, if it has had one."""
        self._verdicts: list[tuple[list[int], Tensor, AsyncFlag]] = []
        self.is_sum, self.looks_for_edits = False, True
        self.damping = 1.0
        """What the learner wants each loss of a partial pass multiplied by."""
        self.clips: list[Callable[[], object]] = []
        """The calls that have been put off. They are those of the last pass that had a backward."""
        self._clipped: list[Tensor] = []
        self._is_fresh = True
        """Whether there has been no backward since the pass was opened, or since the last turn."""
        self._left_over: list[tuple[Tensor, Tensor, int]] = []
        """The gradients that the last turn has left to other optimisers, with their counts of edits."""
        self.before_backward: Callable[[], None] | None = None
        """If set, it is called once the loss has been looked at."""
        self._holders: dict[str, list[Any]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A script may have imported a function under its own name, so each module that has it gets ours."""
        swaps: list[Any] = [(torch.autograd, "backward", torch.autograd.backward, self._backward)]
        for name in _CLIPS if self._training.on_workers else ():
            plain = getattr(torch.nn.utils, name)
            if name not in self._holders:
                modules = [own for own in list(sys.modules.values()) if type(own) is type(sys)]
                self._holders[name] = [own for own in modules if vars(own).get(name) is plain]
            swaps += [(module, name, plain, self._clip) for module in self._holders[name]]
        swaps = [
            (module, name, plain, functools.wraps(plain)(functools.partial(own, plain)))
            for module, name, plain, own in swaps
        ]
        for module, name, _, ours in swaps:
            setattr(module, name, ours)
        hook = register_optimizer_step_pre_hook(self._check_optimizer)
        try:
            yield
        finally:
            self._is_partial = False
            hook.remove()
            for module, name, plain, ours in swaps:
                # If another has wrapped ours, that stays, and now passes everything on.
                if getattr(module, name) is ours:
                    setattr(module, name, plain)

    @property
    def is_partial(self) -> bool:
        """Whether the coming update will see another gradient than the one in `.grad`."""
        return self._is_partial

    def open_pass(self, *, is_partial: bool, parts: float) -> None:
        """`parts` is how many times the pass's samples go into the batch."""
        self._is_partial, self._parts, self._weights = is_partial, parts, None
        self._count, self.is_sum, self._is_fresh, self._left_over = None, False, True, []
        if not is_partial:
            self.clips, self._clipped = [], []

    def close(self) -> None:
        """The step's passes are over, so PyTorch's functions do what they always do."""
        self._is_partial, self._after_backward, self._left_over = False, None, []

    def reopen(self, others: list[tuple[Tensor, Tensor]], *, is_partial: bool) -> None:
        """A step has ended, and another optimiser may take its turn. `others` are the gradients left for it.

        If it has no backward of its own, the last one's loss still says what its gradient is the mean over.
        """
        self._is_partial, self._is_fresh = is_partial, True
        self._left_over = [(param, grad, grad._version) for param, grad in others]
        if others:
            self.clips, self._clipped = [], []

    def check_clips(self, only: torch.optim.Optimizer | None) -> None:
        """Raises InputError if a clip that was put off needs the gradients of another optimiser's turn."""
        if only is None or not self._clipped:
            return
        own = {id(param) for param in self._training.state.optimizer.params(only)}
        if any(id(param) not in own and param.grad is not None for param in self._clipped):
            raise InputError(
                "the gradients of another optimiser were clipped along with this one's; call job.step() once "
                "for all of them, or clip each optimiser's parameters just before its own job.step()"
            )

    def count(self) -> float | None:
        """Returns what the pass's cross-entropy was the mean over, if it had one."""
        if self._count is None:
            return None
        count, event = self._count
        if event:
            event.synchronize()
            self._count = count.clone(), None  # Freeing pinned memory takes time, and now the GPU has work.
        return float(count)

    def end_pass(self) -> None:
        """Compares the gradients with what backward left, on the device. `verdict` reads the result."""
        if self._after_backward is None:
            return
        self._check_weights_unmoved()
        (indices, before), state = self._after_backward, self._training.state
        params = self._training.layout.params
        kept = [place for place, index in enumerate(indices) if params[index].grad is not None]
        if len(kept) < len(indices):
            indices, before = [indices[place] for place in kept], before[kept]
        if indices:
            now, tolerance = self._norms(indices), 0.0
            if state.scaler and state.unscaled():
                before, tolerance = before / state.scaler.get_scale(), 1e-3
            edited = (now - before).abs() > tolerance * before
            self._verdicts.append((indices, edited, AsyncFlag(edited.any())))

    def forget_pass(self) -> None:
        self._after_backward = None

    def verdict(self) -> None:
        verdicts, self._verdicts = self._verdicts, []
        for indices, edited, is_any_edited in verdicts:
            if is_any_edited.result():
                name = self._training.layout.specs[indices[int(edited.int().argmax())]].name
                cure = "make other edits in a function that you give to optimizer.register_step_pre_hook"
                if not self._training.on_workers:
                    cure = "mask a gradient with param.register_hook, or set cluster.update to workers"
                raise InputError(
                    f"the gradient of {name} was edited after backward(), when it was of only a part of the "
                    f"batch. Clip with join(..., clip_norm=...), and {cure}"
                )

    def _check_weights_unmoved(self) -> None:
        """Adversarial training moves weights along one gradient, computes another, and moves them back."""
        before, self._weights = self._weights, None
        if before is not None and not torch.equal(before, norms(self._training.layout.params)):
            raise InputError(
                "weights were moved for a second backward(), as in FGM or SAM, and a pass has only a part of "
                "the batch's gradient to move them by. Pass job.batches(..., pieces=1), which gives each "
                "batch to one worker whole; or more pieces, to move them for each"
            )

    def _norms(self, indices: list[int]) -> Tensor:
        grads: list[Any] = [self._training.layout.params[index].grad for index in indices]
        return norms([grad._values() if grad.is_sparse else grad for grad in grads])

    def _backward(self, plain: Callable[..., None], tensors: Any, *args: Any, **options: Any) -> None:
        if self._depth or not (self._is_partial or self._left_over):  # Reentrant checkpointing calls it too.
            return plain(tensors, *args, **options)
        kept = [own for own in self._left_over if own[0].grad is own[1] and own[1]._version == own[2]]
        is_first = self._is_fresh
        if self._is_partial and not (is_first or self._training.in_pieces):
            self._weights = norms(self._training.layout.params)
        hooks, self._left_over = self._look_at(tensors) if self._is_partial else [], []
        if self._is_partial and self.damping != 1:
            tensors = self._damped(tensors, args[0] if args else options.get("grad_tensors"), is_first)
        self._depth += 1
        try:
            plain(tensors, *args, **options)
        finally:
            self._depth -= 1
            for hook in hooks:
                hook.remove()
        if any(param.grad is not grad or grad._version != edits for param, grad, edits in kept):
            raise InputError(
                "this backward() adds to gradients from before the last optimiser's turn; keep the script's "
                "zero_grad() before it, or make both calls of backward() before the first job.step()"
            )
        if not (self._is_partial and self.looks_for_edits):
            return None
        indices = [i for i, param in enumerate(self._training.layout.params) if param.grad is not None]
        self._after_backward = (indices, self._norms(indices)) if indices else None
        return None

    def _damped(self, losses: Any, incoming: Any, is_first: bool) -> Any:
        """A backward that is given a gradient carries an earlier one's on, which has been damped already."""
        gradients = self._training.gradients
        if incoming is not None:
            return losses
        gradients.damping = self.damping if is_first else gradients.damping
        return tree_map(lambda loss: loss * gradients.damping, losses)

    def _look_at(self, loss: Any) -> list[RemovableHandle]:
        """Notes what the loss is the mean over. Returns the hooks that make a mean of a sum."""
        if self._is_fresh:
            self._is_fresh, self._count, self.is_sum, self.clips, self._clipped = False, None, False, [], []
        kind = kind_of(loss, scaled=self._training.state.scaler is not None)
        if kind.is_contrastive and not self._training.in_pieces:
            raise InputError(
                "the loss compares the samples of a batch with each other, and a pass has only some of them. "
                "Pass job.batches(..., pieces=1), which gives each batch to one worker whole; or more "
                "pieces, to compare within each"
            )
        if kind.divisor is not None and self._count is None:
            count, self.kind = kind.divisor.to("cpu", non_blocking=True), kind
            self._count = count, torch.cuda.current_stream().record_event() if kind.divisor.is_cuda else None
        self.is_sum = self.is_sum or bool(kind.sums)
        if self.before_backward:
            self.before_backward()
        # The mean of the passes' gradients is then the sum over the whole batch.
        return [node.register_prehook(lambda grads: (grads[0] * self._parts,)) for node in kind.sums]

    def _clip(self, plain: Callable[..., Any], parameters: Any, *args: Any, **options: Any) -> Any:
        """The script gets the norm of this worker's part, since the whole batch's does not exist yet."""
        if not self._is_partial:
            return plain(parameters, *args, **options)
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        exchanged = {id(param) for param in self._training.layout.params}
        params = [param for param in params if id(param) in exchanged]
        if self._is_fresh:  # This pass has had no backward, and the calls of an earlier one are still here.
            self._is_fresh, self.clips, self._clipped = False, [], []
        self._clipped += params
        self.clips.append(functools.partial(plain, params, *args, **options))
        grads = [param.grad for param in params if param.grad is not None and not param.grad.is_sparse]
        if plain.__name__ != "clip_grad_norm_":
            return None
        return norms(grads).norm() if grads else torch.tensor(0.0)

    def _check_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self._is_partial or any(optimizer is own for own in self._training.state.optimizer.inners):
            return
        if any(
            isinstance(param, nn.Parameter) for group in optimizer.param_groups for param in group["params"]
        ):
            raise InputError(
                f"the loop steps a {type(optimizer).__name__} that the job does not know, so each worker "
                "would train its own copy on its own samples. Pass join() every network in one "
                "nn.ModuleDict and the optimisers as a list, and call job.step(optimizer=...) in place of "
                "each optimizer.step()"
            )
