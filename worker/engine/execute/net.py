"""Runs a graph on a device."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.worker.data.samples.form import TEST, TRAIN
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.seeds import derive_key
from pscluster.worker.engine.base.shapes import Array, logical
from pscluster.worker.engine.execute.feed import Samples, Staging
from pscluster.worker.engine.execute.figures import totals_of
from pscluster.worker.engine.execute.memory import MemoryPlan
from pscluster.worker.engine.execute.program import Binding, OpGroup, Program, Tail
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.stages import Precision, Schedule

MAX_PROGRAMS = 32

Given = Samples | Mapping[str, NDArray[Any]]
"""Rows of a feed; or host arrays by input, which are used as they are and may be overwritten at once."""


class Position(NamedTuple):
    """Where a pass stands in the job."""

    step: int = 0
    first: int = 0
    """Its first sample's place in the step's global batch. Random draws depend only on this and `step`."""
    scale: float = 1.0
    """Multiplies the gradient of the samples' summed loss."""
    counted: Mapping[str, float] = {}
    """For each loss whose counts vary, the share of the global batch's labels that count."""


class Pass:
    """A pass that has yet to run to its end. Until it is finished or dropped, no other may begin."""

    def __init__(self, segments: list[OpGroup], samples: Samples, control: tuple[Any, ...]) -> None:
        self.segments, self._samples, self._control = segments, samples, control
        self.program = segments[0].program
        self._done = 0
        self._on_finish: list[Callable[[], None]] = []

    def when_finished(self, callback: Callable[[], None]) -> None:
        self._on_finish.append(callback)

    def run_forward(self, has: Callable[[Sequence[int]], bool]) -> None:
        """Runs forward for as long as `has` says that the tensors that it needs next have arrived."""
        while (segment := self.segments[self._done]).forward and has(segment.reads):
            self._advance()

    def finish(self, ready: Callable[[Sequence[int]], None] | None = None) -> None:
        """Runs the rest. `ready` hears of tensors whose gradient is queued, and which are not read again."""
        for segment in self.segments[self._done :]:
            self._advance()
            if ready and segment.finishes:
                ready(segment.finishes)
        for callback in self._on_finish:
            callback()

    def drop(self) -> None:
        self._samples.release()

    def _advance(self) -> None:
        samples, begins = self._samples, not self._done
        if begins:
            self.program.device.follow(samples.arrival)
            self.program.control.send(self._control)
        self.segments[self._done].run()
        self._done += 1
        if begins and samples.on_release:
            samples.release(self.program.device.mark())


class Net:
    """Runs a graph's passes for a trainer or a tool. It owns the activations, and nothing else.

    `params` and `grads` are the caller's: C-contiguous device arrays, one for each of `graph.tensors`.
    Parameters are never written. Work is planned for each such list, so keep the lists from step to step.
    A diverging model gives infinities and NaN without a warning; finding them is left to the caller.
    """

    def __init__(self, graph: Graph, device: Device, seed: int, precision: Precision = "fp32") -> None:
        if precision == "bf16" and not device.has_bf16:
            raise InputError(f"{device.name} is too old for bf16; set train.precision to fp32")
        self.graph, self.device, self._seed, self._precision = graph, device, seed, precision
        device.activate()
        self._schedules: dict[Hashable, Schedule] = {}
        self._programs: OrderedDict[Hashable, list[OpGroup]] = OrderedDict()
        self._block: Array = device.xp.empty(0, np.uint8)
        self._stagings: dict[str, Staging] = {}
        self._samples: Counter[str] = Counter()
        sizes = {phase: len(self.schedule(phase).scores) for phase in graph.phases}
        self._totals = {phase: device.xp.zeros((size, 2), np.float64) for phase, size in sizes.items()}

    @property
    def buffer_bytes(self) -> int:
        """Device memory held for activations, their gradients and workspaces."""
        return int(self._block.nbytes)

    def schedule(self, phase: str, outputs: tuple[str, ...] = ()) -> Schedule:
        if (phase, outputs) not in self._schedules:
            gpu = self.device.name != "cpu"
            schedule = Schedule(self.graph, phase, gpu=gpu, precision=self._precision, outputs=outputs)
            self._schedules[phase, outputs] = schedule
        return self._schedules[phase, outputs]

    def begin(
        self,
        params: Sequence[Array],
        grads: Sequence[Array],
        given: Given,
        position: Position,
        *,
        accumulate: bool = False,
        split: bool = False,
        tail: tuple[Tail, tuple[Any, ...]] | None = None,
    ) -> Pass:
        """Begins a training pass, which writes its gradient to `grads` or adds it.

        A buffer's slot gets `scale` times the samples times its new value, so that passes and workers
        average it. With `split` it runs in segments. `tail` comes with the values of its fields.
        """
        samples = self._samples_of(given, TRAIN)
        binding = Binding(samples.feed, params, grads, self._totals[TRAIN], tail[0] if tail else None)
        segments = self._segments(self.schedule(TRAIN), binding, len(samples.rows), accumulate, split)
        own = self._pass(segments, samples, position, tail[1] if tail else ())
        own.when_finished(lambda: self._samples.update({TRAIN: len(samples.rows)}))
        return own

    def evaluate(self, params: Sequence[Array], given: Given, phase: str = TEST, first: int = 0) -> None:
        """Adds the samples to the phase's totals, in inference mode."""
        self._samples[phase] += self.infer(params, given, phase, (), first)[1]

    def predict(
        self, params: Sequence[Array], given: Given, outputs: Sequence[str] = (), first: int = 0
    ) -> dict[str, NDArray[np.float32]]:
        """Waits for the device, and returns the values of the graph's outputs or of other test layers."""
        program, _ = self.infer(params, given, TEST, tuple(outputs or self.graph.outputs), first)
        results = {name: self.device.to_host(value) for name, value in program.results.items()}
        return {name: np.ascontiguousarray(logical(value)) for name, value in results.items()}

    def take_totals(self, phase: str = TRAIN) -> dict[str, float]:
        """Returns the sums since the last call, as `figures.totals_of` gives them. Waits for the device."""
        sums = self.device.to_host(self._totals[phase]).tolist()
        self._totals[phase].fill(0)
        return totals_of(self.schedule(phase).scores, sums, self._samples.pop(phase, 0))

    def blank(self, n: int, phase: str = TRAIN) -> dict[str, NDArray[Any]]:
        """Returns samples of zeros, which suit any net."""
        forms = self.graph.phases[phase].plain_forms()
        return {name: np.zeros((n, *form.stored), form.dtype) for name, form in forms.items()}

    def forget(self) -> None:
        """Lets go of the arrays of earlier passes. Kernels and plans stay loaded."""
        self.device.synchronize()
        self._stagings.clear()
        self._programs.clear()

    def infer(
        self, params: Sequence[Array], given: Given, phase: str, outputs: tuple[str, ...], first: int
    ) -> tuple[Program, int]:
        """Queues a pass that scores, or that gives `outputs`. Returns its program and its samples."""
        samples, schedule = self._samples_of(given, phase), self.schedule(phase, outputs)
        binding = Binding(samples.feed, params, (), self._totals[phase], None)
        segments = self._segments(schedule, binding, len(samples.rows), False, False)
        self._pass(segments, samples, Position(first=first), ()).finish()
        return segments[0].program, len(samples.rows)

    def _pass(self, segments: list[OpGroup], samples: Samples, at: Position, more: tuple[Any, ...]) -> Pass:
        program = segments[0].program
        keys = [(derive_key(self._seed, name, at.step), at.first) for name in program.random]
        factors = [
            at.scale * s.weight * s.multiplier / s.output_shape[0] / (at.counted.get(s.name) or 1)
            for s in program.schedule.scores
        ]
        control = (samples.rows, [*keys, (0, 0)], [*factors, 0], at.scale * len(samples.rows), *more)
        return Pass(segments, samples, control)

    def _segments(
        self, schedule: Schedule, binding: Binding, n: int, accumulate: bool, split: bool
    ) -> list[OpGroup]:
        self.device.activate()
        key = (id(schedule), *map(id, binding), n, accumulate, split)  # A program keeps these alive.
        if key in self._programs:
            self._programs.move_to_end(key)
            return self._programs[key]
        plan = MemoryPlan(schedule, n, accumulate=accumulate)
        self.device.synchronize()
        if plan.nbytes > self._block.nbytes:
            self._programs.clear()
            self._block = self.device.xp.empty(0, np.uint8)
            self._block = self.device.allocate(plan.nbytes)
        while len(self._programs) >= MAX_PROGRAMS:
            self._programs.popitem(last=False)
        self._programs[key] = Program(self.device, plan, self._block, binding).segments(split)
        return self._programs[key]

    def _samples_of(self, given: Given, phase: str) -> Samples:
        if isinstance(given, Samples):
            return given
        inputs, n = self.graph.phases[phase].inputs, len(next(iter(given.values())))
        for name, array in given.items():
            if not n or len(array) != n or array.size != n * np.prod(inputs[name].shape):
                raise ValueError(
                    f"expected one or more samples of {name} {inputs[name].shape}, not {array.shape}"
                )
        staging = self._stagings.get(phase)
        if staging is None or staging.capacity < n or staging.forms.keys() != given.keys():
            forms = {k: form for k, form in self.graph.phases[phase].plain_forms().items() if k in given}
            staging = self._stagings[phase] = Staging(self.device, forms, n, slots=2)

        def read(_: object, out: Mapping[str, NDArray[Any]]) -> None:
            for name, array in out.items():
                array[...] = given[name].reshape(array.shape)

        return staging.load(read, np.arange(n))
