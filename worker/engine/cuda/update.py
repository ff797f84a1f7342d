"""Runs an update rule on the GPU, with kernels/update.cu: driven by the host, or inside a CUDA graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from pscluster.common.model.plan import LINE, Layout
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.rules import RULES, Rule, spell
from pscluster.common.optim.update import Hyper, Version, coefficients
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.shapes import Array, Shape
from pscluster.worker.engine.cuda.compiler import BLOCK, Kernels, kernels

MAX_STEPS = 512
"""At most this many steps may be queued between two calls of `collect`."""
MIN_TILE, MAX_TILES = 1024, 4096
_MAX_PARTIAL_SUMS = 2048


def _rule_kernels(rule: Rule, scores: int) -> Kernels:
    weight, *state = spell(rule)
    names = [f"c{k}" for k in range(rule.coefficient_count)]
    loads = [f"s{row} = ss[{row}][k]" for row in range(len(state))]
    loads += [f"{name} = c[{k}]" for k, name in enumerate(names)]
    results = "".join(f" ss[{row}][k] = {formula};" for row, formula in enumerate(state))
    return kernels(
        "update",
        STATES=len(state),
        COEFFICIENTS=len(names),
        C_NAMES=", ".join(names),
        C_PARAMETERS=", ".join(f"float {name}" for name in names),
        SUMS=2 * scores,
        APPLY_RULE=f"const float {', '.join(loads)}; ws[k] = {weight};{results}",
    )


class CudaArithmetic:
    """The `Arithmetic` with which a `FlatOptimizer` keeps and updates its arrays on the GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._partial = cupy.empty(_MAX_PARTIAL_SUMS, np.float64)

    def zeros(self, *shape: int) -> Any:
        return cupy.zeros(shape, np.float32)

    def upload(self, values: Floats, out: Any) -> None:
        self._device.upload(values, out)

    def download(self, array: Any) -> Floats:
        return self._device.to_host(array)

    def squares(self, array: Any) -> float:
        blocks = max(1, min(_MAX_PARTIAL_SUMS, -(-array.size // BLOCK)))
        kernels("squares").get("squares")((blocks,), (BLOCK,), (array, array.size, self._partial))
        return float(self._device.to_host(self._partial[:blocks]).sum())

    def update_kernel(self, rule: str) -> Callable[..., None]:
        """Returns the GPU's form of `common.optim.kernels.update_kernel`."""
        compiled = _rule_kernels(RULES[rule], 0)
        compiled.get("update_run")  # It is compiled now, and not in the first step.

        def update(w: Any, g: Any, s: Any, w2: Any, s2: Any, c: Floats, start: int, stop: int) -> None:
            if stop > start:
                compiled.each("update_run", (stop - start) // 4, start, w, g, s, w2, s2, w.size, *c)

        return update


class GraphUpdate:
    """Updates all tensors with one kernel. For a lone worker it is the `Tail` of the step's CUDA graph.

    There, from the first gradient that is not finite until `collect` is called, steps change nothing.
    A worker that gets a mean which is known to be finite calls only `apply`.
    """

    def __init__(self, device: Device, model: Model, version: Version, gradient: Array, scores: int) -> None:
        self._device, self._model, self._version, self._gradient = device, model, version, gradient
        self._rule = rule = RULES[model.rule]
        layout = Layout(model.tensors)
        kinds: dict[object, int] = {}
        self._examples: list[int] = []
        """The first tensor of each kind. Tensors of one kind have the same coefficients."""
        length, tiles = MIN_TILE * -(-layout.size // (MIN_TILE * MAX_TILES)), []
        for index, (tensor, start) in enumerate(zip(model.tensors, layout.offsets, strict=True)):
            kind = -1
            if tensor.kind == "param":
                key = tensor.group, tensor.lr_mult, tensor.decay_mult, tensor.gradient_mult
                if (kind := kinds.setdefault(key, len(kinds))) == len(self._examples):
                    self._examples.append(index)
            stop = start + -(-tensor.size // LINE) * LINE
            tiles += [(at, min(at + length, stop), kind) for at in range(start, stop, length)]
        self._tiles = device.from_host(np.array(tiles, np.int64))
        self._partial, self._progress = cupy.empty(len(tiles), np.float64), cupy.zeros(4, np.int64)
        self._history = cupy.zeros((MAX_STEPS + 1, scores, 2), np.float64)
        self._queued = 0
        self.fields: Sequence[tuple[str, type, Shape]] = [
            ("coefficients", np.float32, (len(kinds), rule.coefficient_count))
        ]
        self._kernels = _rule_kernels(rule, scores)
        self._coefficients: Array = None

    def next_values(self, hyper: Hyper) -> tuple[Any, ...]:
        """Returns the values of its `fields` for one more step."""
        self._queued += 1
        tensors, counts = self._model.tensors, self._version.counts
        return (
            [coefficients(self._rule, hyper, tensors[i], counts[i] + self._queued) for i in self._examples],
        )

    def run(self, control: Mapping[str, Array], totals: Array) -> None:
        self._judge(self._gradient, totals)
        self._update(self._gradient, control["coefficients"])

    def apply(self, gradient: Array, hyper: Hyper) -> None:
        """Queues one step outside a graph. The update must have been made for no scores."""
        values, is_first = np.array(self.next_values(hyper)[0], np.float32), self._coefficients is None
        if is_first:
            self._coefficients = cupy.empty(values.shape, np.float32)
        self._coefficients.set(values, self._device.stream)
        if is_first or self._model.clip_norm:  # Without clipping, the factor that it finds stays 1.
            self._judge(gradient, self._partial)
        self._update(gradient, self._coefficients)
        self._count(1)

    def collect(self) -> list[Sequence[Sequence[float]]]:
        """Waits for the queued steps, and returns the sums of those that were applied."""
        applied = int(self._device.to_host(self._progress)[0])
        history = self._device.to_host(self._history[:applied]).tolist()
        self._progress.fill(0)
        self._count(applied)
        return list(history)

    def _judge(self, gradient: Array, totals: Array) -> None:
        clip_norm = np.float64(self._model.clip_norm or 0)
        self._launch("judge", gradient, clip_norm, self._partial, self._progress, totals, self._history)

    def _update(self, gradient: Array, coefficients: Array) -> None:
        weights, state = self._version.weights, self._version.state
        self._launch("update", self._progress, coefficients, gradient, weights, state, weights.size)

    def _launch(self, kernel: str, *arguments: Any) -> None:
        self._kernels.get(kernel)((len(self._tiles),), (BLOCK,), (self._tiles, *arguments))

    def _count(self, applied: int) -> None:
        pairs = zip(self._model.tensors, self._version.counts, strict=True)
        self._version.counts = [count + applied * (tensor.kind == "param") for tensor, count in pairs]
        self._queued = 0
