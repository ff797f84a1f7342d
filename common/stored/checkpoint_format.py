"""What a checkpoint holds: whole tensors by name, so that it does not depend on the cluster's layout.

    checkpoints/step-00001000/model.safetensors      the weights and buffers
                              optimizer.safetensors  "fc1.weight/exp_avg", ..., and hidden tensors
                              manifest.json          the step, the settings and the files' SHA-256
                              script.safetensors     a script's own state, and its place in its loops
                              tables/                embedding tables, if any; see `table_files`
    checkpoints/frozen-DIGEST.safetensors            the frozen tensors, once for all checkpoints

A checkpoint is written under a hidden name and renamed when all of it is on the disk.
"""

import hashlib
import re
from pathlib import Path

import msgspec

from pscluster.common.model.tensors import LastBatch, Model, TensorSpec
from pscluster.common.optim.rules import RULES
from pscluster.common.protocol.view import Natural

FORMAT = 4
WEIGHTS, STATE, MANIFEST = "model.safetensors", "optimizer.safetensors", "manifest.json"
SCRIPT_STATE = "script.safetensors"
PARTIAL = ".partial-"


class StoredTensor(msgspec.Struct, frozen=True):
    name: str
    shape: tuple[Natural, ...]
    updates: Natural
    kind: str
    dtype: str


class TableEntry(msgspec.Struct, frozen=True):
    name: str
    dim: Natural
    rule: str
    rows: Natural
    updates: Natural


class Summary(msgspec.Struct, frozen=True):
    """What a worker says of the files that it gives to a checkpoint."""

    tensors: list[StoredTensor]
    """Those in the files. There are none where the servers have the weights."""
    rule: str
    """The servers' rule for this optimiser, or `MEAN` if they have none."""
    open_ended: bool
    """Whether the script has gone beyond its first loop, or has given that no length."""
    not_finite: str = ""
    """The name of a tensor that has diverged."""


class Manifest(msgspec.Struct, frozen=True):
    """The content of `manifest.json`. Fields that an older format lacks are UNSET, so its checksum holds."""

    format: int
    step: Natural
    rule: str
    batch: int
    seed: int
    samples: int | None
    tensors: list[StoredTensor]
    sha256: dict[str, str]
    manifest_sha256: str = ""
    """The checksum of this manifest's compact JSON, taken with this field empty."""
    pending: tuple[Natural, ...] | msgspec.UnsetType = msgspec.UNSET
    """In async mode, the batches that later ones had overtaken, if there were any."""
    tables: tuple[TableEntry, ...] | msgspec.UnsetType = msgspec.UNSET
    shuffle: bool | msgspec.UnsetType = msgspec.UNSET
    """This field and those below are the `Model`'s. They are there from format 3 on."""
    last_batch: LastBatch | msgspec.UnsetType = msgspec.UNSET
    classes: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    setup: str | msgspec.UnsetType = msgspec.UNSET
    script_seed: int | msgspec.UnsetType = msgspec.UNSET
    subset: str | msgspec.UnsetType = msgspec.UNSET
    frozen: str | msgspec.UnsetType = msgspec.UNSET
    """The digest of the frozen tensors, if there are any. This field and those below are format 4's."""
    open_ended: bool | msgspec.UnsetType = msgspec.UNSET
    pieces: int | msgspec.UnsetType = msgspec.UNSET

    def sealed(self) -> "Manifest":
        blank = msgspec.json.encode(msgspec.structs.replace(self, manifest_sha256=""))
        return msgspec.structs.replace(self, manifest_sha256=hashlib.sha256(blank).hexdigest())


def entries_of(model: Model, tensor: TensorSpec) -> list[tuple[str, TensorSpec]]:
    """Returns the file and the entry of a tensor's values, and then of each row of its optimiser's state."""
    state = RULES[model.rule].state if tensor.kind == "param" else ()
    return [
        (STATE if tensor.hidden else WEIGHTS, tensor),
        *((STATE, TensorSpec(f"{tensor.name}/{row}", tensor.shape)) for row in state),
    ]


def frozen_path(folder: Path, digest: str) -> Path:
    return folder / f"frozen-{digest}.safetensors"


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """Returns the step and the path of each checkpoint in the folder, the newest first."""
    paths = folder.iterdir() if folder.is_dir() else ()
    named = [(re.fullmatch(r"step-(\d+)", path.name), path) for path in paths]
    return sorted(((int(match[1]), path) for match, path in named if match), reverse=True)
