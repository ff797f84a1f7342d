"""Draws text from a character model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.worker.tools.predict.scorer import Scorer, Task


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

    def read(_: object, out: Mapping[str, NDArray[Any]]) -> None:
        for array in out.values():
            array[0] = text + [0] * (window - len(text))

    while True:
        (steps,) = scorer.run(scorer.stage(read, np.arange(1)), 0).outputs.values()
        logits = steps[0, len(text) - 1, :choices].astype(np.float64)
        if temperature:  # The largest of the logits plus Gumbel noise is a draw from their softmax.
            logits += temperature * random.gumbel(size=choices)
        text = [*text, int(logits.argmax())][-window:]
        yield text[-1]
