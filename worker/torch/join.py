"""Where a PyTorch script enters the job."""

import sys
from collections.abc import Collection, Mapping, Sequence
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


_latest: Job | None = None


def latest_job() -> Job | None:
    return _latest


def _listed(things: Any) -> list[Any]:
    return list(things) if isinstance(things, list | tuple) else [] if things is None else [things]


def join(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    scheduler: Any = None,
    clip_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    overlap: bool | None = None,
    state: Mapping[str, Any] | None = None,
    export: str = "all",
    averaged: Collection[str] = (),
) -> Job:
    """Hands the work of one optimiser or several to the job. Raises InputError for what it would get wrong.

    `clip_norm` applies to the whole batch's gradient. `overlap` overrules the job's choice of whether to send
    gradients while backward runs. `state` names objects with a `state_dict` that checkpoints and joining
    workers get. `export="trained"` leaves frozen tensors out of all that is stored. `averaged` names buffers
    whose mean over the workers is right. A model that trains nothing but embedding tables needs no
    `optimizer`.

    Called again with the same model, it returns the same job, which goes on with the new optimiser.
    """
    global _latest
    optimizers = _listed(optimizer)
    if not optimizers:
        anchors = [table.anchor for table in tables_in(model)]
        trained = [param for param in model.parameters() if param.requires_grad] if anchors else []
        if not anchors or any(param.numel() for param in trained):
            raise InputError("join() needs the model's optimiser; only embedding tables bring their own")
        optimizers = [torch.optim.SGD(anchors, lr=0)]
    _guard_requires_grad()
    own, job = participant(), _latest
    if not (job and job.can_go_on_with(own, model, overlap=overlap, export=export)):
        job = Job(own, model, overlap=overlap, export=export)
    averaged = [averaged] if isinstance(averaged, str) else averaged
    job.begin_phase(optimizers, _listed(scheduler), scaler, clip_norm, state, averaged)
    _latest = job
    return job
