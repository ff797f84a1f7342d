"""Watches what a script does with its model between two past loops, when that has not been trained yet."""

import contextlib
import functools
from typing import Any, NoReturn

from torch import nn

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.variables import RunningNumbers

_undo = contextlib.ExitStack()


class _Untrained:
    """Stands for a `state_dict`, which a framework's script may hand to a save that does nothing here."""

    def refuse(self, *_: object) -> NoReturn:
        raise InputError(
            "the script uses the model's state_dict after an epoch that lies in the past, so this worker "
            "would save or copy untrained weights. Save with the framework's own functions, or only on its "
            "main process"
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __reduce_ex__ = refuse


def guard(model: nn.Module, numbers: RunningNumbers, *, has_framework: bool) -> None:
    """Until `release`, the model's `state_dict` raises InputError, and a forward pass is noted."""
    parts, plain = {id(module) for module in model.modules()}, nn.Module.state_dict

    def note_forward(module: nn.Module, _: object) -> None:
        numbers.are_doubtful = numbers.are_doubtful or id(module) in parts

    @functools.wraps(plain)
    def state_dict(module: nn.Module, *args: Any, **options: Any) -> Any:
        if id(module) in parts and has_framework and not (args or options):
            return _Untrained()
        if id(module) in parts:
            raise InputError(
                "the script takes the model's state_dict after a loop that lies in the past, so this worker "
                "would save or copy untrained weights. Save with job.save, or put those lines under "
                "`if job.caught_up:`"
            )
        return plain(module, *args, **options)

    nn.Module.state_dict = state_dict  # type: ignore[method-assign,assignment]
    _undo.callback(setattr, nn.Module, "state_dict", plain)
    _undo.enter_context(nn.modules.module.register_module_forward_pre_hook(note_forward))


def release() -> None:
    _undo.close()
