"""Turns the sums that losses and metrics leave on the device into the figures that users see."""

import re
from collections.abc import Sequence
from typing import Any

from pscluster.worker.engine.layers.accuracy import Accuracy
from pscluster.worker.engine.layers.score import Score

Sums = Sequence[Sequence[float]]
"""For each score, the sum of its values and of its counts."""


def objective(scores: Sequence[Score[Any]], sums: Sums) -> float:
    """Returns what training minimises."""
    pairs = zip(scores, sums, strict=True)
    return sum(s.weight * s.multiplier * total / count for s, (total, count) in pairs if s.weight and count)


def totals_of(scores: Sequence[Score[Any]], sums: Sums, samples: int) -> dict[str, float]:
    """Returns numbers that workers can add up.

    A figure is its sum over "NAME count", or else over the samples.
    `loss` is the objective, and `accuracy` the first one of the best class, whatever their layers' names.
    """
    totals = {"samples": float(samples)}

    def put(name: str, total: float, count: float, positions: int) -> None:
        name = re.sub(r"[^\w./@-]", "_", name, flags=re.ASCII)[:64]
        if name not in totals:
            totals[name] = total / positions
            if getattr(score, "ignore", None) is not None:
                totals[f"{name} count"] = count / positions

    pairs = list(zip(scores, sums, strict=True))
    losses = [pair for pair in pairs if pair[0].weight]
    best = [pair for pair in pairs if isinstance(pair[0], Accuracy) and pair[0].options.top_k == 1]
    if len(losses) > 1:
        totals["loss"] = samples * objective(scores, sums)
    named = [("loss", *losses[0], losses[0][0].weight)] if len(losses) == 1 else []
    named += [("accuracy", *pair, 1.0) for pair in best[:1]]
    shown = {score.name for _, score, _, weight in named if weight == 1}
    named += [(score.name, score, own, 1.0) for score, own in pairs if score.name not in shown]
    for name, score, (total, count), weight in named:
        put(name, total * score.multiplier * weight, count, score.output_shape[0])
    return totals
