"""What a long curve keeps."""

import itertools
import math
import random

import pytest

from pscluster.psserver.monitor.curves import MAX_POINTS, Curves, LossMean


def values_of(points, name):
    return {point["step"]: point[name] for point in points if name in point}


@pytest.mark.parametrize("seed", range(3))
def test_each_name_keeps_its_extremes_and_its_gaps_at_their_own_steps(seed):
    chance, curves, logged, step = random.Random(seed), Curves(), {}, 0
    rates = {"often": 1, "half": 0.5, "seldom": 0.001}
    for _ in range(20_000):
        step += chance.choice([1, 1, 7])
        if chance.random() < 0.0002:
            step -= min(step - 1, chance.randrange(3000))
            curves.roll_back(step - 1)
            logged = {earlier: point for earlier, point in logged.items() if earlier < step}
        names = [name for name, rate in rates.items() if chance.random() < rate]
        logged[step] = {name: None if chance.random() < 0.0005 else chance.gauss(0, 1) for name in names}
        curves.add(logged[step] | {"step": step})
    stretch = step / 150
    for name in rates:
        kept = values_of(curves.tests, name)
        given = {step: point[name] for step, point in logged.items() if name in point}
        assert kept.items() <= given.items() and len(kept) <= MAX_POINTS
        assert [*kept] == sorted(kept) and max(kept) == max(given)
        for choose in (min, max):
            assert choose(filter(None, kept.values())) == choose(filter(None, given.values()))
        gaps = [step for step, value in kept.items() if value is None]
        for step, value in given.items():
            if value is None:
                assert any(abs(gap - step) < stretch for gap in gaps)
    steps = [0, *values_of(curves.tests, "often")]
    assert max(b - a for a, b in itertools.pairwise(steps)) < stretch


def test_the_training_curve_keeps_one_steps_spike_a_gap_and_a_stall():
    odd = {3001: {"step_loss_max": 50.0}, 5002: {"step_loss_min": -1.0}, 7003: {"loss": None}}
    odd[9004] = {"samples_per_second": 0.1}
    chance, curves = random.Random(0), Curves()
    for step in range(1, 20_001):
        point = {"step": step, "loss": 1 + chance.random(), "samples_per_second": 5 + chance.random()}
        curves.add(point | {"step_loss_min": chance.random(), "step_loss_max": 3.0} | odd.get(step, {}))
        assert len(curves.train) <= MAX_POINTS
    assert {*odd, 20_000} <= values_of(curves.train, "loss").keys()


def test_a_mean_of_several_steps_has_their_finite_extremes():
    mean = LossMean()
    mean.add(8.0, 4)
    mean.add(0.0, 0)
    assert mean.values() == {"loss": 2}
    mean.add(120.0, 12)
    assert mean.values() == {"loss": 8, "step_loss_min": 2, "step_loss_max": 10}
    mean.add(math.inf, 4)
    assert mean.values() == {"loss": math.inf, "step_loss_min": 2, "step_loss_max": 10}
