"""The sum of an evaluation's parts, which the coordinator and the workers take in the same order."""

from collections.abc import Mapping


def add_up(sums: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
    """Returns the totals of an evaluation's figures. Parts are added in the order of their numbers."""
    totals: dict[str, float] = {}
    for _, own in sorted(sums.items()):
        for name, value in own.items():
            totals[name] = totals.get(name, 0) + value
    return totals
