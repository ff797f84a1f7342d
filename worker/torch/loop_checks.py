"""Lines of a single-process loop that would train wrongly if they stayed. They are looked for once."""

import logging
from types import FrameType

import torch

from pscluster.common.errors import InputError

log = logging.getLogger(__name__)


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
