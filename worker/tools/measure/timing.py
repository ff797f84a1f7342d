"""`ps-model time`: times each layer, the pass and the step, and prints the lines of `caffe time`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.program import OpGroup
from pscluster.worker.tools.measure.footprint import Workload
from pscluster.worker.tools.measure.rehearsal import Rehearsal, short_of_memory
from pscluster.worker.tools.measure.workload import ChosenDevice
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.terminal import plain

GRAPH_SECONDS, MAX_REPEATS = 1e-3, 32
"""A GPU repeats an operation within one graph for about so long, so that the launch hardly counts."""
QUEUED_STEPS = 256


class LayerTime(NamedTuple):
    name: str
    forward: float
    backward: float
    """Both times are in seconds, for one pass."""
    note: str


class Stopwatch:
    """Times a rehearsal's operations for `ps-model time`, and owns the sums of those times.

    Making one runs an untimed pass, which compiles kernels and chooses the convolutions' plans.
    """

    def __init__(self, rehearsal: Rehearsal, phase: str) -> None:
        self._rehearsal, self._phase, self._device = rehearsal, phase, rehearsal.device
        self._samples = rehearsal.held(phase, rehearsal.work.pass_size(phase))
        with self._device.tuning():
            self._program = rehearsal.run(phase, self._samples)
        totals = rehearsal.net.take_totals(phase)
        self.loss = totals.get("loss", 0.0) / (totals.get("loss count") or len(self._samples.rows))
        self._control = tuple(self._device.to_host(value) for value in self._program.control.fields.values())
        self._ops = self._program.ops()
        self._segments = [OpGroup(self._program, [op]) for op in self._ops]
        self._seconds: dict[tuple[str, bool], float] = defaultdict(float)
        self._rounds = 0
        if rehearsal.work.gpu:
            self._round()  # The first run of a segment records it.
            repeats = [min(MAX_REPEATS, int(GRAPH_SECONDS / max(seconds, 1e-6))) for seconds in self._round()]
            pairs = zip(self._ops, repeats, strict=True)
            self._segments = [OpGroup(self._program, [op] * max(1, count)) for op, count in pairs]
        self._round()

    def _round(self) -> list[float]:
        """Returns each operation's seconds. They must run in order, since they reuse each other's memory."""
        for _ in self._segments[0].ops:  # The first operation fetches the control values.
            self._program.control.send(self._control)
        readings = []
        for segment in self._segments:
            stop = self._device.timer()
            segment.run()
            readings.append(stop())
        return [read() / len(segment.ops) for read, segment in zip(readings, self._segments, strict=True)]

    def iterations(self, count: int) -> Iterator[float]:
        """Times `count` passes, and yields for each the sum of its layers' seconds."""
        for _ in range(count):
            times = self._round()
            for op, seconds in zip(self._ops, times, strict=True):
                self._seconds[op.layer, op.forward or self._phase != TRAIN] += seconds
            self._rounds += 1
            yield sum(times)

    def layers(self) -> list[LayerTime]:
        """Returns the mean times of the phase's inputs and layers, in their order."""
        work, rounds = self._rehearsal.work, self._rounds
        schedule, nodes = work.schedule(self._phase), work.graph.phases[self._phase].nodes
        notes = dict.fromkeys((node.layer.name for node in nodes), "is not needed for this pass")
        for stage in schedule.stages:
            both = stage.scores and schedule.training
            notes[stage.layer.name] = "is worked out with its gradient, and timed as backward" if both else ""
            if stage.relu:
                notes[stage.output] = f"is fused into {stage.layer.name}, and timed with it"
        return [
            LayerTime(name, self._seconds[name, True] / rounds, self._seconds[name, False] / rounds, note)
            for name, note in (dict.fromkeys(schedule.loads, "") | notes).items()
        ]

    def whole_pass(self, count: int) -> float:
        return self._by_the_clock(lambda: self._rehearsal.run(self._phase, self._samples), count)

    def whole_step(self, count: int) -> float:
        return self._by_the_clock(lambda: self._rehearsal.step(self._samples), count)

    def _by_the_clock(self, work: Callable[[], object], count: int) -> float:
        for _ in range(2 if self._rehearsal.work.gpu else 1):
            work()
        self._rehearsal.settle()
        began = time.perf_counter()
        for done in range(1, count + 1):
            work()
            if done % QUEUED_STEPS == 0 or done == count:
                self._rehearsal.settle()
        return (time.perf_counter() - began) / count


def _as_in_caffe(layers: list[LayerTime], names: list[str], work: Workload) -> list[LayerTime]:
    """Returns the rows that `caffe time` would have.

    The inputs' time goes to Caffe's first layer, and its layers that cost nothing here get a row too.
    """
    inputs = next(work.graph.phases[phase].inputs for phase in work.sources)
    rows = [layer for layer in layers if layer.name not in inputs]
    for before, name in zip([None, *names], names, strict=False):
        known = [row.name for row in rows]
        if name not in known:
            loading = sum(layer.forward for layer in layers if layer.name in inputs and before is None)
            rows.insert(known.index(before) + 1 if before else 0, LayerTime(name, loading, 0.0, ""))
    return rows


def time_model(
    opened: OpenedModel, work: Workload, place: ChosenDevice, iterations: int, *, quiet: bool
) -> dict[str, Any]:
    def say(text: str) -> None:
        if not quiet:
            print(plain(text), flush=True)

    phase, device = next(iter(work.sources)), open_device(place.device, place.threads)
    say(f"Use GPU with device ID {place.device.removeprefix('cuda:')}" if work.gpu else "Use CPU.")
    with short_of_memory("give a smaller --batch; `ps-model memory` finds the largest"):
        rehearsal = Rehearsal(work, device)
        rehearsal.load(opened.any_values(work.graph))
        say("Performing Forward")
        watch = Stopwatch(rehearsal, phase)
        say(f"Initial loss: {watch.loss:g}")
        if work.trains:
            say("Performing Backward")
        say(f"*** Benchmark begins ***\nTesting for {iterations} iterations.")
        for number, seconds in enumerate(watch.iterations(iterations), 1):
            say(f"Iteration: {number} forward-backward time: {1e3 * seconds:g} ms.")
        layers = watch.layers()
        if opened.job.tops:
            layers = _as_in_caffe(layers, [row.layer for row in opened.job.tops(phase, None)], work)
        say("Average time per layer: ")
        for layer in layers:
            say(f"{layer.name:>10}\tforward: {1e3 * layer.forward:g} ms.")
            say(f"{layer.name:>10}\tbackward: {1e3 * layer.backward:g} ms.")
        forward, backward = 1e3 * sum(t.forward for t in layers), 1e3 * sum(t.backward for t in layers)
        say(f"Average Forward pass: {forward:g} ms.\nAverage Backward pass: {backward:g} ms.")
        say(f"Average Forward-Backward: {forward + backward:g} ms.")
        say(f"Total Time: {(forward + backward) * iterations:g} ms.\n*** Benchmark ends ***")
        for layer in layers:
            if layer.note:
                say(f"{layer.name} {layer.note}.")
        n, whole = work.pass_size(phase), 1e3 * watch.whole_pass(iterations)
        say(f"Whole pass: {whole:g} ms for {n:,} samples, {1e3 * n / whole:,.0f} a second.")
        step = 1e3 * watch.whole_step(iterations) if work.trains else None
    if step:
        rate = 1e3 * work.share / step
        say(f"Whole step, with the update: {step:g} ms for {work.share:,} samples, {rate:,.0f} a second.")
    return {
        "phase": phase,
        "device": place.device,
        "threads": place.threads,
        "batch": n,
        "iterations": iterations,
        "forward_ms": forward,
        "backward_ms": backward,
        "pass_ms": whole,
        "step_ms": step,
        "layers": [
            {"name": t.name, "forward_ms": 1e3 * t.forward, "backward_ms": 1e3 * t.backward, "note": t.note}
            for t in layers
        ],
    }
