"""Where a PyTorch script enters the job."""

import sys
from typing import Any

import torch
from torch import nn

from pscluster.common.errors import InputError
from pscluster.worker.script.participant import participant
from pscluster.worker.torch.embedding import tables_in
from pscluster.worker.torch.job import Job


def _guard_requires_grad() -> None:
    """Before 2.13, compiled code may miss a change of `requires_grad` until something else recompiles it.

    That happens at another step on each worker, so the model would depend on the layout.
    """
    config = sys.modules.get("torch._dynamo.config")
    setting = "skip_tensor_guards_with_matching_dict_tags"
    if torch.__version__ < "2.13" and hasattr(config, setting):  # It compares as a version, not as text.
        setattr(config, setting, False)


def join(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    scheduler: Any = None,
    clip_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    overlap: bool = False,
) -> Job:
    """Hands the optimiser's work to the job. Raises InputError for what cannot be trained rightly.

    `clip_norm` applies to the whole batch's gradient. `overlap` sends gradients while backward runs.
    A model that trains nothing but embedding tables needs no `optimizer`.
    """
    if optimizer is None:
        anchors = [table.anchor for table in tables_in(model)]
        trained = [param for param in model.parameters() if param.requires_grad] if anchors else []
        if not anchors or any(param.numel() for param in trained):
            raise InputError("join() needs the model's optimiser; only embedding tables bring their own")
        optimizer = torch.optim.SGD(anchors, lr=0)
    _guard_requires_grad()
    return Job(participant(), model, optimizer, scheduler, clip_norm, scaler, overlap)
