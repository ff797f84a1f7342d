"""Reads a solver or a net in any of its forms, and gives a net's layers in today's terms."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.text import SAVE_AS_UTF8, glimpse
from pscluster.worker.compat.draft import Draft
from pscluster.worker.compat.open import HEAD_BYTES, is_binary
from pscluster.worker.proto import caffemodel
from pscluster.worker.proto.binary import Malformed
from pscluster.worker.proto.schema import CAFFE
from pscluster.worker.proto.text import Block, FileLine, load_text, parse_text

_RENAMED = {
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    **{name.upper(): name for name in ("ReLU", "TanH", "LRN", "MVN", "BNLL", "AbsVal", "ArgMax")},
}
_SOLVER_WORDS = re.compile(r"\b((train_|test_)?net(_param)?\s*[:{<]|(base_lr|max_iter|lr_policy)\s*:)")
_STRINGS_AND_COMMENTS = re.compile(r""""[^"\n]*"|'[^'\n]*'|#.*""")


class CaffeFile(NamedTuple):
    """A solver or a net, as it was read."""

    block: Block
    is_solver: bool
    binary: bool


class NetState(NamedTuple):
    """The phase, level and stages by which a net's rules choose its layers."""

    phase: str
    level: int = 0
    stages: tuple[str, ...] = ()

    def merged(self, given: Block) -> "NetState":
        phase, level = given.get("phase", self.phase), given.get("level", self.level)
        return NetState(phase, level, (*self.stages, *given.stage))


class ParamBlock(NamedTuple):
    """A `param` block. A multiplier that the file does not give is None."""

    name: str = ""
    lr_mult: float | None = None
    decay_mult: float | None = None
    permissive: bool = False


@dataclass(frozen=True)
class CaffeLayer:
    """One of Caffe's layers. The fields here differ between today's form and V1, and `block` has the rest."""

    block: Block
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    params: list[ParamBlock]
    propagate_down: list[bool]
    phase: str | None

    @property
    def place(self) -> FileLine:
        return self.block.place()


class NetInState(NamedTuple):
    """A net, with the layers that it has in one state."""

    block: Block
    state: NetState
    layers: list[CaffeLayer]
    test_iter: int

    @property
    def is_fed(self) -> bool:
        return bool(self.block.input) or any(not layer.bottoms for layer in self.layers)

    @property
    def sources(self) -> list[str]:
        blocks = (layer.block for layer in self.layers if not layer.bottoms)
        keys = ("data_param", "image_data_param", "hdf5_data_param")
        return [getattr(block, key).source for block in blocks for key in keys if block.has(key)]


def read_file(path: Path | str) -> CaffeFile:
    """Reads a solver or a net, in text or binary form. Raises InputError."""
    try:
        with open(path, "rb") as file:
            binary = is_binary(glimpse(file.read(HEAD_BYTES)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not binary:
        text = load_text(path)
        is_solver = bool(_SOLVER_WORDS.search(_STRINGS_AND_COMMENTS.sub("", text)))
        block = parse_text(text, CAFFE.Solver if is_solver else CAFFE.Net, str(path))
        return CaffeFile(block, is_solver, False)
    if caffemodel.is_state(path):
        raise InputError(f"{path} is a solver's state; name the solver, and give this to --snapshot")
    if caffemodel.is_hdf5(path):
        raise InputError(f"{path} holds only weights; name the net or the solver, and give this to --weights")
    try:
        message = caffemodel.read_description(path)
    except Malformed as error:
        raise InputError(
            f"{path} is not text, and as a binary file of Caffe's it {error}. If an editor shows it as text, "
            f"{SAVE_AS_UTF8}"
        ) from None
    return CaffeFile(Block.of(message, str(path)), isinstance(message, CAFFE.Solver), True)


def layers_in(file: CaffeFile, state: NetState, draft: Draft) -> list[CaffeLayer]:
    """Returns the layers that the state's rules keep. Faults of the other layers are ignored."""
    net = file.block
    draft.refuse_unknown(net, deep=False)
    draft.refuse_unknown(net.state, *net.input_shape)
    if net.layer and net.layers:
        draft.refuse(net.place("layers"), "a net has `layer` blocks or the older `layers`, never both")
    found = [_present(block, file.binary) for block in net.layer] + [_older(block) for block in net.layers]
    return [layer for layer in found if _is_kept(layer, state, draft)]


def _present(block: Block, binary: bool) -> CaffeLayer:
    params = [
        ParamBlock(own.name, own.get("lr_mult"), own.get("decay_mult"), own.share_mode == "PERMISSIVE")
        for own in block.param
    ]
    phase = block.get("phase")  # A snapshot has TRAIN in every layer, which says nothing of its use.
    parts = block.bottom, block.top, params, block.propagate_down, None if binary else phase
    return CaffeLayer(block, block.name, block.type, *parts)


def _older(block: Block) -> CaffeLayer:
    columns = block.param, block.blobs_lr, block.weight_decay, block.blob_share_mode
    rows = ([own[index] if index < len(own) else None for own in columns] for index in range(8))
    params = [ParamBlock(name or "", rate, decay, mode == "PERMISSIVE") for name, rate, decay, mode in rows]
    kind = "V0" if block.has("layer") else _RENAMED.get(block.type, block.type.title().replace("_", ""))
    name = block.name or block.layer.name
    return CaffeLayer(block, name, kind, block.bottom, block.top, params[: max(map(len, columns))], [], None)


def _is_kept(layer: CaffeLayer, state: NetState, draft: Draft) -> bool:
    include, exclude = layer.block.include, layer.block.exclude
    draft.refuse_unknown(*include, *exclude)
    layer.block.ignore("include", "exclude")
    if include and exclude:
        draft.refuse(layer.place, f"layer {layer.name} has both `include` and `exclude`; keep one kind")
    matched = any(_matches(rule, state) for rule in include or exclude)
    return matched if include else not matched


def _matches(rule: Block, state: NetState) -> bool:
    return bool(
        rule.get("phase", state.phase) == state.phase
        and rule.get("min_level", state.level) <= state.level <= rule.get("max_level", state.level)
        and set(rule.stage) <= set(state.stages)
        and not set(rule.not_stage) & set(state.stages)
    )
