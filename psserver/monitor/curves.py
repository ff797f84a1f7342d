"""A run's curves: how steps become points, and how a long curve is thinned without losing its extremes.

A point is a record with a `step`, a `time` and some named values, of which None is one that was not finite.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

MAX_POINTS = 2000
"""The most values that a curve keeps of one name."""
_FRESH_POINTS = 500
"""So many points are added between two thinnings, which leave room for them."""
_PLACE = ("step", "time")
CLOCKS = "worker clocks"
"""The field that has those, in a training point now and then. No script can log a figure of this name."""

Record = dict[str, Any]


class LossMean:
    """Gathers the losses of the steps that will make one point of the training curve."""

    def __init__(self) -> None:
        self.weight = self._total = 0.0
        self._steps, self._low, self._high = 0, math.inf, -math.inf

    def add(self, total: float, weight: float) -> None:
        """Takes one step, whose loss is `total / weight`."""
        if weight:
            self._total, self.weight, self._steps = self._total + total, self.weight + weight, self._steps + 1
            if math.isfinite(loss := total / weight):
                self._low, self._high = min(self._low, loss), max(self._high, loss)

    def values(self) -> Record:
        """Returns the mean; and for several steps also their extremes, since a mean hides a spike."""
        mean = {"loss": self._total / self.weight}
        if self._steps == 1 or self._low > self._high:
            return mean
        return mean | {"step_loss_min": self._low, "step_loss_max": self._high}


def add_point(train: list[Record], tests: list[Record], point: Record) -> bool:
    """Adds a point to its curve, and returns whether it replaced others.

    A step that is done again replaces its earlier attempt and all after it.
    """
    curve, step = train if "loss" in point else tests, point["step"]
    again = bool(curve) and curve[-1]["step"] >= step
    if again:
        tests[:] = [test for test in tests if test["step"] <= step]
        curve[:] = [earlier for earlier in curve if earlier["step"] < step]
    curve.append(point)
    return again


def is_point(record: Record) -> bool:
    """Returns whether a line of metrics.jsonl is sound."""
    step = record.get("step")
    numbers = all(type(value) in (int, float, NoneType) or name == CLOCKS for name, value in record.items())
    return numbers and type(step) is int and 0 <= step < 2**53


def _telling(values: dict[int, float | None]) -> set[int]:
    """Returns the places of the lowest value, the highest, the last, and the first that is not finite."""
    finite = {place: value for place, value in values.items() if value is not None}
    extremes = (choose(finite, key=finite.__getitem__) for choose in (min, max) if finite)
    return {max(values), *extremes, *sorted(values.keys() - finite.keys())[:1]}


def _thin_tests(points: list[Record]) -> list[Record]:
    """Keeps up to four values of each name, since a script may log each at steps of its own."""
    kept: dict[int, set[str]] = {}
    for name in {name for point in points for name in point}.difference(_PLACE):
        for place in _telling({place: point[name] for place, point in enumerate(points) if name in point}):
            kept.setdefault(place, set(_PLACE)).add(name)
    return [
        point if point.keys() <= names else {name: point[name] for name in point if name in names}
        for point, names in ((points[place], kept[place]) for place in sorted(kept))
    ]


def _thin_train(points: list[Record]) -> list[Record]:
    """Keeps up to six whole points: those with the extremes of one step's loss, and of the speed."""
    losses: dict[int, float | None] = {}
    for place, point in enumerate(points):  # Each point has three places, of which its mean is the last.
        for offset, name in enumerate(("step_loss_min", "step_loss_max", "loss")):
            losses[3 * place + offset] = point.get(name, point["loss"])
    speeds = {place: point.get("samples_per_second") or 0 for place, point in enumerate(points)}
    return [points[place] for place in sorted({place // 3 for place in _telling(losses)} | _telling(speeds))]


class _Curve:
    """Cuts a long curve into equal stretches of steps, and keeps the telling points of each."""

    def __init__(self, thin: Callable[[list[Record]], list[Record]], most_kept: int) -> None:
        self.points: list[Record] = []
        self._thin, self._stretches = thin, (MAX_POINTS - _FRESH_POINTS) // most_kept
        self._fresh = self._stretch = 0
        self.thinned_to = 0
        """The step below which the stretches have been thinned already."""

    def thin_if_due(self) -> None:
        """Counts one more point."""
        points, self._fresh = self.points, self._fresh + 1
        if self._fresh < _FRESH_POINTS or len(points) <= MAX_POINTS:
            return
        last = points[-1]["step"]
        stretch = 2 ** (last // self._stretches).bit_length()  # Earlier stretches nest in it.
        since = self.thinned_to // stretch * stretch if stretch == self._stretch else 0
        first = bisect.bisect_left(points, since, key=lambda point: point["step"])
        stretches = itertools.groupby(points[first:], lambda point: point["step"] // stretch)
        points[first:] = [point for _, within in stretches for point in self._thin([*within])]
        self._fresh, self._stretch, self.thinned_to = 0, stretch, last


class Curves:
    """Owns the training curve, and the curve of tests and of what a script logs. Both stay bounded.

    Every value that is kept stands at its own step. Points are never edited, so other threads may hold them.
    """

    def __init__(self, points: Iterable[Record] = ()) -> None:
        self._curves = _Curve(_thin_train, 6), _Curve(_thin_tests, 4)
        self.train, self.tests = (curve.points for curve in self._curves)
        self._is_share: dict[str, bool] = {}
        for point in points:
            self.add(point)

    def add(self, point: Record) -> None:
        if CLOCKS in point:
            point = {name: value for name, value in point.items() if name != CLOCKS}
        for name, value in point.items():
            if "accuracy" in name.lower():
                self._is_share[name] = (value is None or 0 <= value <= 1) and self._is_share.get(name, True)
        if add_point(self.train, self.tests, point):
            self._reopen(point["step"])
        self._curves[0 if "loss" in point else 1].thin_if_due()

    def roll_back(self, step: int) -> None:
        for curve in self._curves:
            curve.points[:] = [point for point in curve.points if point["step"] <= step]
        self._reopen(step)

    def _reopen(self, step: int) -> None:
        for curve in self._curves:
            curve.thinned_to = min(curve.thinned_to, step)

    @property
    def percentages(self) -> list[str]:
        """The names that are shown as percentages: accuracies that have always lain between 0 and 1."""
        return sorted(name for name, is_share in self._is_share.items() if is_share)

    @property
    def newest(self) -> Record:
        """The newest value of each name, as the status and the result have them."""
        newest = {"train_loss": self.train[-1]["loss"]} if self.train else {}
        for point in self.tests:
            newest |= point
        return {name: value for name, value in newest.items() if name not in _PLACE}
