"""The strategy that a script gives to Lightning's Trainer."""

import functools
import inspect
from typing import Any, Self

import torch

from pscluster.common.errors import InputError
from pscluster.launching import in_job
from pscluster.worker.torch.frameworks.hooks import refuse_other_launchers
from pscluster.worker.torch.frameworks.lightning.launcher import Launcher
from pscluster.worker.torch.frameworks.lightning.package import package_of, packages

ONE_DEVICE = (
    "pscluster starts one worker for each device, so the Trainer must have {0}=1; say how many you want with "
    "`ps-launch SCRIPT --set cluster.workers=N`, or name the machines with --hosts"
)


@functools.cache
def _kind(own: type, *bases: type) -> type:
    return type(own.__name__, (own, *bases), {"__module__": own.__module__, "_own_kind": own})


class Strategy:
    """In a job, it trains the model that the script trains on one device. Otherwise it does just that.

    `export` is as for `pscluster.torch.join`. Its default is "trained" for a model that has peft's adapters.

    An instance is also a `SingleDeviceStrategy`, of the package that the Trainer is from.
    """

    strategy_name = "pscluster"
    _own_kind: type

    def __new__(cls, *_: Any, **__: Any) -> Self:
        if "_own_kind" in vars(cls):
            return object.__new__(cls)
        bases: list[Any] = [cls, *(own.strategies.SingleDeviceStrategy for own in packages())]
        return object.__new__(_kind(*bases))

    def __init__(self, *, export: str | None = None) -> None:
        refuse_other_launchers()
        if export not in (None, "all", "trained"):
            raise InputError(f"export must be 'all' or 'trained', not {export!r}")
        super().__init__()
        self._export = export
        self._launcher: Launcher | None = None
        # The Trainer sets these three, since they are here.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes, self._layer_sync = 1, None

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """This is the first thing that the Trainer sets, and it shows which package is in use."""
        self.__class__ = _kind(self._own_kind, package_of(accelerator).strategies.SingleDeviceStrategy)
        self._accelerator = accelerator

    def _configure_launcher(self) -> None:
        """The Trainer calls this last when it is made."""
        if self.num_nodes > 1:
            raise InputError(ONE_DEVICE.format("num_nodes"))
        if len(self.parallel_devices) > 1 and not _devices_are_automatic():
            raise InputError(ONE_DEVICE.format("devices"))
        self._root_device = self.parallel_devices[0]
        if in_job() and self._layer_sync:
            raise InputError(
                "workers cannot share batch norm's statistics within a pass; remove sync_batchnorm=True. "
                "With `--set train.pieces=1`, one worker computes each batch whole"
            )
        if in_job():
            self._launcher = Launcher(package_of(self.accelerator), self._export)

    @property
    def is_global_zero(self) -> bool:
        return not self._launcher or self._launcher.outputs.is_heard

    def optimizer_step(self, optimizer: Any, closure: Any, *args: Any, **options: Any) -> Any:
        if self._launcher and self._launcher.fit:
            return self._launcher.fit.steps.optimizer_step(optimizer, closure)
        return self._stock.optimizer_step(optimizer, closure, *args, **options)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        if self._launcher and self._launcher.fit:
            self._launcher.fit.steps.note_loss(closure_loss)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.broadcast(bool(decision)))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """A decision, as whether time is up, becomes that of the worker that is first to make it."""
        if isinstance(obj, bool) and self._launcher and self._launcher.fit:
            return self._launcher.fit.decide(obj)
        return obj

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._launcher:
            self._launcher.checkpoints.save(checkpoint, filepath, storage_options)
        else:
            self._stock.save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._launcher:
            self._launcher.checkpoints.remove(filepath)
        else:
            self._stock.remove_checkpoint(filepath)

    @property
    def _stock(self) -> Any:
        return super()


def _devices_are_automatic() -> bool:
    """The Trainer passes on only the devices that it has chosen, and not whether the script named them."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "__init__" and "devices" in frame.f_locals):
        frame = frame.f_back
    return bool(frame and frame.f_locals["devices"] == "auto")
