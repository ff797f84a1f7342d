"""What can be told about a script's loop from its frames: lines that would train wrongly, and how it ends."""

import dis
import inspect
import logging
from types import FrameType

import torch

from pscluster.common.errors import InputError

log = logging.getLogger(__name__)


def is_breaking(frame: FrameType | None) -> bool:
    """For a generator that `frame` is closing: whether that is by `break` or `return`, not an exception.

    Those two drop the loop's iterator with an instruction of their own. Generators in between, such as a
    progress bar's, are passed over.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def check_loop(frame: FrameType, scaler: torch.amp.GradScaler | None) -> None:
    """`frame` is that of the function that calls `job.step()`."""
    names = frame.f_code.co_names
    for name, value in [*frame.f_locals.items(), *((name, frame.f_globals.get(name)) for name in names)]:
        is_scaler = issubclass(type(value), torch.amp.GradScaler)
        if scaler is None and is_scaler and value.is_enabled() and value._scale is not None:  # type: ignore[union-attr]
            raise InputError(
                f"the loss is scaled, and nothing would unscale it; pass join(..., scaler={name})"
            )
    if "clip_grad_norm_" in names:
        log.warning(
            "clip_grad_norm_ in the loop clips each worker's part by its own norm; "
            "to clip the whole batch's gradient, remove it and pass join(..., clip_norm=...)"
        )
