"""Caffe's layers that have blobs, and their fillers."""

from typing import Any

from pscluster.common.spec.validate import suggest
from pscluster.worker.compat.caffe.builder import (
    BadLayer,
    Builder,
    Missing,
    Value,
    axis_of,
    translates,
    unless,
)
from pscluster.worker.compat.caffe.reading import CaffeLayer
from pscluster.worker.proto.text import Block

_FILLERS = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")
_FANS = {"FAN_IN": "in", "FAN_OUT": "out", "AVERAGE": "average"}


def _init(block: Block, key: str, *, usual_fan: bool = False) -> Any:
    """Returns the `init` for a filler. With `usual_fan`, the engine's fan-in for this tensor is Caffe's."""
    filler = getattr(block, key)
    block.ignore(key)  # Public files often have the settings of another type of filler.
    match filler.type:
        case "constant":
            return filler.value
        case "uniform":
            return {"type": "uniform", "min": filler.min, "max": filler.max}
        case "gaussian":
            mean = {"mean": filler.mean} if filler.mean else {}
            sparse = {"sparse": filler.sparse} if filler.sparse >= 0 else {}
            return {"type": "gaussian", "std": filler.std, **mean, **sparse}
        case "xavier" | "msra":
            scheme, fan = "he" if filler.type == "msra" else "xavier", _FANS[filler.variance_norm]
            return scheme if usual_fan and fan == "in" else {"type": scheme, "fan": fan}
        case "positive_unitball" | "bilinear":
            return filler.type
    hint = suggest(filler.type, _FILLERS, "fillers")
    raise BadLayer(f"there is no filler {filler.type!r}; {hint}", filler.place("type"))


def _bias(block: Block, *before: str) -> dict[str, Any]:
    if not block.bias_term:
        block.ignore("bias_filler")
        return {"roles": before, "bias": False}
    return {"roles": (*before, "bias"), "bias_init": unless(_init(block, "bias_filler"), 0)}


def _outputs(block: Block) -> int:
    if not block.num_output:
        raise Missing("it needs a num_output of 1 or more", block.place("num_output"))
    return int(block.num_output)


def pair(block: Block, whole: str, stem: str, default: int | None) -> int | list[int]:
    """Returns a window's setting, given as one number, one for each axis, or STEM_h and STEM_w."""
    given, sides = block.get(whole, []), (f"{stem}_h", f"{stem}_w")
    values = given if isinstance(given, list) else [given]
    if any(map(block.has, sides)):
        if values:
            raise BadLayer(f"give {whole}, or {sides[0]} and {sides[1]}, not both", block.place(whole))
        if stem != "pad" and not all(map(block.has, sides)):
            raise BadLayer(f"give both {sides[0]} and {sides[1]}", block.place())
        values = [getattr(block, side) for side in sides]
    if len(values) > 2:
        raise BadLayer(f"{whole} has {len(values)} axes, and only two are supported", block.place(whole))
    if not values and default is None:
        raise Missing(f"{whole} is required", block.place())
    return values if len(set(values)) > 1 else int(values[0] if values else default or 0)


@translates("Deconvolution", "convolution_param", bottoms=(1, None), learned=True)
@translates("Convolution", "convolution_param", bottoms=(1, None), learned=True)
def _convolution(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    block.ignore("force_nd_im2col")
    if block.axis not in (1, -3):
        raise BadLayer("only `axis: 1` is supported", block.place("axis"))
    if (shape := inputs[0].shape) and len(shape) == 2:
        cure = f"put a Reshape to [0, {shape[0]}, 1, {shape[1]}] before it, and use kernel_h: 1 and kernel_w"
        raise BadLayer(f"its bottom has one spatial axis, and only two are supported; {cure}")
    options = {
        "filters": _outputs(block),
        "kernel": pair(block, "kernel_size", "kernel", None),
        "stride": unless(pair(block, "stride", "stride", 1), 1),
        "padding": unless(pair(block, "pad", "pad", 0), 0),
        "dilation": unless(pair(block, "dilation", "dilation", 1), 1),
        "groups": unless(block.group, 1),
        "init": _init(block, "weight_filler", usual_fan=True),
        **_bias(block, "weight"),
    }
    kind = "conv" if layer.type == "Convolution" else "deconv"
    first = net.add(layer, kind, inputs[:1], **options)
    # Further bottoms go through the same filters.
    tied = [{"name": net.tensors[first.name, index]} for index in range(len(options.pop("roles")))]
    others = (net.add(layer, kind, [value], **options, params=tied) for value in inputs[1:])
    return [first, *others]


@translates("InnerProduct", "inner_product_param", learned=True)
def _inner_product(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    options = {
        "units": _outputs(block),
        "axis": axis_of(block.axis, inputs[0]),
        "transpose": block.transpose or None,
        "init": _init(block, "weight_filler", usual_fan=not block.transpose),
    }
    return [net.add(layer, "dense", inputs, **options, **_bias(block, "weight"))]


@translates("PReLU", "prelu_param", learned=True)
def _prelu(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    init = _init(block, "filler") if block.has("filler") else None
    return [net.add(layer, "prelu", inputs, roles=["weight"], shared=block.channel_shared or None, init=init)]


@translates("BatchNorm", "batch_norm_param", learned=True)
def _batch_norm(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    training = net.phase == "train"
    fillers = filter(block.has, ("scale_filler", "bias_filler"))
    if field := next(fillers, block.scale_bias and "scale_bias"):
        problem = f"`{field}` is of NVIDIA's Caffe, whose BatchNorm also scales"
        cure = "remove scale_bias and the fillers, and add a Scale with `bias_term: true` after it"
        raise BadLayer(f"{problem}; {cure}", block.place(field))
    running = block.get("use_global_stats", not net.is_training(layer))
    usual = running != training and not block.has("use_global_stats")
    options = {
        "affine": False,
        "running": "sums",
        "momentum": round(1 - block.moving_average_fraction, 12),
        "eps": unless(block.eps, 1e-5),
        "statistics": None if usual else "running" if running else "batch",
    }
    value = net.add(layer, "batch_norm", inputs, roles=["mean_sum", "var_sum", "sum_weight"], **options)
    if training and not running and net.draft.wish.training:
        if "params" in net.made[-1].options:
            raise BadLayer("two layers cannot both update shared statistics; take the names off their params")
        if net.iter_size > 1:
            text = "BatchNorm's running sums move once an iteration, by the mean of its iter_size batches"
            net.draft.notice(None, text)
    return [value]


def _span(block: Block, inputs: list[Value]) -> dict[str, Any]:
    """Returns the options that say which axes the multiplier or the term spans, and how it starts."""
    if len(inputs) == 1:
        init = _init(block, "filler") if block.has("filler") else None
        axis = block.axis if block.num_axes else 1
        return {"axis": unless(axis, 1), "axes": unless(block.num_axes, 1), "init": init}
    block.ignore("num_axes", "filler")
    if block.axis != 0 and (inputs[0].shape is None or block.axis != -1 - len(inputs[0].shape)):
        raise BadLayer("a second bottom has the batch as its first axis; set `axis: 0`", block.place("axis"))
    return {}


@translates("Scale", "scale_param", bottoms=(1, 2), learned=True)
def _scale(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    if len(inputs) == 2 and block.bias_term:
        raise BadLayer("beside a second bottom, the bias would have the batch as an axis; use a Bias layer")
    weight = ["weight"] if len(inputs) == 1 else []
    return [net.add(layer, "scale", inputs, **_span(block, inputs), **_bias(block, *weight))]


@translates("Bias", "bias_param", bottoms=(1, 2), learned=True)
def _bias_layer(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    roles = ["bias"] if len(inputs) == 1 else []
    return [net.add(layer, "bias", inputs, roles=roles, **_span(block, inputs))]
