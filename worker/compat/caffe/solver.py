"""A solver's own settings: the update rule, the rate, the log, snapshots and devices."""

import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pscluster.common.errors import Key
from pscluster.common.spec.job import MAX_BATCH
from pscluster.common.spec.validate import suggest
from pscluster.worker.compat.draft import Draft
from pscluster.worker.compat.open import OpenedJob
from pscluster.worker.proto.text import Block

# For each of Caffe's words: our type, and which field gives each of our keys.
_RULES: dict[str, tuple[str, dict[str, str]]] = {
    "SGD": ("sgd", {"momentum": "momentum"}),
    "Nesterov": ("sgd", {"momentum": "momentum"}),
    "AdaGrad": ("adagrad", {"eps": "delta"}),
    "RMSProp": ("rmsprop", {"alpha": "rms_decay", "eps": "delta"}),
    "AdaDelta": ("adadelta", {"rho": "momentum", "eps": "delta"}),
    "Adam": ("adam", {"eps": "delta"}),
}
_POLICIES: dict[str, tuple[str, dict[str, str]]] = {
    "fixed": ("constant", {}),
    "step": ("step", {"step_size": "stepsize", "gamma": "gamma"}),
    "multistep": ("multistep", {"milestones": "stepvalue", "gamma": "gamma"}),
    "exp": ("exponential", {"gamma": "gamma"}),
    "inv": ("inv", {"gamma": "gamma", "power": "power"}),
    "poly": ("polynomial", {"power": "power"}),
    "sigmoid": ("sigmoid", {"gamma": "gamma", "midpoint": "stepsize"}),
}


@dataclass
class Solver:
    """Puts a solver's settings into the draft. The importer calls `translate`, and later `settle`."""

    _block: Block
    _draft: Draft

    def _put(self, key: Key, field: str, value: Any = None) -> None:
        value = getattr(self._block, field) if value is None else value
        self._draft.put(key, value, self._block.place(field))

    def _refuse(self, field: str, text: str) -> None:
        self._draft.refuse(self._block.place(field), text)

    def translate(self) -> None:
        block = self._block
        block.ignore("layer_wise_reduce", "device_id")
        self._put(("train", "steps"), "max_iter")
        if block.random_seed >= 0:
            self._put(("train", "seed"), "random_seed")
        if block.iter_size < 1:
            self._refuse("iter_size", "iter_size must be at least 1")
        self._put(("train", "display", "every"), "display")
        self._put(("train", "display", "average"), "average_loss")
        self._put(("train", "display", "test_loss"), "test_compute_loss")
        self._rule()
        self._schedule()
        self._snapshots()
        files = [
            self._draft.find(name, block.place("weights", index))
            for index, text in enumerate(block.weights)
            for name in filter(None, map(str.strip, text.split(",")))
        ]
        if files:
            self._put(("model", "weights"), "weights", files)
        if block.solver_mode == "CPU":
            self._put(("cluster", "gpus"), "solver_mode", "none")
        for field in ("debug_info", "snapshot_diff"):
            if getattr(block, field):
                self._draft.notice(block.place(field), f"{field} is not supported, and changes no result")

    def _rule(self) -> None:
        block, word = self._block, self._block.type
        if block.has("solver_type"):
            word = next(known for known in _RULES if known.upper() == block.solver_type)
            if block.has("type"):
                self._refuse("solver_type", "give `type` or the older `solver_type`, not both")
        if word not in _RULES:
            return self._refuse("type", f"there is no solver type {word!r}; {suggest(word, _RULES, 'types')}")
        kind, fields = _RULES[word]
        self._draft.put(("optimizer",), {"type": kind, "style": "caffe"}, block.place("type"))
        for key, field in {"lr": "base_lr", **fields, "weight_decay": "weight_decay"}.items():
            self._put(("optimizer", key), field)
        if word == "Nesterov":
            self._put(("optimizer", "nesterov"), "type", True)
        if word == "Adam":
            self._put(("optimizer", "betas"), "momentum", [block.momentum, block.momentum2])
        if word in ("AdaGrad", "RMSProp") and block.momentum:
            self._refuse("momentum", f"{word} has no momentum; set it to 0")
        if block.regularization_type not in ("L1", "L2"):
            self._refuse("regularization_type", 'regularization_type must be "L1" or "L2"')
        elif block.regularization_type == "L1":
            self._put(("optimizer", "regularization"), "regularization_type", "l1")
        if block.clip_gradients == 0:
            self._refuse("clip_gradients", "this would make every gradient zero; raise it, or remove it")
        elif block.clip_gradients > 0:  # Caffe clips the sum over iter_size batches, and we their mean.
            norm = block.clip_gradients / max(block.iter_size, 1)
            self._put(("optimizer", "clip_norm"), "clip_gradients", norm)

    def _schedule(self) -> None:
        block, word = self._block, self._block.lr_policy
        if word not in _POLICIES:
            problem = f"there is no lr_policy {word!r}" if word else "the solver needs an lr_policy"
            return self._refuse("lr_policy", f"{problem}; {suggest(word, _POLICIES, 'policies')}")
        if word == "step" and block.stepsize < 1:
            self._refuse("stepsize", 'the lr_policy "step" needs a stepsize of 1 or more')
        kind, fields = _POLICIES["fixed" if word == "multistep" and not block.stepvalue else word]
        self._put(("optimizer", "schedule", "type"), "lr_policy", kind)
        for key, field in fields.items():
            value = self._milestones() if key == "milestones" else None
            self._put(("optimizer", "schedule", key), field, value)

    def _milestones(self) -> list[int]:
        """Returns the steps at which the rate drops.

        Caffe waits for the stepvalues in the file's order, and passes at most one in an iteration.
        """
        given = self._block.stepvalue
        reached = list(itertools.accumulate(given, lambda last, value: max(value, last + 1)))
        for index, (value, step) in enumerate(zip(given, reached, strict=True)):
            if value != step:
                text = f"stepvalue {value} is not above those before it; as in Caffe, it acts at {step}"
                self._draft.notice(self._block.place("stepvalue", index), text)
        return reached

    def _snapshots(self) -> None:
        block = self._block
        block.ignore("snapshot_prefix", "snapshot_format")
        if block.snapshot:
            self._put(("checkpoint", "every"), "snapshot")
        if block.snapshot_after_train or block.snapshot:
            export = {
                "format": "caffe_hdf5" if block.snapshot_format == "HDF5" else "caffe",
                "prefix": re.split(r"[/\\]", block.snapshot_prefix)[-1] or Path(block.place().file).stem,
                "periodic": bool(block.snapshot),
                "last": block.snapshot_after_train,
            }
            self._put(("checkpoint", "export"), "snapshot_prefix", export)

    def settle(self, job: OpenedJob) -> OpenedJob:
        """Adapts the batch and the GPUs once the overrides are known.

        `cluster.workers=N` stands for `caffe train` on N GPUs, each of which has a batch of its own.
        """
        block, train, cluster, sync = self._block, job.spec.train, job.spec.cluster, job.spec.sync
        in_groups = sync.kind.hands_out_batches
        solvers, batch = (sync.group_size if in_groups else cluster.workers) or 1, train.batch
        if not job.origins.override_of(("train", "batch")):
            if solvers > 1:
                train = train.model_copy(update={"batch": min(batch * solvers, MAX_BATCH)})
                text = f"as in Caffe, each of {solvers} workers has its own batch, so a step has"
                cure = f"--set train.batch={batch} gives one solver's result"
                self._draft.notice(None, f"{text} {batch * solvers} samples; {cure}")
            elif self._draft.wish.training and cluster.workers is None and not in_groups:
                text = f"a step has {batch} samples, however many workers share them"
                self._draft.notice(
                    None, f"{text}; with --set cluster.workers=N each has that many, as in Caffe"
                )
        if block.solver_mode == "GPU" and not job.origins.override_of(("cluster", "gpus")):
            if block.get("device_id", -1) >= 0 and (cluster.workers or 1) == 1:
                cluster = cluster.model_copy(update={"gpus": [block.device_id], "gpus_optional": True})
            else:
                text = "solver_mode is GPU, and no worker has one; training on the CPU"
                job = replace(job, without_gpu=f"{block.place('solver_mode')}: {text}")
        spec = job.spec.model_copy(update={"train": train, "cluster": cluster})
        return replace(job, spec=spec, notices=self._draft.notices)
