"""`ps-model time`, with the lines of `caffe time`."""

from typing import Any

from pscluster.worker.engine.devices import open_device
from pscluster.worker.tools.measure.footprint import Workload
from pscluster.worker.tools.measure.rehearsal import Rehearsal, short_of_memory
from pscluster.worker.tools.measure.stopwatch import LayerTime, Stopwatch
from pscluster.worker.tools.measure.workload import ChosenDevice
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.terminal import plain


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
