"""Caffe's losses and its accuracy. Each takes the name of its top, which is what Caffe's log shows."""

import math
from typing import Any

from pscluster.worker.compat.caffe.builder import (
    BadLayer,
    Builder,
    Value,
    as_vector,
    axis_of,
    known,
    translates,
    unless,
)
from pscluster.worker.compat.caffe.reading import CaffeLayer
from pscluster.worker.proto.text import Block

LOSSES = (
    "SoftmaxWithLoss",
    "SigmoidCrossEntropyLoss",
    "EuclideanLoss",
    "ContrastiveLoss",
    "HingeLoss",
    "MultinomialLogisticLoss",
)
SCORES = (*LOSSES, "Accuracy")
WEIGHTED = (*LOSSES, "Reduction")
"""The types that apply their own loss_weight, if their top is one number."""
_REDUCE = {"VALID": None, "FULL": "mean_of_all", "BATCH_SIZE": "sum", "NONE": "sum"}


def _add_loss(net: Builder, layer: CaffeLayer, kind: str, inputs: list[Value], **options: Any) -> Value:
    weight = (layer.block.loss_weight or [1])[0]
    return net.add(layer, kind, inputs, name=(layer.tops or [""])[0], weight=unless(weight, 1), **options)


def _stored(net: Builder, value: Value) -> Value | None:
    """Returns the input that has this blob's values in their order, if one does."""
    made = {own.options["name"]: own.options for own in net.made}
    name = value.name
    while name in made and made[name]["type"] in ("reshape", "flatten", "stop_gradient"):
        name = made[name]["inputs"][0]
    return None if name in made else value._replace(name=name)


def _normalized(
    net: Builder, layer: CaffeLayer, inputs: list[Value], usual: str
) -> tuple[list[Value], dict[str, Any]]:
    """Returns a loss's inputs and options.

    Workers count a batch's labels in the data, before any layer runs.
    """
    block = layer.block.loss_param
    mode = usual if not block.has("normalize") else "VALID" if block.normalize else "BATCH_SIZE"
    mode = block.get("normalization", mode)
    ignore = block.get("ignore_label")
    scale = net.batch if mode == "NONE" else None
    options = {"ignore_label": ignore, "reduce": _REDUCE[mode], "scale": scale}
    if ignore is None or mode != "VALID":
        return inputs, options
    if net.iter_size > 1 and net.phase == "train" and net.draft.wish.training:
        raise BadLayer(
            "with iter_size, Caffe divides each batch by its own count of labels that are not ignored, and "
            "pscluster cannot; set `normalization: FULL`, or move iter_size into batch_size",
            block.place("ignore_label"),
        )
    if (labels := _stored(net, inputs[1])) is None:
        raise BadLayer(
            f"labels that are not ignored can be counted only in a data layer's top, and "
            f"{layer.bottoms[1]} is computed; set `normalization: FULL`, or store these labels apart",
            block.place("ignore_label"),
        )
    return [inputs[0], labels], options


@translates("SoftmaxWithLoss", "softmax_param", bottoms=2)
def _softmax_loss(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    inputs, options = _normalized(net, layer, inputs, "VALID")
    axis = axis_of(block.axis, inputs[0])
    if options["reduce"] == "sum" and not options["scale"] and block.axis != 1:
        shape = known(inputs[0], "it divides by all the axes before the classes")
        options["scale"] = unless(1 / math.prod(shape[: block.axis - (block.axis > 0)]), 1)
    loss = _add_loss(net, layer, "softmax_cross_entropy", inputs, axis=axis, **options)
    return [loss, *(net.add(layer, "softmax", inputs[:1], name=top, axis=axis) for top in layer.tops[1:2])]


@translates("SigmoidCrossEntropyLoss", bottoms=2)
def _sigmoid_loss(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    inputs, options = _normalized(net, layer, inputs, "BATCH_SIZE")
    return [_add_loss(net, layer, "sigmoid_cross_entropy", inputs, **options)]


@translates("EuclideanLoss", bottoms=2)
def _euclidean_loss(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    return [_add_loss(net, layer, "mse", inputs, reduce="sum", scale=0.5)]


@translates("ContrastiveLoss", "contrastive_loss_param", bottoms=3)
def _contrastive_loss(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    squared = block.legacy_version or None
    return [_add_loss(net, layer, "contrastive", inputs, margin=block.margin, squared=squared)]


@translates("HingeLoss", "hinge_loss_param", bottoms=2)
def _hinge_loss(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    inputs = [as_vector(net, layer, inputs[0]), inputs[1]]
    return [_add_loss(net, layer, "hinge", inputs, squared=block.norm == "L2" or None)]


@translates("MultinomialLogisticLoss", bottoms=2)
def _log_loss(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    return [_add_loss(net, layer, "log_loss", [as_vector(net, layer, inputs[0]), inputs[1]])]


@translates("Accuracy", "accuracy_param", bottoms=2)
def _accuracy(net: Builder, layer: CaffeLayer, block: Block, inputs: list[Value]) -> list[Value]:
    options = {
        "top_k": unless(block.top_k, 1),
        "axis": axis_of(block.axis, inputs[0]),
        "ignore_label": block.get("ignore_label"),
    }
    whole = net.add(layer, "accuracy", inputs, name=(layer.tops or [""])[0], **options)
    if len(layer.tops) != 2:
        return [whole]
    net.draft.notice(layer.block.place("top", 1), f"{layer.tops[1]}, each class's accuracy, is not reported")
    shape = inputs[0].shape
    return [whole, whole._replace(shape=(shape[block.axis - (block.axis > 0)],) if shape else ())]


def add_weighted_top(net: Builder, layer: CaffeLayer, top: str, value: Value, weight: float) -> None:
    """Makes a loss of a top that has a loss_weight. Caffe sums such a top over the batch too."""
    if value.score:
        raise BadLayer(f"{top} cannot have a loss_weight here", layer.block.place("loss_weight"))
    options = {"weight": unless(weight, 1), "reduce": "sum", "scale": net.batch}
    net.add(layer, "total", [value], name=top, **options)
