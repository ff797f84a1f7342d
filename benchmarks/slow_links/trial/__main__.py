"""Runs the trials of a plan, and prints each line again with what it gave.

python -m benchmarks.slow_links.trial PLAN [--processes N] [--seconds S]

A line names a task and its settings: `small workers=4 steps=2400 seed=0 period=8 codec=int4`. Whatever
follows `->` is ignored, so the output is a plan too. On a GPU the lines of one paragraph run at once, and
must agree in their task, workers, steps and seed. `--processes` runs line by line on the CPU.
"""

import argparse
import functools
import multiprocessing
import time
from pathlib import Path

import torch
import yaml

from benchmarks.slow_links import task
from benchmarks.slow_links.trial import models
from benchmarks.slow_links.trial.outer import Method
from benchmarks.slow_links.trial.simulation import Simulation

SHARED = {"workers": task.WORKERS, "steps": task.STEPS, "seed": 0}
named = functools.cache(models.named)


def paragraphs(text):
    for paragraph in text.split("\n\n"):
        lines = [line.partition("->")[0].strip() for line in paragraph.splitlines() if line[:1] != "#"]
        if lines:
            yield lines


def parsed(line):
    name, *words = line.split()
    settings = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in words)}
    return (name, *(settings.pop(key, default) for key, default in SHARED.items())), Method(**settings)


def run(lines, device="cpu"):
    began = time.monotonic()
    shared, methods = zip(*map(parsed, lines), strict=True)
    [(name, workers, steps, seed)] = set(shared)
    simulation = Simulation(named(name), len(lines), workers, steps, device)
    results = simulation.run(methods, seed, steps // {"full": 24, "small": 12}.get(name, 4))
    shown = [
        f"{line} -> {r['loss']:.4f} {r['accuracy']:.2%} anchor {' '.join(f'{c:.3f}' for c in r['curve'])}"
        for line, r in zip(lines, results, strict=True)
    ]
    return "\n".join(shown + [f"# {time.monotonic() - began:.1f} s\n"] * (device == "cuda"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("plan", type=Path)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin nothing after this")
    options = parser.parse_args()
    deadline, groups = time.monotonic() + options.seconds, list(paragraphs(options.plan.read_text()))
    torch.set_num_threads(1)
    if options.processes:
        with multiprocessing.get_context("fork").Pool(options.processes) as pool:
            for result in pool.imap_unordered(run, [[line] for lines in groups for line in lines]):
                print(result, flush=True)
                if time.monotonic() > deadline:
                    return
    else:
        for lines in groups:
            if time.monotonic() < deadline:
                print(run(lines, "cuda" if torch.cuda.is_available() else "cpu"), flush=True)


if __name__ == "__main__":
    main()
