"""`ps-model predict` for a character model: it goes on from a prompt."""

import codecs
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.worker.data.one_set import class_names, training_info
from pscluster.worker.data.samples.form import DATA, TEST, Form
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.output_file import check_spared, replacing
from pscluster.worker.tools.predict.predicting import logits_layer
from pscluster.worker.tools.predict.scorer import Scorer, Task, make_task
from pscluster.worker.tools.terminal import plain

LENGTH = 500


class TextOptions(NamedTuple):
    prompt: str | None
    length: int | None
    temperature: float | None
    seed: int | None
    output: Path | None
    as_json: bool


def check_writes(opened: OpenedModel) -> None:
    if not (opened.model and opened.spec.data and opened.spec.data.train.window):
        raise InputError("name the samples with --input FILE; only a model of text can do without")


def write_text(
    opened: OpenedModel, options: TextOptions, open_scorer: Callable[[Task, Floats], Scorer]
) -> None:
    """Prints or writes the prompt, and the text that the model draws after it."""
    assert opened.spec.data
    temperature = 1.0 if options.temperature is None else options.temperature
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature {temperature}: give 0 or more, such as 0.8")
    if options.output and options.output.suffix.lower() == ".npy":
        raise InputError(f"--output {options.output}: without --input the result is text; name a .txt file")
    if options.output:
        check_spared(options.output, opened, [])
    info = training_info(opened.spec.data, opened.stored_data())
    graph, vocabulary = opened.graph(info.inputs if info else None), class_names(opened.spec.data, info)
    layer, window = logits_layer(graph, graph.outputs[0]), graph.phases[TEST].inputs[DATA].shape[0]
    shape = graph.phases[TEST].shapes[layer]
    if len(shape) != 2 or shape[0] != window or shape[1] < len(vocabulary):
        raise InputError(
            f"to draw text, {layer} must score the {len(vocabulary)} characters at each of the {window} "
            f"steps, but gives {describe(shape)}; name another layer in model.outputs"
        )
    encoding = "latin-1" if opened.spec.data.train.encoding == "bytes" else None
    prompt = (options.prompt or "").replace("\r\n", "\n")
    symbols = prompt.encode(errors="surrogateescape").decode(encoding) if encoding else prompt
    numbers = {character: number for number, character in enumerate(vocabulary)}
    if unknown := [character for character in dict.fromkeys(symbols) if character not in numbers]:
        raise InputError(
            f"--prompt has {', '.join(map(repr, unknown[:10]))}, which the training text lacks; remove it"
        )
    task = make_task(opened.spec, graph, {DATA: Form((window,), np.int64)}, TEST, (layer,), 1)
    scorer = open_scorer(task, opened.trained(graph, TEST, [layer]))
    start = [numbers[character] for character in symbols] or [numbers.get("\n", 0)]
    seed = opened.spec.train.seed if options.seed is None else options.seed
    drawn = sample(scorer, task, start, len(vocabulary), temperature, seed)
    length = LENGTH if options.length is None else options.length
    pieces: Iterator[str] = itertools.chain(symbols, (vocabulary[n] for n in itertools.islice(drawn, length)))
    if encoding:
        pieces = codecs.iterdecode((piece.encode(encoding) for piece in pieces), "utf-8", "replace")
    if not (options.output or options.as_json):
        for piece in pieces:
            print(plain(piece), end="", flush=sys.stdout.isatty())
        return print()
    text = "".join(pieces)
    if options.output:
        with replacing(options.output) as part:
            part.write_text(text, encoding="utf-8")
    found = {"prompt": prompt, "seed": seed, "text": text}
    print(json.dumps(found) if options.as_json else f"wrote {options.output}")


def sample(
    scorer: Scorer, task: Task, prompt: Sequence[int], choices: int, temperature: float, seed: int
) -> Iterator[int]:
    """Yields the characters that follow `prompt`, without end. At temperature 0 each is the likeliest.

    The net sees the last window of the text, from a zero state, just as in training. Its output must hold
    each step's logits, and must not look at later steps.
    """
    (form,) = task.forms.values()
    window, random = form.stored[0], np.random.default_rng(seed)
    text = list(prompt[-window:])

    def read(_: object, out: Mapping[str, Any]) -> None:
        for array in out.values():
            array[0] = text + [0] * (window - len(text))

    while True:
        (steps,) = scorer.run(scorer.stage(read, np.arange(1)), 0).outputs.values()
        logits = steps[0, len(text) - 1, :choices].astype(np.float64)
        if temperature:  # The largest of the logits plus Gumbel noise is a draw from their softmax.
            logits += temperature * random.gumbel(size=choices)
        text = [*text, int(logits.argmax())][-window:]
        yield text[-1]
