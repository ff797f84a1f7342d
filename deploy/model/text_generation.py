"""`ps-model predict` for a character model: it goes on from a prompt."""

import codecs
import itertools
import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pscluster.common.errors import InputError
from pscluster.deploy.model.outputs import check_spared, replacing
from pscluster.deploy.model.predicting import logits_layer
from pscluster.deploy.model.scoring import Where, make_task, open_scorer
from pscluster.deploy.model.subject import Subject
from pscluster.deploy.status.progress import plain
from pscluster.worker.data.samples.form import DATA, TEST, Form
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.tools.one_set import class_names, training_info
from pscluster.worker.tools.sampling import sample

LENGTH = 500


class Wish(NamedTuple):
    prompt: str | None
    length: int | None
    temperature: float | None
    seed: int | None
    output: Path | None
    as_json: bool


def check_writes(subject: Subject) -> None:
    if not (subject.model and subject.spec.data and subject.spec.data.train.window):
        raise InputError("name the samples with --input FILE; only a model of text can do without")


def write_text(subject: Subject, wish: Wish, where: Where) -> None:
    """The text is the prompt and what follows it."""
    assert subject.spec.data
    temperature = 1.0 if wish.temperature is None else wish.temperature
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature {temperature}: give 0 or more, such as 0.8")
    if wish.output and wish.output.suffix.lower() == ".npy":
        raise InputError(f"--output {wish.output}: without --input the result is text; name a .txt file")
    if wish.output:
        check_spared(wish.output, subject, [])
    info = training_info(subject.spec.data, subject.stored_data())
    graph, vocabulary = subject.graph(info.inputs if info else None), class_names(subject.spec.data, info)
    layer, window = logits_layer(graph, graph.outputs[0]), graph.phases[TEST].inputs[DATA].shape[0]
    shape = graph.phases[TEST].shapes[layer]
    if len(shape) != 2 or shape[0] != window or shape[1] < len(vocabulary):
        raise InputError(
            f"to draw text, {layer} must score the {len(vocabulary)} characters at each of the {window} "
            f"steps, but gives {describe(shape)}; name another layer in model.outputs"
        )
    encoding = "latin-1" if subject.spec.data.train.encoding == "bytes" else None
    prompt = (wish.prompt or "").replace("\r\n", "\n")
    symbols = prompt.encode(errors="surrogateescape").decode(encoding) if encoding else prompt
    numbers = {character: number for number, character in enumerate(vocabulary)}
    if unknown := [character for character in dict.fromkeys(symbols) if character not in numbers]:
        raise InputError(
            f"--prompt has {', '.join(map(repr, unknown[:10]))}, which the training text lacks; remove it"
        )
    task = make_task(subject, graph, {DATA: Form((window,), np.int64)}, TEST, (layer,), 1)
    scorer = open_scorer(subject, task, subject.trained(graph, TEST, [layer]), where)
    start = [numbers[character] for character in symbols] or [numbers.get("\n", 0)]
    seed = subject.spec.train.seed if wish.seed is None else wish.seed
    drawn = sample(scorer, task, start, len(vocabulary), temperature, seed)
    characters = (
        vocabulary[n] for n in itertools.islice(drawn, LENGTH if wish.length is None else wish.length)
    )
    pieces = itertools.chain(symbols, characters)
    if encoding:
        pieces = itertools.chain(
            codecs.iterdecode((piece.encode(encoding) for piece in pieces), "utf-8", "replace")
        )
    if not (wish.output or wish.as_json):
        for piece in pieces:
            print(plain(piece), end="", flush=sys.stdout.isatty())
        return print()
    text = "".join(pieces)
    if wish.output:
        with replacing(wish.output) as part:
            part.write_text(text, encoding="utf-8")
    print(
        json.dumps({"prompt": prompt, "seed": seed, "text": text}) if wish.as_json else f"wrote {wish.output}"
    )
