"""Checks a layer's backward against differences of its forward."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pscluster.common.spec.model import ModelSpec
from pscluster.worker.data.samples.form import DATA
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.engine.graph.stages import is_learned

SAMPLES, DIRECTIONS = 3, 3


def check_gradients(
    layer: Mapping[str, Any],
    *shapes: Sequence[int],
    device: str = "cpu",
    step: float = 1e-2,
    tolerance: float = 0.02,
) -> None:
    """Checks a layer, given as in a job. `shapes` are one sample's, for each input. Raises AssertionError.

    Each input and each tensor is moved by about `step` a value, in a few directions. The slope of a loss
    must match the gradient to within `tolerance`, as a share of the gradient's length.
    """
    layers: list[dict[str, Any]] = []
    sizes = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    for index, shape in enumerate(shapes):
        layers.append({"type": "slice", "inputs": DATA, "start": sizes[index], "stop": sizes[index + 1]})
        layers.append({"type": "reshape", "shape": list(shape)})
        layers.append({"type": "bias", "name": f"input {index}", "axes": -1})
    layers.append({"inputs": [f"input {index}" for index in range(len(shapes))], **layer})
    graph = build_graph(ModelSpec.model_validate({"layers": layers, "loss": "mse"}), (sizes[-1],))
    net, random = Net(graph, open_device(device, 1), 0), np.random.default_rng(0)
    batch = {name: random.standard_normal(x.shape, np.float32) for name, x in net.blank(SAMPLES).items()}
    values = list(graph.initial_values(0))
    params, grads = ([net.device.from_host(value) for value in values] for _ in range(2))

    def loss() -> float:
        net.begin(params, grads, batch, Position(scale=1 / SAMPLES)).finish()
        return net.take_totals()["loss"] / SAMPLES

    loss()
    gradients = [net.device.to_host(grad) for grad in grads]
    for spec, value, param, gradient in zip(graph.tensors, values, params, gradients, strict=True):
        if not is_learned(spec):
            continue
        for _ in range(DIRECTIONS):
            direction, ends = random.standard_normal(value.shape, np.float32), []
            for sign in (1, -1, 0):
                net.device.upload(value + np.float32(sign * step) * direction, param)
                ends.append(loss())
            found, expected = float(np.vdot(gradient, direction)), (ends[0] - ends[1]) / (2 * step)
            length, rounding = max(float(np.linalg.norm(gradient)), abs(expected)), 1e-6 * abs(ends[2]) / step
            if not abs(found - expected) <= tolerance * length + rounding:
                name = spec.name.removesuffix(".bias") if spec.name.startswith("input ") else spec.name
                raise AssertionError(
                    f"along one direction of {name}, backward gives {found:.4g} and forward {expected:.4g}"
                )
