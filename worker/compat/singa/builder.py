"""Holds one phase's layers while they are translated.

SINGA copies a layer for each step of a sequence, and here one layer takes the whole sequence.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from pscluster.worker.compat.draft import Made
from pscluster.worker.compat.singa.checks import SingaDraft, layers_of
from pscluster.worker.compat.singa.feeds import Feeds, InputLayer
from pscluster.worker.compat.singa.order import in_order
from pscluster.worker.compat.singa.params import Params
from pscluster.worker.compat.singa.topology import Topology
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.proto.text import Block

MAX_UNROLLED = 10_000
_INPUT = re.compile(r"data|label|input\d+(_label)?")
"""Matches the names that `Feeds` gives to inputs."""


class LayerOutput(NamedTuple):
    """What a layer gives to those that name it in their `srclayers`."""

    name: str = ""
    """The name of our layer or input. An input layer's features have none until they are first read."""
    steps: int = 1
    """With more than one step, a sample is [steps, features]."""
    image: bool = False
    feed: InputLayer | None = None
    is_label: bool = False


UNKNOWN = LayerOutput("?")
"""Stands for the value of a layer that was refused, so that its readers are not blamed too."""


class PhaseBuilder:
    """Owns the engine's layers that one phase has so far. The translators in layers.py add to it."""

    def __init__(self, job: Block, phase: str, name: str, draft: SingaDraft, topology: Topology) -> None:
        """`phase` is SINGA's word for the phase, and `name` is ours."""
        self.job, self.phase, self.draft = job, phase, draft
        self.layers = layers_of(job.neuralnet, phase)
        self.feeds = Feeds(draft, topology, name == TRAIN)
        self.params = Params(self.layers, draft, has_checkpoints=bool(job.checkpoint_path))
        self.sources = in_order(self.layers, phase, draft)
        self.entries: list[Made] = []
        self.values: dict[Block, LayerOutput] = {}
        self._theirs, self._used = {layer.name for layer in self.layers}, set[str]()

    def refuse(self, layer: Block, text: str, field: str = "type") -> LayerOutput:
        self.draft.refuse(layer.place(field), f"{layer.name} ({layer.type}) {text}")
        return UNKNOWN

    def steps(self, layer: Block) -> int:
        block = layer if layer.has("unroll_len") else self.job.neuralnet
        steps = self.draft.count(block, "unroll_len", required=False)
        if steps > MAX_UNROLLED:
            self.draft.refuse(block.place("unroll_len"), f"`unroll_len` may be at most {MAX_UNROLLED:,}")
        return min(steps, MAX_UNROLLED)

    def add(
        self, layer: Block, kind: str, *inputs: LayerOutput, called: str = "", **options: Any
    ) -> LayerOutput:
        """Adds one of our layers, by default under SINGA's name. Returns a value like its first input's."""
        name = called or layer.name
        while name in self._used or (name != layer.name and name in self._theirs) or _INPUT.fullmatch(name):
            name += "_"
        self._used.add(name)
        sources = [self.feeds.features(value.feed) if value.feed else value.name for value in inputs]
        entry = {"type": kind, "name": name, "inputs": sources if len(sources) > 1 else sources[0], **options}
        self.entries.append(Made(entry, layer.place()))
        return LayerOutput(name, inputs[0].steps, inputs[0].image)

    def aid(self, layer: Block, kind: str, *inputs: LayerOutput, **options: Any) -> LayerOutput:
        """Adds a helper layer, such as a flatten, that SINGA has no need of."""
        return self.add(layer, kind, *inputs, called=f"{layer.name}/{kind}", **options)

    def flat(self, layer: Block, value: LayerOutput) -> LayerOutput:
        return self.aid(layer, "flatten", value)._replace(image=False) if value.image else value

    def given(self, layer: Block, count: int | None = 1) -> list[LayerOutput]:
        """Returns the values of a layer's `count` sources, as they are. A count of None means two or more."""
        values = [self.values.get(source, UNKNOWN) for source in self.sources[layer]]
        stated = len(layer.srclayers) - (layer.type == "kRBMVis" and len(layer.srclayers) > 1)
        if stated != count if count else stated < 2:
            self.refuse(layer, f"needs {count or 'two or more'} `srclayers`, not {stated}", "srclayers")
        count = count or max(len(values), 2)
        return [*values, *[UNKNOWN] * count][:count]

    def read(self, layer: Block, count: int | None = 1) -> list[LayerOutput]:
        """Returns the values of a layer's sources, cut or repeated to this layer's steps."""
        return [self.link(layer, index, value) for index, value in enumerate(self.given(layer, count))]

    def link(self, layer: Block, index: int, value: LayerOutput) -> LayerOutput:
        steps = self.steps(layer)
        kind = dict(enumerate(layer.unroll_conn_type)).get(index, "kUnrollOneToOne")
        shift = dict(enumerate(layer.shift)).get(index, 0)
        if value.name == UNKNOWN.name:
            return value._replace(steps=steps)
        if value.feed and value.feed.is_text:
            return self.refuse(
                layer, "cannot read a kCharRNN; put a kOneHot or a kEmbedding between", "srclayers"
            )
        if kind == "kUnrollOneToAll" and value.steps == 1:
            return self._repeat(layer, value, steps)
        first = {"kUnrollOneToOne": -shift, "kUnrollFirstToLast": value.steps - 1}.get(kind, -1)
        if first < 0 or first + steps > value.steps:
            source, link = layer.srclayers[index], f"{kind} with `shift: {shift}`" if shift else kind
            why = f"has {steps} steps and {source} has {value.steps}, so {link} does not give each step one"
            return self.refuse(layer, f"{why}; change that, or an `unroll_len`", "unroll_conn_type")
        if steps == value.steps:
            return value
        part = self.aid(layer, "slice", value, axis=1, start=first, stop=first + steps)
        part = self.aid(layer, "flatten", part) if steps == 1 else part
        return part._replace(steps=steps, is_label=value.is_label)

    def _repeat(self, layer: Block, value: LayerOutput, steps: int) -> LayerOutput:
        if steps == 1:
            return value
        step = self.aid(layer, "reshape", value, shape=[1, -1])
        return self.aid(layer, "concat", *[step] * steps, axis=1)._replace(steps=steps, image=False)

    def tensors(self, layer: Block, matrices: int, counts: Collection[int]) -> list[dict[str, Any]]:
        """Returns a layer's `params`, of which the first `matrices` are weights."""
        if len(layer.param) not in counts:
            wanted = " or ".join(map(str, counts))
            self.refuse(layer, f"needs {wanted} `param` blocks, not {len(layer.param)}", "param")
        return [
            self.params.settings(param, matrix=index < matrices) for index, param in enumerate(layer.param)
        ]
