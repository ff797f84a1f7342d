"""The core's messages give cures in terms of `join` and `job.step`, which a framework's user never writes."""

import re
from collections.abc import Mapping

_FOR_ALL = {
    r"[Pp]ass job.batches\(\.\.\., pieces=1\) and name it in join.*?;": "the job cannot train this model;",
    r"If it is a mean over the samples, pass join.*? If not, pass": "Pass",
    r"Pass job.batches\(\.\.\., pieces=1\)": "Run with --set train.pieces=1",
    r"pass job.batches\(\.\.\., pieces=1\)": "run with --set train.pieces=1",
    r"(a job trains one model), so a second join.*": r"\1; start a job for each fold or trial",
    r"(own copy on its own samples\.).*": r"\1 Give the framework that optimiser, or its parameter groups",
    r"Save with job.save.*": "Let only the main process run those lines",
    r"job.steps_done and on the figures of job.evaluate": "counts of steps and on an evaluation",
    r", or with join\(\.\.\., clip_norm=\.\.\.\)": "",
    r"`if job.is_chief`": "a test for the main process",
    r"job.step\(\)": "the optimiser's step",
    r"\bjoin\(\)": "the training's start",
}
EDITED_GRADIENT = r"(was edited after backward\(\), when it was of only a part of the batch\.).*"
"""Each framework has a place of its own for such edits."""


def reworded(text: str, own: Mapping[str, str]) -> str:
    """`own` maps patterns to what one framework says in their place. They go before those for all."""
    for pattern, cure in (*own.items(), *_FOR_ALL.items()):
        text = re.sub(pattern, cure, text)
    return text
