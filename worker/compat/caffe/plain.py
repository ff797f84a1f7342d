"""Caffe's layers that learn nothing and score nothing."""

import itertools
from typing import Any

from pscluster.worker.compat.caffe.builder import BadLayer, Builder, Value, axis_of, known, translates, unless
from pscluster.worker.compat.caffe.learned import pair
from pscluster.worker.compat.caffe.reading import CaffeLayer
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.engine.layers.options import make_window
from pscluster.worker.proto.text import Block

MAX_TILES = 1024
_RANDOM_IN_A_TEST = "it would be random in a test, which is not supported; remove the phase TRAIN"
# These types are one of the engine's, with the same words for their settings. Each has its defaults here.
_ALIKE: dict[str, tuple[str, str, dict[str, float]]] = {
    "Sigmoid": ("sigmoid", "sigmoid_param", {}),
    "TanH": ("tanh", "tanh_param", {}),
    "AbsVal": ("abs", "", {}),
    "BNLL": ("softplus", "", {}),
    "ELU": ("elu", "elu_param", {"alpha": 1}),
    "Power": ("power", "power_param", {"power": 1, "scale": 1, "shift": 0}),
    "Threshold": ("threshold", "threshold_param", {"threshold": 0}),
    "Flatten": ("flatten", "flatten_param", {"axis": 1, "end_axis": -1}),
}


def _alike(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    kind, _, defaults = _ALIKE[layer.type]
    options = {key: unless(getattr(block, key), default) for key, default in defaults.items()}
    return [net.add(layer, kind, inputs, **options)]


for _name, _row in _ALIKE.items():
    translates(_name, _row[1])(_alike)


@translates("ReLU", "relu_param")
def _relu(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    slope = block.negative_slope or None
    return [net.add(layer, "leaky_relu" if slope else "relu", inputs, slope=slope)]


@translates("Clip", "clip_param")
def _clip(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    if not (block.has("min") and block.has("max")):
        raise BadLayer("clip_param needs both min and max", block.place())
    return [net.add(layer, "clip", inputs, min=block.min, max=block.max)]


@translates("MVN", "mvn_param")
def _mvn(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    options = {"axis": 1 if block.across_channels else 2, "variance": unless(block.normalize_variance, True)}
    return [net.add(layer, "standardize", inputs, **options, eps=unless(block.eps, 1e-9))]


@translates("Softmax", "softmax_param")
def _softmax(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    return [net.add(layer, "softmax", inputs, axis=axis_of(block.axis, inputs[0]))]


@translates("Dropout", "dropout_param")
def _dropout(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    if net.is_training(layer) == (net.phase == "train"):
        return [net.add(layer, "dropout", inputs, rate=block.dropout_ratio)]
    if net.is_training(layer):
        raise BadLayer(_RANDOM_IN_A_TEST)
    return inputs


@translates("LRN", "lrn_param")
def _lrn(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    if block.local_size % 2 == 0:
        raise BadLayer("local_size must be odd", block.place("local_size"))
    terms = {"size": block.local_size, "alpha": block.alpha, "beta": block.beta}
    if block.norm_region == "WITHIN_CHANNEL":
        return [net.add(layer, "spatial_lrn", inputs, **terms)]
    return [net.add(layer, "lrn", inputs, **terms, k=unless(block.k, 1))]


@translates("Pooling", "pooling_param")
def _pooling(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    block.ignore("round_mode", "ceil_mode")
    stride, padding = pair(block, "stride", "stride", 1), pair(block, "pad", "pad", 0)
    options: dict[str, Any] = {"mode": {"MAX": "max", "AVE": "avg"}.get(block.pool)}
    if block.global_pooling:
        if (stride, padding) != (1, 0) or any(map(block.has, ("kernel_size", "kernel_h", "kernel_w"))):
            raise BadLayer("global_pooling takes no kernel, stride or pad", block.place("global_pooling"))
        options["global"] = True
    else:
        kernel = pair(block, "kernel_size", "kernel", None)
        ceil = block.round_mode == "CEIL" and block.ceil_mode
        options |= {"kernel": kernel, "stride": stride, "padding": unless(padding, 0), "ceil": ceil or None}
    if block.pool == "STOCHASTIC" and net.is_training(layer) != (net.phase == "train"):
        raise BadLayer("stochastic pooling cannot have a phase other than its net's")
    value = net.add(layer, "pool" if options["mode"] else "stochastic_pool", inputs, **options)
    if options.get("ceil") and not padding and value.shape and inputs[0].shape:
        window = make_window(kernel, stride, padding)
        axes = zip(inputs[0].shape[1:], value.shape[1:], window[:2], window[2:4], strict=True)
        if any(-((width - size) // step) + 1 != count for size, count, width, step in axes):
            raise BadLayer(
                "its last window lies beyond the image, where Caffe has no value; set `round_mode: FLOOR`"
            )
    return [value]


@translates("Eltwise", "eltwise_param", bottoms=(2, None))
def _eltwise(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    block.ignore("stable_prod_grad")
    if layer.tops[:1] == layer.bottoms[:1]:
        text = f"layer {layer.name}: Caffe miscomputes an Eltwise in place, so its results will differ"
        net.draft.notice(layer.place, text)
    if block.operation == "SUM":
        return [net.add(layer, "add", inputs, coefficients=block.coeff or None)]
    if block.operation == "PROD" and block.coeff:
        raise BadLayer("coeff is only for SUM", block.place("coeff"))
    return [net.add(layer, "multiply" if block.operation == "PROD" else "maximum", inputs)]


def _sample_axis(block: Block, value: Value, old: str = "") -> int | None:
    if block.has(old) and block.has("axis"):
        raise BadLayer(f"give axis or {old}, not both", block.place(old))
    key = old if block.has(old) else "axis"
    if getattr(block, key) == 0:
        raise BadLayer(
            "axis 0 is the batch, which workers share; only a sample's axes can be used", block.place(key)
        )
    return axis_of(getattr(block, key), value)


@translates("Concat", "concat_param", bottoms=(1, None))
def _concat(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    if len(inputs) == 1:
        layer.block.ignore("concat_param")
        return inputs
    return [net.add(layer, "concat", inputs, axis=_sample_axis(block, inputs[0], "concat_dim"))]


@translates("Tile", "tile_param")
def _tile(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    axis = _sample_axis(block, inputs[0])
    if not 1 <= block.tiles <= MAX_TILES:
        raise BadLayer(f"tiles must be from 1 to {MAX_TILES}", block.place("tiles"))
    return [net.add(layer, "concat", inputs * block.tiles, axis=axis)] if block.tiles > 1 else inputs


@translates("Slice", "slice_param")
def _slice(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    count = len(layer.tops)
    axis, points = _sample_axis(block, inputs[0], "slice_dim"), block.slice_point
    if points and len(points) != count - 1:
        raise BadLayer(
            f"{count} tops need {count - 1} slice_points, not {len(points)}", block.place("slice_point")
        )
    parts: list[dict[str, Any]] = [{"part": index, "parts": count} for index in range(count)]
    if points:
        parts = [{"start": start, "stop": stop} for start, stop in itertools.pairwise([0, *points, None])]
    pairs = zip(layer.tops, parts, strict=True)
    return [net.add(layer, "slice", inputs, name=top, axis=axis, **part) for top, part in pairs]


@translates("Crop", "crop_param", bottoms=2)
def _crop(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    value = inputs[0]
    have, wanted = (known(own, "it crops to another blob's shape") for own in inputs)
    first = block.axis + len(have) + 1 if block.axis < 0 else block.axis
    axes = range(first, len(have) + 1) if first >= 0 else range(0)
    offsets = block.offset if len(block.offset) > 1 else (block.offset or [0]) * len(axes)
    spares_batch = first > 0 or (first == 0 and not offsets[0])
    if not (axes and len(have) == len(wanted) and len(offsets) == len(axes) and spares_batch):
        raise BadLayer(f"its axis and offsets do not suit {describe(have)} and {describe(wanted)}")
    for axis, start in zip(axes, offsets, strict=True):
        if axis:
            name = "" if axis == axes[-1] else f"{layer.name}_{axis}"
            value = net.add(
                layer, "slice", [value], name=name, axis=axis, start=start, stop=start + wanted[axis - 1]
            )
    return [value]


@translates("Reshape", "reshape_param")
def _reshape(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    shape = inputs[0].shape
    dims, axis, count = block.shape.dim, block.axis, block.num_axes
    if axis == 0 or (shape is not None and axis == -2 - len(shape)):
        if not (dims and count and dims[0] in (0, -1, net.batch)) or (dims[0] == -1 and -1 in dims[1:]):
            raise BadLayer("the batch must stay the first axis, since workers share it; begin with `dim: 0`")
        dims, axis, count = dims[1:], 1, count - (count > 0)
    return [net.add(layer, "reshape", inputs, shape=dims, axis=unless(axis, 1), axes=unless(count, -1))]


@translates("Split")
def _split(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    return inputs * len(layer.tops)


@translates("Silence", bottoms=(1, None))
def _silence(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    return []
