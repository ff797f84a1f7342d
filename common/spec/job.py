"""A whole job, and its `train` section."""

import re
import shlex
import unicodedata
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from pscluster.common.spec.base import Section
from pscluster.common.spec.cluster import MAX_MEMBERS, CheckpointSpec, ClusterSpec
from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.model import ModelSpec
from pscluster.common.spec.optimizer import MAX_STEPS, OptimizerSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.common.spec.validate import Refusal

DEFAULT_STEPS = 1000
MAX_BATCH = 2**24
MAX_ARGUMENTS = 4096
REQUIRED = "this key is required, unless the job has a `script`"

_NOT_FOR_SCRIPTS = {
    "test_every": "a script evaluates when it chooses to",
    "test_at_start": "a script evaluates when it chooses to",
    "wrap": "a script's epochs end with a short batch, or without it if job.batches has drop_last",
    "precision": "a script chooses its own precision, as with torch.autocast",
    "display": "a script prints its own lines",
}


class DisplaySpec(Section):
    """Log lines in the words of another framework, which its users' scripts can parse."""

    style: Literal["caffe", "singa"] = "caffe"
    every: int = Field(100, ge=0, le=MAX_STEPS)
    first: int = Field(0, ge=0, le=MAX_STEPS)
    average: int = Field(1, ge=1, le=1_000_000)
    """The loss that is shown is the mean of so many steps."""
    tests: list[str] | None = None
    """The test sets in the order in which the lines number them, if that is not the job's."""
    test_loss: bool = False
    step_divisor: int = Field(1, ge=1, le=MAX_MEMBERS)
    """SINGA's log lines count each group's steps. One of those is this many steps of the job."""


class TrainSpec(Section):
    """The `train` section: how long a job trains, on which batches, and when it tests."""

    steps: int | None = Field(None, ge=0, le=MAX_STEPS)
    epochs: int | None = Field(None, ge=0, le=10**9)
    batch: int = Field(64, ge=1, le=MAX_BATCH)
    """The global batch, which is the same however many workers share it."""
    seed: int = Field(0, ge=0, lt=2**63)
    micro_batch: int | None = Field(None, ge=1, le=MAX_BATCH)
    pieces: int | None = Field(None, ge=1, le=MAX_BATCH)
    """Each batch is cut into so many fixed pieces, and each of those is a pass of its own."""
    test_every: int | None = Field(None, ge=0, le=MAX_STEPS)
    test_at_start: bool = False
    shuffle: bool = True
    wrap: bool = False
    """An epoch's last batch is filled up from the next, so that none is short."""
    precision: Literal["fp32", "tf32", "bf16"] | None = None
    """The precision of a GPU's products and activations. None means fp32."""
    display: DisplaySpec | None = None

    def total_steps(self, train_samples: int) -> int:
        if self.epochs is not None and self.wrap:
            return -(-self.epochs * train_samples // self.batch)
        if self.epochs is not None:
            return self.epochs * -(-train_samples // self.batch)
        return DEFAULT_STEPS if self.steps is None else self.steps

    def test_interval(self, total_steps: int) -> int:
        """Steps between two tests; never 0. "Only at the end" is an interval as long as the job."""
        if self.test_every is None:
            return min(max(total_steps // 10, 100), max(total_steps, 1))
        return self.test_every or max(total_steps, 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise Refusal("give `steps` or `epochs`, not both", "epochs")
        return self


class JobSpec(Section):
    """A whole job. It checks what no section can check alone."""

    name: str = Field("job", min_length=1, max_length=255)
    model: ModelSpec | None = None
    data: DataSpec | None = None
    script: str | None = Field(None, min_length=1)
    """The user's own program, in place of `model`, `data` and `optimizer`."""
    module: str | None = Field(None, min_length=1)
    """A module to run as `python -m` would. `script` is then the folder from which it is run."""
    args: list[str] = Field(default_factory=list, max_length=MAX_ARGUMENTS)
    train: TrainSpec = Field(default_factory=lambda: TrainSpec.model_validate({}))
    optimizer: OptimizerSpec = Field(default_factory=lambda: OptimizerSpec.model_validate({}))
    sync: SyncSpec = Field(default_factory=lambda: SyncSpec.model_validate({}))
    cluster: ClusterSpec = Field(default_factory=lambda: ClusterSpec.model_validate({}))
    checkpoint: CheckpointSpec = Field(default_factory=lambda: CheckpointSpec.model_validate({}))

    @property
    def slug(self) -> str:
        """The name as one harmless path component: at most 64 ASCII letters, digits, `.`, `_` and `-`."""
        plain = unicodedata.normalize("NFKD", self.name).encode("ascii", "ignore").decode()
        return re.sub(r"[^\w.-]+", "-", plain).strip(".-")[:64] or "job"

    def with_paths(self, paths: dict[str, str]) -> Self:
        """Returns the job as one host sees it. `paths` has its files, by keys such as `data.train.inputs`."""

        def put(section: Any, key: str, path: str) -> Any:
            if not key:
                return path
            name, _, rest = key.partition(".")
            if isinstance(section, dict):
                return section | {name: put(section[name], rest, path)}
            if isinstance(section, list):
                return [put(item, rest, path) if str(at) == name else item for at, item in enumerate(section)]
            return section.model_copy(update={name: put(getattr(section, name), rest, path)})

        for key, path in paths.items():
            self = put(self, key, path)
        return self

    @field_validator("args", mode="before")
    @classmethod
    def _as_words(cls, raw: Any) -> Any:
        if isinstance(raw, str):
            return shlex.split(raw)
        if isinstance(raw, list):
            return [str(word) if type(word) in (int, float) else word for word in raw]
        return raw

    @model_serializer(mode="wrap")
    def _without_what_the_script_decides(self, handler: Any) -> Any:
        plain = handler(self)
        if self.script and "train" in plain:
            plain["train"] = {k: v for k, v in plain["train"].items() if k in self.train.model_fields_set}
            plain.pop("optimizer", None)
        return plain

    def _check_script(self) -> None:
        kind = "module" if self.module else "script"
        for key in ("model", "data", "optimizer"):
            if key in self.model_fields_set and getattr(self, key) is not None:
                raise Refusal(
                    f"a job with a `{kind}` gets its {key} from that {kind}; remove this section", key
                )
        for key, why in _NOT_FOR_SCRIPTS.items():
            if getattr(self.train, key) != TrainSpec.model_fields[key].default:
                raise Refusal(f"{why}; remove this key", "train", key)
        if self.checkpoint.export:
            raise Refusal("only a job with a `model` has layers to export; remove it", "checkpoint", "export")

    def _check_sync(self) -> None:
        sync, cluster, train = self.sync, self.cluster, self.train
        if sync.needs_servers and cluster.servers == 0:
            raise Refusal(
                "a worker without servers has nobody to sync with; remove this key", "cluster", "servers"
            )
        steps = train.steps if self.script or train.epochs is not None else train.total_steps(0)
        if steps is not None and (misfit := sync.misfit(steps)):
            raise misfit
        if not sync.kind.hands_out_batches:
            return
        if cluster.balance == "on":
            raise Refusal(
                "in async mode each group goes at its own pace; remove this key", "cluster", "balance"
            )
        if self.data and self.data.local:
            raise Refusal(
                "async mode deals out the batches of one data set; use `mode: local`", "sync", "mode"
            )
        if (sync.group_size or 1) > train.batch and (not self.script or "batch" in train.model_fields_set):
            raise Refusal(f"a group shares one batch, of {train.batch}; lower it", "sync", "group_size")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_sync()
        if self.script:
            self._check_script()
            return self
        if self.module:
            raise Refusal("a module needs `script`, as the folder from which it is run", "module")
        if self.model is None or (self.data is None and not self.model.inputs):
            raise Refusal(REQUIRED, "model" if self.model is None else "data")
        if self.args:
            raise Refusal("these are a script's arguments, and the job has no `script`", "args")
        if self.train.pieces:
            raise Refusal("only a PyTorch script takes this key; remove it", "train", "pieces")
        if self.data is None:  # The model's tools can work on it, though it cannot be trained.
            return self
        if self.data.local and self.train.epochs is not None:
            raise Refusal("with data.local each host has epochs of its own; give `steps`", "train", "epochs")
        if self.data.local and self.cluster.balance == "on":
            raise Refusal(
                "with data.local shares follow the hosts' data; remove this key", "cluster", "balance"
            )
        if self.train.test_every and not self.data.is_tested:
            raise Refusal(
                "there is no test set; add data.test or data.holdout, or remove this key",
                "train",
                "test_every",
            )
        return self
