"""Caffe's losses and its accuracy. Each takes the name of its top, which is what Caffe's log shows."""

import math
from typing import Any

from pscluster.worker.importers.caffe.builder import (
    Builder,
    Refused,
    Value,
    as_vector,
    axis_of,
    known,
    translates,
    unless,
)
from pscluster.worker.importers.caffe.reading import Layer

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


def _add_loss(net: Builder, layer: Layer, kind: str, inputs: list[Value], **options: Any) -> Value:
    weight = (layer.block.loss_weight or [1])[0]
    return net.add(layer, kind, inputs, name=(layer.tops or [""])[0], weight=unless(weight, 1), **options)


def _normalized(net: Builder, layer: Layer, usual: str) -> dict[str, Any]:
    block = layer.block.loss_param
    mode = usual if not block.has("normalize") else "VALID" if block.normalize else "BATCH_SIZE"
    mode = block.normalization if block.has("normalization") else mode
    ignore = block.ignore_label if block.has("ignore_label") else None
    if (
        ignore is not None
        and mode == "VALID"
        and net.iter_size > 1
        and net.phase == "train"
        and net.wish.training
    ):
        raise Refused(
            "with iter_size, Caffe divides each batch by its own count of labels that are not ignored, and "
            "pscluster cannot; set `normalization: FULL`, or move iter_size into batch_size",
            block.place("ignore_label"),
        )
    return {"ignore_label": ignore, "reduce": _REDUCE[mode], "scale": net.batch if mode == "NONE" else None}


@translates("SoftmaxWithLoss", bottoms=2)
def _softmax_loss(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    block, options = layer.block.softmax_param, _normalized(net, layer, "VALID")
    block.ignore("engine")
    axis = axis_of(block.axis, inputs[0])
    if options["reduce"] == "sum" and not options["scale"] and block.axis != 1:
        shape = known(inputs[0], "it divides by all the axes before the classes")
        options["scale"] = unless(1 / math.prod(shape[: block.axis - (block.axis > 0)]), 1)
    loss = _add_loss(net, layer, "softmax_cross_entropy", inputs, axis=axis, **options)
    return [loss, *(net.add(layer, "softmax", inputs[:1], name=top, axis=axis) for top in layer.tops[1:2])]


@translates("SigmoidCrossEntropyLoss", bottoms=2)
def _sigmoid_loss(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    return [_add_loss(net, layer, "sigmoid_cross_entropy", inputs, **_normalized(net, layer, "BATCH_SIZE"))]


@translates("EuclideanLoss", bottoms=2)
def _euclidean_loss(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    return [_add_loss(net, layer, "mse", inputs, reduce="sum", scale=0.5)]


@translates("ContrastiveLoss", bottoms=3)
def _contrastive_loss(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    block = layer.block.contrastive_loss_param
    return [
        _add_loss(
            net, layer, "contrastive", inputs, margin=block.margin, squared=block.legacy_version or None
        )
    ]


@translates("HingeLoss", bottoms=2)
def _hinge_loss(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    squared = layer.block.hinge_loss_param.norm == "L2"
    return [
        _add_loss(net, layer, "hinge", [as_vector(net, layer, inputs[0]), inputs[1]], squared=squared or None)
    ]


@translates("MultinomialLogisticLoss", bottoms=2)
def _log_loss(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    return [_add_loss(net, layer, "log_loss", [as_vector(net, layer, inputs[0]), inputs[1]])]


@translates("Accuracy", bottoms=2)
def _accuracy(net: Builder, layer: Layer, inputs: list[Value]) -> list[Value]:
    block = layer.block.accuracy_param
    if len(layer.tops) > 1:
        raise Refused("a second top, with each class's accuracy, is not supported; remove it")
    options = {
        "top_k": unless(block.top_k, 1),
        "axis": axis_of(block.axis, inputs[0]),
        "ignore_label": block.ignore_label if block.has("ignore_label") else None,
    }
    return [net.add(layer, "accuracy", inputs, name=(layer.tops or [""])[0], **options)]


def add_weighted_top(net: Builder, layer: Layer, top: str, value: Value, weight: float) -> None:
    """Any top may be a loss. Caffe sums it over the batch too."""
    if value.score:
        raise Refused(f"{top} cannot have a loss_weight here", layer.block.place("loss_weight"))
    options = {"weight": unless(weight, 1), "reduce": "sum", "scale": net.batch}
    net.add(layer, "total", [value], name=top, **options)
