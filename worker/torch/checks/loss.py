"""Reads from a loss's autograd graph what it is the mean over, so that a script need not say."""

import ctypes
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MEAN, _SUM = 1, 2
"""PyTorch's numbers for `reduction`."""
_LINEAR = ("AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward", "AliasBackward")
_ELEMENTWISE = (*_LINEAR, "MulBackward", "PowBackward", "AbsBackward", "ViewBackward", "SumBackward")
_REARRANGING = ("TBackward", "PermuteBackward", "TransposeBackward", "ExpandBackward", "CatBackward")
_OF_WEIGHTS = (*_ELEMENTWISE, "LinalgVectorNormBackward", "SqrtBackward", "torch::autograd::AccumulateGrad")
_OF_A_HEAD = (*_OF_WEIGHTS, *_REARRANGING, "DivBackward", "ClampMinBackward")
_OF_SCORES = (*_ELEMENTWISE, *_REARRANGING, "NllLoss", "LogSoftmaxBackward", "DivBackward", "MaskedFill")
_NORMALISING = ("MeanBackward", "DivBackward", "StackBackward")
MAX_NODES, MAX_NODES_IN_A_TERM, MAX_CANDIDATES = 4096, 16, 16


class LossKind(NamedTuple):
    divisor: Tensor | None = None
    """What it is divided by: a cross-entropy's targets that are not ignored, say, or the sum of a mask."""
    sums: tuple[Any, ...] = ()
    """If it is a sum over the samples, the nodes that add them up. A penalty on the weights is not one."""
    is_contrastive: bool = False
    """Whether it is a cross-entropy whose classes are the pass's own samples."""
    ignored: int = -100
    class_weights: Tensor | None = None
    """These two are a cross-entropy's options."""


class _Term(NamedTuple):
    node: Any
    divisors: tuple[Any, ...] = ()
    may_be_mean: bool = False
    """Whether it is multiplied by something that may be one over a count."""


def kind_of(loss: Any, *, scaled: bool) -> LossKind:
    """Follows the arithmetic on single numbers back to the reductions. Call it before backward frees them.

    A `scaled` loss has been multiplied by a gradient scaler, which says nothing of what it is.
    """
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
        return LossKind()
    root: Any = loss.grad_fn
    if scaled and root.name().startswith("MulBackward"):
        root = root.next_functions[0][0]
    sums, has_mean = [], False
    for term in _terms(root):
        node = term.node
        if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN:
            ignored = ctypes.c_int64(node._saved_ignore_index).value  # PyTorch gives it without its sign.
            return LossKind(
                node._saved_total_weight, (), _compares_samples(node), ignored, node._saved_weight
            )
        if _is_made_of(node, _OF_WEIGHTS):
            continue
        if _adds_up_samples(node):
            sums.append(term)
        else:
            has_mean = True
    if has_mean:
        return LossKind()
    if divisors := next((term.divisors for term in sums if term.divisors), None):
        return LossKind(torch.as_tensor(math.prod(divisors)).abs())
    is_sum = not all(term.may_be_mean for term in sums)
    return LossKind(sums=tuple({id(term.node): term.node for term in sums}.values()) if is_sum else ())


def _terms(root: Any) -> Iterator[_Term]:
    """Yields the nodes whose results are scaled and added to make the loss."""
    waiting = deque([_Term(root)])
    for _ in range(MAX_NODES):
        if not waiting:
            return
        term = waiting.popleft()
        node, name = term.node, term.node.name()
        if name.startswith(("MulBackward", "DivBackward")):
            first, *others = (own for own, _ in node.next_functions)
            number = None if first is None or any(others) else node._saved_other
            if number is not None and name.startswith("Div"):
                term = term._replace(divisors=(*term.divisors, number))
            elif number is None or _may_be_reciprocal(number):
                term = term._replace(may_be_mean=True)
        elif not (name.startswith(_LINEAR) or (name == "SumBackward0" and not node._saved_self_sym_sizes)):
            yield term
            continue
        waiting += (term._replace(node=own) for own, _ in node.next_functions if own is not None)
    yield from waiting


def _may_be_reciprocal(factor: Any) -> bool:
    if isinstance(factor, Tensor) and factor.is_cuda:  # Reading it would wait for the device.
        return True
    count = 1 / abs(float(factor) or 1)
    return count > 2.5 and abs(count - round(count, 0)) < 1e-4 * count


def _below(top: Any, through: tuple[str, ...]) -> Iterator[Any]:
    """Yields a node, and those that feed it by way of nodes with such names."""
    waiting = deque([top])
    for _ in range(MAX_NODES_IN_A_TERM):
        if not waiting:
            return
        yield (node := waiting.popleft())
        if node.name().startswith(through):
            waiting += (own for own, _ in node.next_functions if own is not None)


def _is_made_of(top: Any, names: tuple[str, ...]) -> bool:
    return all(own.name().startswith(names) for own in _below(top, names))


def _compares_samples(entropy: Any) -> bool:
    """Whether it has a few classes for each sample, whose scores are products of two activations."""
    *rows, classes = entropy._saved_self.shape
    if len(rows) != 1 or not rows[0] or classes % rows[0] or classes > MAX_CANDIDATES * rows[0]:
        return False
    return any(
        all(factor and not _is_made_of(factor, _OF_A_HEAD) for factor, _ in node.next_functions)
        for node in _below(entropy, _OF_SCORES)
        if node.name().startswith("MmBackward")
    )


def _adds_up_samples(node: Any) -> bool:
    """A sum of values that are means themselves, or that have been divided, does not."""
    if node.name().startswith("SumBackward"):
        return not any(
            own.name().startswith(_NORMALISING) or getattr(own, "_saved_reduction", None) == _MEAN
            for own in _below(node, _ELEMENTWISE)
        )
    return getattr(node, "_saved_reduction", None) == _SUM
