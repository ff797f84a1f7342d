"""Checks of a job.conf's single fields, and of the file as a whole."""

import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.compat.draft import Draft
from pscluster.worker.proto.text import Block

MAX_LISTED = 12


class SingaDraft(Draft):
    """A draft that also refuses a field that is missing, is too small, or names a user's own class."""

    def required(self, block: Block, field: str) -> Any:
        if not block.has(field) and not any(block.unknown(deep=False)):
            self.refuse(block.place(), f"`{field}` is required here; add it")
        return getattr(block, field)

    def count(self, block: Block, field: str, *, required: bool = True, least: int = 1) -> int:
        value: int = self.required(block, field) if required else getattr(block, field)
        if value < least and block.has(field):
            self.refuse(block.place(field), f"`{field}` must be at least {least}, not {value}")
        return max(value, least)

    def refuse_own(self, block: Block, what: str, kinds: Iterable[str], field: str = "type") -> None:
        """Refuses a block whose kind is a user's C++ class, which is also what a missing kind means."""
        own = "user_alg" if field == "alg" else "user_type"
        if block.has(own) or block.has(field):
            name = getattr(block, own) or getattr(block, field)
            cure = f"use {', '.join(kinds)}"
            self.refuse(block.place(own), f"{name!r} is {what} written in C++, which cannot run here; {cure}")
        elif not any(block.unknown(deep=False)):
            self.refuse(block.place(), f"{what} needs its `{field}`; use {', '.join(kinds)}")


def layers_of(net: Block, phase: str) -> list[Block]:
    return [
        layer for layer in net.layer if phase not in layer.exclude and phase in (layer.include or [phase])
    ]


def check_phases(net: Block, draft: SingaDraft) -> None:
    first = [next((layer for layer in net.layer if layer.has(f)), None) for f in ("include", "exclude")]
    if first[0] and first[1]:
        why = f"line {first[0].place('include').line} has `include`, and a net cannot use both"
        draft.refuse(first[1].place("exclude"), f"{why}; name this layer's phases with `include`")


def refuse_other_files(job: Block, path: Path) -> None:
    """Raises InputError for a file of SINGA's that is not a job to train, where a list would not help."""
    if not job.neuralnet.layer:
        for place, text in job.unknown(deep=False):
            if text.startswith("`model`"):
                raise InputError(
                    f"{place}: a `model` block is of an older SINGA, and 0.3 cannot read it either. Move "
                    "its fields to the top level and give them 0.3's names, as in examples/rbm/rbm1.conf"
                )
        if not job.has("neuralnet") or not any(job.unknown()):
            raise InputError(
                f"{path} has no `neuralnet` with layers, so it is not a SINGA job; name a job.conf"
            )
    for layer in job.neuralnet.layer:
        if layer.type == "kRNNDummy":
            weights = shlex.quote([*job.checkpoint_path, "CHECKPOINT"][0])
            raise InputError(
                f"{layer.place('type')}: {layer.name} (kRNNDummy) samples text from a trained model. "
                f"Do that with the file that trained it: ps-model predict job.conf --weights {weights} "
                f"--length {job.test_steps or 100}"
            )


def check_training(job: Block, draft: SingaDraft) -> None:
    job.ignore("debug", "num_openblas_threads", "id", "reset_param_version")
    if not job.has("train_steps") and not any(job.unknown(deep=False)):
        draft.refuse(job.place(), "there is no `train_steps`; add it, or only test with `ps-model test`")
    draft.count(job, "train_steps", required=False, least=0)
    for field in ("resume", "step"):
        if getattr(job, field):
            draft.refuse(job.place(field), f"`{field}` is SINGA's own; remove it, and use ps-launch --resume")
    _check_algorithm(job, draft)
    net = job.neuralnet
    for block in (net, *net.layer):
        if block.partition_dim > 0:
            why = "layers are not split by feature: each worker computes all of them on its part of the batch"
            return draft.notice(block.place("partition_dim"), f"{why}, which gives the same model")


def _check_algorithm(job: Block, draft: SingaDraft) -> None:
    training, layers = job.train_one_batch, layers_of(job.neuralnet, "kTrain")
    if training.alg == "kUserAlg":
        return draft.refuse_own(training, "a `train_one_batch`", ("kBP", "kBPTT", "kCD"), "alg")
    place, has_rbm = training.place("alg"), any(layer.type == "kRBMVis" for layer in layers)
    if has_rbm != (training.alg == "kCD"):
        draft.refuse(place, "an RBM trains only with kCD" if has_rbm else "kCD needs a kRBMVis; use kBP")
    elif training.alg != "kBPTT" and any(block.unroll_len > 1 for block in (job.neuralnet, *layers)):
        draft.refuse(place, "a net with an `unroll_len` trains with kBPTT; set that")


def tell_unread(job: Block, translated: Collection[Block], draft: SingaDraft) -> None:
    """Adds a notice of the unread fields.

    They belong to another type of layer or updater than their block's, or SINGA never reads them.
    """
    kept = set(translated)
    absent = {field for layer in job.neuralnet.layer if layer not in kept for field in layer.unread()}
    unread = [f"`{name}` (line {place.line})" for place, name in sorted(set(job.unread()) - absent)]
    more = f" and {len(unread) - MAX_LISTED} more" if len(unread) > MAX_LISTED else ""
    if unread:
        draft.notice(job.place(), f"without effect, as in SINGA: {', '.join(unread[:MAX_LISTED])}{more}")
