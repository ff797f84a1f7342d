"""A job's events in the words of Caffe's or SINGA's log."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.common.stored.runfolder import RunFolder
from pscluster.worker.engine.execute.figures import totals_of
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.layers.score import Score

Event = Mapping[str, Any]


def _number(value: float | None) -> str:
    return f"{math.nan if value is None else value:g}"


def _figure_of(scores: Sequence[Score[Any]], score: Score[Any]) -> str:
    """Returns the name under which the engine reports this score."""
    totals = totals_of(scores, [(float(other is score), 1.0) for other in scores], 1)
    own = [name for name, total in totals.items() if total and name != "samples" and " " not in name]
    return own[-1] if own else score.name


def _output(net: str, number: int, score: Score[Any], value: float | None) -> str:
    """Returns Caffe's line for one score. A `_` that the importer added to free the name is dropped."""
    line = f"    {net} net output #{number}: {score.name.rstrip('_')} = {_number(value)}"
    weighted = None if value is None else score.weight * value
    return f"{line} (* {score.weight:g} = {_number(weighted)} loss)" if score.weight else line


class LogFormat:
    """Words a job's events as Caffe or SINGA would, and owns that log's file. `Hooks` calls it."""

    def __init__(self, spec: JobSpec, graph: Graph, steps: int, folder: RunFolder) -> None:
        assert spec.train.display
        self._spec, self._options, self._graph, self._steps = spec, spec.train.display, graph, steps
        self._log = folder.logs / f"{self._options.style}.log"
        listed = [name for name in self._options.tests or () if name in graph.phases]
        self._tests = [name for name in dict.fromkeys([*listed, *graph.phases]) if name != "train"]

    def lines(self, event: Event) -> list[str]:
        """Returns an event's lines to show. They also go to a log, with the prefix that parsers want."""
        kind, caffe = event.get("kind"), self._options.style == "caffe"
        if kind == "display":
            lines = list(self._caffe_step(event) if caffe else self._singa_step(event))
        elif kind == "test":
            lines = list(self._caffe_test(event) if caffe else self._singa_test(event))
        else:
            lines = [event["text"]] if kind == "snapshot" else []
        logged = lines
        if caffe and kind == "start":
            logged = [f"Solving {self._spec.name}"]
        elif caffe and kind == "end" and event.get("state") == "finished":
            logged = ["Optimization Done."]
        if logged:
            at = event.get("time") or time.time()
            clock = f"{time.strftime('%m%d %H:%M:%S', time.localtime(at))}.{int(at % 1 * 1e6):06d}"
            with (
                contextlib.suppress(OSError),
                self._log.open("a", encoding="utf-8", errors="replace") as file,
            ):
                file.writelines(f"I{clock} {os.getpid():5d} pscluster:1] {line}\n" for line in logged)
        return lines or [event.get("text", "")]

    def _caffe_step(self, event: Event) -> Iterator[str]:
        step, every, seconds = event["step"], self._options.every, event["step_seconds"]
        pace = f"{1 / seconds if seconds else 0:g} iter/s, {seconds * every:g}s/{every} iters"
        yield f"Iteration {step} ({pace}), loss = {_number(event['loss'])}"
        if len(losses := self._graph.phases["train"].losses) == 1:  # Steps report only the weighted sum.
            last = event["last_loss"]
            yield _output("Train", 0, losses[0], last and last / losses[0].weight)
        yield f"Iteration {step}, lr = {learning_rate(self._spec.optimizer, step, self._steps):g}"

    def _tested(self, event: Event) -> Iterator[tuple[int, str, list[tuple[Score[Any], float | None]]]]:
        for number, phase in enumerate(self._tests):
            scores = self._graph.phases[phase].scores
            keys = [(score, f"{phase}_{_figure_of(scores, score)}") for score in scores]
            if found := [(score, event[key]) for score, key in keys if key in event]:
                yield number, phase, found

    def _caffe_test(self, event: Event) -> Iterator[str]:
        for number, phase, found in self._tested(event):
            yield f"Iteration {event['step']}, Testing net (#{number})"
            if self._options.test_loss:
                yield f"Test loss: {_number(event.get(f'{phase}_loss', 0))}"
            for index, (score, value) in enumerate(sorted(found, key=lambda pair: pair[0].name)):
                yield _output("Test", index, score, value)

    def _singa_step(self, event: Event) -> Iterator[str]:
        yield f"Train @ step {event['step'] // self._options.step_divisor}  Loss = {_number(event['loss'])}"

    def _singa_test(self, event: Event) -> Iterator[str]:
        for _, phase, found in self._tested(event):
            names = {score.name: "Loss" if score.is_loss else score.options.type for score, _ in found}
            figures = ", ".join(f"{names[score.name]} = {_number(value)}" for score, value in found)
            step = event["step"] // self._options.step_divisor
            yield f"{'Test' if phase == 'test' else 'Validation'} @ step {step}  {figures}"
