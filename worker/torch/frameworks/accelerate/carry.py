"""Gradients that a script accumulates by hand, by leaving out `optimizer.step()` after some batches."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from pscluster.worker.torch.state.script_state import Settled


class Carry(Settled):
    """Owns the sum of the whole batches' gradients since the last update. It is the same on all workers.

    Nothing shows beforehand after which batch such a script will step, so each batch is a step of the job,
    as each is an exchange under DDP. `add` and `take` run within a step's update.
    """

    def __init__(self, model: nn.Module) -> None:
        self._params = dict(model.named_parameters())
        self._sums: dict[str, Tensor] = {}
        self.zeroed: set[int] = set()
        """The ids of the parameters that the script has zeroed since the job's last version."""

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def settle(self) -> None:
        """Drops what the script has zeroed."""
        if self._sums:
            self._sums = {k: own for k, own in self._sums.items() if id(self._params[k]) not in self.zeroed}
        self.zeroed = set()

    def zero(self, params: Collection[Tensor]) -> None:
        if self._sums:
            self.zeroed.update(map(id, params))

    def add(self) -> None:
        self.settle()
        for name, held in self._sums.items():
            param = self._params[name]
            param.grad = held if param.grad is None else held.add_(param.grad)
        self._sums = {}

    def take(self) -> None:
        for name, param in self._params.items():
            if param.grad is not None:
                self._sums[name], param.grad = param.grad.to_dense(), None

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._sums)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._sums = {name: own.to(self._params[name].device, copy=True) for name, own in state.items()}
