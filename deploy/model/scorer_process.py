"""A scoring process. It needs no file on its host, and ends when its input does, or stays silent."""

import contextlib
import os
import queue
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.spec.model import ModelSpec
from pscluster.deploy.framing import frame, listen, write_all
from pscluster.deploy.model import scorer_messages as messages
from pscluster.deploy.model.scorer_messages import Batch, Done, Packed, ScorerBeat, Setup, Weights
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.engine.graph.plugins import load_plugins
from pscluster.worker.tools.predict.scorer import Scorer, Task

FIRST_WORD_SECONDS = 120.0


def _speak(output: int, reports: "queue.SimpleQueue[messages.Report]") -> None:
    """Sends the reports, and heartbeats between them, until it has sent a failure."""
    report: messages.Report = ScorerBeat()
    with contextlib.suppress(OSError):
        while not isinstance(report, messages.Failed):
            try:
                report = reports.get(timeout=messages.BEAT_SECONDS)
            except queue.Empty:
                report = ScorerBeat()
            write_all(output, frame(report))


def _open(setup: Setup) -> Scorer:
    for source in setup.plugins:
        with tempfile.TemporaryDirectory(prefix="pscluster-plugin-") as folder:
            (path := Path(folder, "plugin.py")).write_bytes(source)
            load_plugins([str(path)])
    model, forms = ModelSpec.model_validate_json(setup.model), {k: f.form for k, f in setup.forms.items()}
    settings = setup.phase, setup.outputs, setup.batch, setup.seed, setup.precision
    task = Task(model, build_graph(model, setup.inputs), forms, *settings)
    return Scorer(task, open_device(setup.device, setup.threads))


def _score(scorer: Scorer, batch: Batch) -> Done:
    def read(_: object, out: Mapping[str, NDArray[Any]]) -> None:
        for name, array in out.items():
            array[...] = batch.inputs[name].array

    count = next(iter(batch.inputs.values())).shape[0]
    outputs, totals = scorer.run(scorer.stage(read, np.arange(count)), batch.first)
    return Done(batch.first, {name: Packed.of(array) for name, array in outputs.items()}, totals)


def main() -> None:
    output = os.dup(1)
    os.dup2(2, 1)  # A library's or a plugin's print must not get among the frames.
    orders: queue.SimpleQueue[messages.Order] = queue.SimpleQueue()
    reports: queue.SimpleQueue[messages.Report] = queue.SimpleQueue()
    listen(messages.Order, orders.put, FIRST_WORD_SECONDS)
    speaker = threading.Thread(target=_speak, args=(output, reports), daemon=True)
    speaker.start()
    try:
        while True:
            match orders.get():  # `listen` keeps the deadline.
                case Setup() as setup:
                    scorer = _open(setup)
                case Weights(start, values, last):
                    scorer.load(start, values.array)
                    if last:
                        reports.put(messages.ScorerReady())
                case Batch() as batch:
                    reports.put(_score(scorer, batch))
    except Exception as error:
        worded = isinstance(error, InputError | JobFailed)
        reports.put(messages.Failed(str(error) if worded else f"{type(error).__name__}: {error}"))
    speaker.join(FIRST_WORD_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
