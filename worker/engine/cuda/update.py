"""A lone worker's update as the tail of its step's CUDA graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from pscluster.common.model.plan import LINE, Layout
from pscluster.common.model.tensors import Model
from pscluster.common.optim.rules import RULES, spell
from pscluster.common.optim.update import Hyper, Version, coefficients
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.shapes import Array, Shape
from pscluster.worker.engine.cuda.compiler import BLOCK, kernels

MAX_STEPS = 512
"""Between two calls of `collect`."""
MIN_TILE, MAX_TILES = 1024, 4096


class GraphUpdate:
    """A `Tail`. From the first gradient that is not finite until `collect`, steps change nothing."""

    def __init__(self, device: Device, model: Model, version: Version, gradient: Array, scores: int) -> None:
        self._device, self._model, self._version, self._gradient = device, model, version, gradient
        self._rule = rule = RULES[model.rule]
        layout = Layout(model.tensors)
        kinds: dict[object, int] = {}
        self._examples: list[int] = []
        """For each kind of tensor, the first. Those of one kind have the same coefficients."""
        length, tiles = MIN_TILE * -(-layout.size // (MIN_TILE * MAX_TILES)), []
        for index, (tensor, start) in enumerate(zip(model.tensors, layout.offsets, strict=True)):
            kind = -1
            if tensor.kind == "param":
                key = tensor.group, tensor.lr_mult, tensor.decay_mult, tensor.gradient_mult
                if (kind := kinds.setdefault(key, len(kinds))) == len(self._examples):
                    self._examples.append(index)
            stop = start + -(-tensor.size // LINE) * LINE
            tiles += [(at, min(at + length, stop), kind) for at in range(start, stop, length)]
        self._tiles, self._partial = (
            device.from_host(np.array(tiles, np.int64)),
            cupy.empty(len(tiles), np.float64),
        )
        self._progress, self._history = (
            cupy.zeros(4, np.int64),
            cupy.zeros((MAX_STEPS + 1, scores, 2), np.float64),
        )
        self._queued = 0
        self.fields: Sequence[tuple[str, type, Shape]] = [
            ("coefficients", np.float32, (len(kinds), rule.coefficient_count))
        ]
        weight, *state = spell(rule)
        names = [f"s{row} = ss[{row}][k]" for row in range(len(state))]
        names += [f"c{k} = c[{k}]" for k in range(rule.coefficient_count)]
        results = "".join(f" ss[{row}][k] = {formula};" for row, formula in enumerate(state))
        self._kernels = kernels(
            "update",
            STATES=len(state),
            COEFFICIENTS=rule.coefficient_count,
            SUMS=2 * scores,
            APPLY_RULE=f"const float {', '.join(names)}; ws[k] = {weight};{results}",
        )

    def next_values(self, hyper: Hyper) -> tuple[Any, ...]:
        """Of its fields, for one more step."""
        self._queued += 1
        tensors, counts = self._model.tensors, self._version.counts
        return (
            [coefficients(self._rule, hyper, tensors[i], counts[i] + self._queued) for i in self._examples],
        )

    def run(self, control: Mapping[str, Array], totals: Array) -> None:
        grid, version, tiles = ((len(self._tiles),), (BLOCK,)), self._version, self._tiles
        clip_norm = np.float64(self._model.clip_norm or 0)
        self._kernels.get("judge")(
            *grid, (tiles, self._gradient, clip_norm, self._partial, self._progress, totals, self._history)
        )
        arrays = control["coefficients"], self._gradient, version.weights, version.state
        self._kernels.get("update")(*grid, (tiles, self._progress, *arrays, version.weights.size))

    def collect(self) -> list[Sequence[Sequence[float]]]:
        """Waits for the queued steps, and returns the sums of those that were applied."""
        applied = int(self._device.to_host(self._progress)[0])
        history = self._device.to_host(self._history[:applied]).tolist()
        self._progress.fill(0)
        pairs = zip(self._model.tensors, self._version.counts, strict=True)
        self._version.counts = [count + applied * (tensor.kind == "param") for tensor, count in pairs]
        self._queued = 0
        return list(history)
