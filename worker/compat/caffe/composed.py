"""Caffe's layers that take several of the engine's. The last of those has the layer's name."""

import math
from typing import Any

from pscluster.worker.compat.caffe.builder import BadLayer, Builder, Value, as_vector, translates, unless
from pscluster.worker.compat.caffe.reading import CaffeLayer
from pscluster.worker.proto.text import Block

Step = tuple[str, dict[str, Any]]


def _chain(net: Builder, layer: CaffeLayer, value: Value, steps: list[Step], *, named: bool = True) -> Value:
    for index, (kind, options) in enumerate(steps, 1):
        name = "" if named and index == len(steps) else f"{layer.name}_{kind}"
        value = net.add(layer, kind, [value], name=name, **options)
    return value


def _linear(scale: float, shift: float = 0) -> list[Step]:
    terms = {"scale": unless(scale, 1), "shift": unless(shift, 0)}
    return [] if (scale, shift) == (1, 0) else [("power", terms)]


def _log_of_base(block: Block) -> float:
    if block.base != -1 and (block.base <= 0 or block.base == 1):
        raise BadLayer("base must be above 0 and not 1, or -1 for e", block.place("base"))
    return 1.0 if block.base == -1 else math.log(block.base)


@translates("Exp", "exp_param")
def _exp(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    factor = _log_of_base(block)
    return [
        _chain(net, layer, inputs[0], [*_linear(factor * block.scale, factor * block.shift), ("exp", {})])
    ]


@translates("Log", "log_param")
def _log(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    steps = [*_linear(block.scale, block.shift), ("log", {}), *_linear(1 / _log_of_base(block))]
    return [_chain(net, layer, inputs[0], steps)]


@translates("Swish", "swish_param")
def _swish(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    steps = [*_linear(block.beta), ("sigmoid", {})]
    return [net.add(layer, "multiply", [*inputs, _chain(net, layer, inputs[0], steps, named=False)])]


@translates("ArgMax", "argmax_param")
def _argmax(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    if block.top_k != 1 or block.out_max_val:
        problem = "only the best index is supported, with no top_k or out_max_val"
        raise BadLayer(f"{problem}; remove the layer, and use `ps-model predict --top`", block.place())
    if block.has("axis"):
        return [net.add(layer, "argmax", inputs, axis=block.axis)]
    ones = [1] * max(len(inputs[0].shape or ()), 2)
    steps: list[Step] = [("argmax", {}), ("reshape", {"shape": ones})]
    return [_chain(net, layer, as_vector(net, layer, inputs[0]), steps)]


@translates("Reduction", "reduction_param")
def _reduction(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    value = inputs[0]
    terms: dict[str, list[Step]] = {"ASUM": [("abs", {})], "SUMSQ": [("power", {"power": 2})]}
    steps, mean = terms.get(block.operation, []), block.operation == "MEAN"
    if block.axis:
        steps = [
            *steps,
            ("sum", {"axis": unless(block.axis, 1), "mean": mean or None}),
            *_linear(block.coeff),
        ]
        reduced = _chain(net, layer, value, steps)
        whole = value.shape is not None and block.axis in (1, -len(value.shape))
        return [reduced._replace(shape=()) if whole else reduced]
    options = {
        "weight": unless((layer.block.loss_weight or [0])[0], 1),
        "reduce": None if mean else "sum",
        "scale": unless(block.coeff * (1 if mean else net.batch), 1),
    }
    value = _chain(net, layer, value, steps, named=False)
    return [net.add(layer, "total", [value], name=(layer.tops or [""])[0], **options)]
