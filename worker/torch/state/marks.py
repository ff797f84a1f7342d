"""Notes of the script's state at one moment, by which a loop's body is taken back when it must run again."""

from typing import Any

from torch import Tensor

from pscluster.worker.torch.state.loop_state import set_options
from pscluster.worker.torch.state.script_state import copy_of
from pscluster.worker.torch.state.training import Training


class Mark:
    """Has what is cheap to copy in every step.

    That is the groups' options, the objects without tensors, and `with_values` also `job.state` and the
    script's running numbers.
    """

    def __init__(self, training: Training, *, with_values: bool = True) -> None:
        self._training, script = training, training.script
        self._groups = [(inner, list(inner.param_groups)) for inner in training.state.optimizer.inners]
        self._options = [_options(group) for _, groups in self._groups for group in groups]
        self._values = copy_of(script.values) if with_values else None
        self.numbers = script.numbers.read() if with_values else {}
        self._sums = [(own, own.detach().clone()) for own in self.numbers.values() if isinstance(own, Tensor)]
        """`total += loss` changes a tensor in place."""
        self._tensors: dict[str, Tensor] = {}
        self._objects = script.export(self._tensors, only=script.without_tensors())
        self._loop = b"" if training.on_workers else training.state.dump()
        """With servers, a push steps the scheduler, and their version undoes changes between two steps."""

    def restore(self) -> None:
        training = self._training
        for inner, groups in self._groups:
            inner.param_groups[:] = groups
        for group, options in zip(training.state.optimizer.groups, self._options, strict=True):
            set_options(group, options)
        if self._loop and self._loop != training.state.dump():
            training.state.load(self._loop, None)
        training.script.load(self._objects, self._tensors, training.layout.device)
        if self._values is not None:
            training.script.set_values(self._values)
            training.script.numbers.write(self.numbers)
            for own, value in self._sums:
                own.data.copy_(value)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    rate = group.get("lr")
    return group | {"lr": rate.clone()} if isinstance(rate, Tensor) else dict(group)
