"""Reads from a loss's autograd graph what it is the mean over, so that a script need not say."""

from typing import Any, NamedTuple

from torch import Tensor

_SUM = 2
"""PyTorch's number for `reduction="sum"`."""
_LINEAR = ("AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward", "AliasBackward")
_SCALING = ("MulBackward", "DivBackward")
MAX_NODES = 64


class LossKind(NamedTuple):
    divisor: Tensor | None = None
    """What its cross-entropy is divided by: the targets that are not ignored, or their classes' weights."""
    is_sum: bool = False
    """Whether it is a sum over the samples, as with `reduction="sum"` and no division."""


def kind_of(loss: Any, *, scaled: bool) -> LossKind:
    """Follows the arithmetic on single numbers back to the reductions. Call it before backward frees them.

    A `scaled` loss has been multiplied by a gradient scaler, which says nothing of what it is.
    """
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
        return LossKind()
    root: Any = loss.grad_fn
    if scaled and root.name().startswith("MulBackward"):
        root = root.next_functions[0][0]
    waiting, sums, means = [(root, False)], 0, 0
    for _ in range(MAX_NODES):
        if not waiting:
            return LossKind(is_sum=bool(sums and not means))
        node, is_scaled = waiting.pop(0)
        name, reduction = node.name(), getattr(node, "_saved_reduction", None)
        if name.startswith(_LINEAR + _SCALING):
            means += name.startswith("DivBackward")
            below = (own for own, _ in node.next_functions if own is not None)
            waiting += [(own, is_scaled or name.startswith(_SCALING)) for own in below]
        elif name.startswith("NllLoss") and reduction != _SUM:
            return LossKind(node._saved_total_weight)
        elif reduction == _SUM:
            sums += not is_scaled
        else:
            means += not name.startswith("SumBackward")
    return LossKind()
