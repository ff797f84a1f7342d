"""What `prepare` gives back in a job: Accelerate's own objects, with their calls led to the `Run`."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pscluster.worker.torch.frameworks.accelerate.steps import params_of


class Calls(Protocol):
    """What these objects need of the `Run`."""

    def batches(self, loader: "JobLoader") -> Iterator[Any]: ...

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> bool: ...

    def zero_grad(self, params: Collection[Tensor]) -> None: ...

    def note_schedule(self, scheduler: Any) -> None: ...


class JobLoader:
    """Stands for a prepared loader. Whether a pass over it is for training is decided as that begins."""

    def __init__(self, run: Calls, stock: Any, plain: DataLoader[Any], skipped: int = 0) -> None:
        """`plain` is the DataLoader in `stock`, before its first `skipped` batches were left out."""
        vars(self).update(run=run, stock=stock, plain=plain, skipped=skipped)

    if TYPE_CHECKING:
        run: Calls
        stock: Any
        plain: DataLoader[Any]
        skipped: int
    else:
        __class__ = property(lambda self: self.stock.__class__)  # So `isinstance` takes it for a DataLoader.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stock"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)

    def __len__(self) -> int:
        return len(self.stock)

    def __iter__(self) -> Iterator[Any]:
        return self.run.batches(self)


class JobOptimizer(AcceleratedOptimizer):
    run: Calls

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._is_overflow = self.run.step(self.optimizer, closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.run.zero_grad(params_of(self.optimizer))
        super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in super().__getstate__().items() if name != "run"}


class JobScheduler(AcceleratedScheduler):
    """Outside sync mode a worker sees only some of the steps, so there the job steps the scheduler."""

    run: Calls

    def step(self, *args: Any, **options: Any) -> None:
        self.run.note_schedule(self)


def intercept(kind: type, name: str, instead: Callable[..., Any]) -> None:
    """Leads a method of a class through `instead(plain, self, ...)`. Instances can still be copied."""
    plain = getattr(kind, name, None)
    if plain and getattr(plain, "instead", None) != instead:

        @functools.wraps(plain)
        def method(*args: Any, **options: Any) -> Any:
            return instead(plain, *args, **options)

        method.instead = instead  # type: ignore[attr-defined]
        setattr(kind, name, method)
