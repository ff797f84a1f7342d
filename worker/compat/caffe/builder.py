"""The state of one net's translation: its blobs, the layers made so far, and who owns which tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.document import dotted
from pscluster.common.spec.validate import validate
from pscluster.worker.compat.caffe.reading import CaffeLayer, NetState, ParamBlock
from pscluster.worker.compat.draft import Draft, Made
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.engine.layers.base import LAYERS
from pscluster.worker.engine.layers.score import Score
from pscluster.worker.proto.text import Block, FileLine

MAX_NAME = 180


class BadLayer(Exception):
    """The layer at hand cannot be translated. `place` may point at one of its fields."""

    def __init__(self, text: str, place: FileLine | None = None) -> None:
        super().__init__(text)
        self.place = place


class Missing(BadLayer):
    """A required field is absent. It is not reported beside an unreadable field, the likely cause."""


class Unknown(BadLayer):
    """A blob or its shape is unknown. It is not reported after an earlier layer's fault, the likely cause."""


class Value(NamedTuple):
    """What a blob holds."""

    name: str
    """The name of the engine's input or layer that computes it."""
    shape: Shape | None
    """The shape of one sample, if it is known."""
    score: bool = False
    """Whether it is a loss or an accuracy. Then the value and its shape are those of the whole batch."""


@dataclass
class Builder:
    """Holds what has been made of one net so far. Each layer's translator adds to it, mostly with `add`."""

    draft: Draft
    state: NetState
    phase: str
    """The engine's name for the phase, such as `train`."""
    trained: dict[tuple[str, int], str]
    """Maps a layer's name and a blob's number to its tensor in the training net, which tests share."""
    iter_size: int
    taken: set[str]
    reserved: set[str]
    """The names of the layers that have blobs. No other may take one, since weights are matched by name."""
    made: list[Made] = field(default_factory=list)
    batch: int = 0
    batch_place: FileLine | None = None
    multipliers: dict[str, ParamBlock] = field(default_factory=dict)
    tensors: dict[tuple[str, int], str] = field(default_factory=dict)
    _owners: dict[str, tuple[str, Shape | None]] = field(default_factory=dict)

    def is_training(self, layer: CaffeLayer) -> bool:
        """Tells whether Caffe runs this layer as in training."""
        return (layer.phase or self.state.phase) == "TRAIN"

    def take_batch(self, batch: int, place: FileLine) -> None:
        if batch < 1:
            raise BadLayer("the batch must be 1 or more", place)
        if self.batch not in (0, batch):
            problem = f"its batch is {batch}, and an earlier input's is {self.batch}"
            raise BadLayer(f"{problem}; make them equal", place)
        self.batch, self.batch_place = batch, self.batch_place or place

    def free(self, wanted: str) -> str:
        name = "".join(filter(str.isprintable, wanted[:MAX_NAME])).strip() or "unnamed"
        name = name if name + "_" * 4 not in self.taken else f"{name}_{len(self.taken)}"
        while name in self.taken or name in self.reserved:
            name += "_"
        self.taken.add(name)
        return name

    def add(
        self,
        layer: CaffeLayer,
        kind: str,
        inputs: Sequence[Value],
        *,
        name: str = "",
        roles: Sequence[str] = (),
        **options: Any,
    ) -> Value:
        """Makes one of the engine's layers. `roles` name its tensors, in the order of Caffe's blobs."""
        if not name and TYPES[layer.type].learned:
            self.reserved.discard(layer.name)
        name = self.free(name or layer.name or (layer.tops or [kind])[0])
        raw = {"type": kind, "name": name, "inputs": [value.name for value in inputs]}
        raw |= {key: value for key, value in options.items() if value is not None}
        raw |= self._multipliers(layer, roles) if kind != "batch_norm" else {}
        shapes = [value.shape or (1,) for value in inputs if value.shape is not None]
        try:
            checked = validate(LAYERS[kind].options_class, raw)
            built = LAYERS[kind](name, checked, shapes) if len(shapes) == len(inputs) else None
        except InputError as error:
            raise BadLayer(f"{dotted(error.key)}: {error}" if error.key else str(error)) from None
        if roles:
            raw |= self._share(layer, name, roles, [t.spec.shape for t in built.tensors] if built else None)
        self.made.append(Made(raw, layer.place))
        if issubclass(LAYERS[kind], Score):
            return Value(name, (), score=True)
        return Value(name, built.output_shape if built else None)

    def note_params(self, layer: CaffeLayer) -> None:
        """Notes the multipliers of shared blobs, which any sharing layer may give. Raises BadLayer."""
        for param in (param for param in layer.params if param.name):
            known = self.multipliers.get(param.name, param)
            pairs = list(zip(known[1:3], param[1:3], strict=True))
            if any(None not in pair and pair[0] != pair[1] for pair in pairs):
                raise BadLayer(f"the shared param {param.name} has other multipliers above; make them equal")
            rate, decay = (new if old is None else old for old, new in pairs)
            self.multipliers[param.name] = ParamBlock(param.name, rate, decay)

    def _multipliers(self, layer: CaffeLayer, roles: Sequence[str]) -> dict[str, Any]:
        params = [*layer.params, *[ParamBlock()] * len(roles)][: len(roles)]
        found = {}
        for key in ("lr_mult", "decay_mult"):
            given = (getattr(self.multipliers.get(param.name, param), key) for param in params)
            values = [1.0 if value is None else value for value in given]
            if any(value != 1 for value in values):
                found[key] = values if len(set(values)) > 1 else values[0]
        return found

    def _share(
        self, layer: CaffeLayer, name: str, roles: Sequence[str], shapes: Sequence[Shape] | None
    ) -> dict[str, Any]:
        if len(layer.params) > len(roles):
            text = f"layer {name} has {len(roles)} blobs; its further params have no effect"
            self.draft.notice(layer.place, text)
        entries = []
        for index, role in enumerate(roles):
            param = layer.params[index] if index < len(layer.params) else ParamBlock()
            own, shape = f"{name}.{role}", shapes[index] if shapes else None
            tensor = self.trained.get((name, index), own)
            if param.name:
                first, wanted = self._owners.setdefault(param.name, (tensor, shape))
                tensor = self.trained.get((name, index), first)
                if shape and wanted and shape != wanted and not param.permissive:
                    raise BadLayer(
                        f"the shared param {param.name} is {describe(shape)} here and {describe(wanted)} "
                        "above; make the layers alike, or for equal counts set `share_mode: PERMISSIVE`"
                    )
            if tensor == own and layer.name and name != layer.name:
                raise BadLayer("weights go by a layer's name, and this one is taken or not plain; rename it")
            self.tensors[name, index] = tensor
            entries.append({} if tensor == own else {"name": tensor})
        return {"params": entries} if any(entries) else {}


Translator = Callable[[Any, CaffeLayer, Block, list[Value]], list[Value]]
"""Takes the builder, a layer, its settings and its bottoms' values, and returns its tops'. Raises BadLayer.

A layer without bottoms gets the net's `DataLayers` in place of the builder.
"""


class Type(NamedTuple):
    translate: Translator
    param: str
    """The field of a layer that has the type's settings, if it has any."""
    bottoms: tuple[int, int | None]
    """The fewest bottoms that it takes, and the most."""
    learned: bool
    """Whether it may have blobs."""


TYPES: dict[str, Type] = {}


def translates(
    name: str, param: str = "", *, bottoms: int | tuple[int, int | None] = 1, learned: bool = False
) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        counts = (bottoms, bottoms) if isinstance(bottoms, int) else bottoms
        TYPES[name] = Type(function, param, counts, learned)
        return function

    return register


def unless(value: Any, default: Any) -> Any:
    """Returns None for an option at the engine's default, which keeps a converted job short."""
    return None if value == default else value


def axis_of(axis: int, value: Value) -> int | None:
    """Returns the `axis` option, or None where the engine's default is Caffe's, which is always 1."""
    return None if axis == 1 and value.shape is not None and len(value.shape) in (0, 1, 3) else axis


def known(value: Value, why: str) -> Shape:
    if value.shape is None:
        raise Unknown(f"{why}, so the shape of the data must be known; start where the data's files are")
    return value.shape


def as_vector(net: Builder, layer: CaffeLayer, value: Value) -> Value:
    if value.shape is not None and len(value.shape) < 2:
        return value
    return net.add(layer, "flatten", [value], name=f"{layer.name}_flat")
