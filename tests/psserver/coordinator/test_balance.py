import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pscluster.common.protocol.messages import Ready, StepRecord
from pscluster.common.protocol.view import Seat, View
from pscluster.psserver.coordinator.balance import Balancer, apportion
from pscluster.psserver.coordinator.roster import RosterEntry
from tests.psserver.coordinator.rig import member

BATCH, EXCHANGE, FAST = 256, 0.003, 0.0008
"""With equal shares of four, a fast worker computes for about 50 ms."""


class Workers:
    """Workers whose time is `fixed` plus their share at their own pace, with noise and some hiccups."""

    def __init__(self, mode, paces, seed, noise=0.1, fixed=0.001, gpus=0, each=0.0):
        self.balancer, self.rng, self.noise, self.fixed = Balancer(mode), random.Random(seed), noise, fixed
        self.paces = {f"w{index}": pace for index, pace in enumerate(paces)}
        self.workers = [RosterEntry(member(name), 0, ready=Ready()) for name in self.paces]
        for entry in self.workers[:gpus]:
            entry.member = replace(entry.member, device="cuda:0")
        self.each = each
        self.now, self.history = 0.0, []
        self._adopt()

    def _adopt(self):
        self.shares = self.balancer.shares(self.workers, BATCH)
        assert sum(self.shares.values()) == BATCH
        self.history.append(list(self.shares.values()))
        shares = [(entry.member, self.shares[entry.member.id]) for entry in self.workers]
        seats = tuple(Seat(worker, 1, share) for worker, share in shares if share)
        self.view = View(len(self.history), seats, (), (), 1, "")
        self.balancer.restart(self.now)

    def _time(self, name):
        hiccup = 3 if self.rng.random() < 0.01 else 1
        return (
            (self.fixed + self.paces[name] * self.shares[name])
            * self.rng.lognormvariate(0, self.noise)
            * hiccup
        )

    def run(self, seconds):
        until, number = self.now + seconds, self.view.number
        while self.now < until:
            times = {name: self._time(name) for name, share in self.shares.items() if share}
            step = max(times.values()) + EXCHANGE + self.each * len(times)
            self.now += step
            for name, own in times.items():
                record = StepRecord(number, 0, self.shares[name], None, own, step - own, 0.0)
                self.balancer.observe(name, [record], number)
            if self.balancer.review(self.view, self.workers, BATCH, self.now):
                self._adopt()
                number = self.view.number
        return self

    def excess(self):
        """The step with these shares over the ideal one, both without noise."""
        ideal = BATCH / sum(1 / pace for pace in self.paces.values())
        actual = max(self.paces[name] * share for name, share in self.shares.items())
        return (self.fixed + actual + EXCHANGE) / (self.fixed + ideal + EXCHANGE)


@pytest.mark.parametrize("seed", range(6))
def test_shares_follow_a_slow_worker_and_then_stay(seed):
    workers = Workers("auto", [FAST, FAST, FAST, 4 * FAST], seed).run(15)
    assert workers.excess() < 1.15
    settled = len(workers.history)
    assert workers.run(120).history[settled:] == []
    assert workers.excess() < 1.15


@pytest.mark.parametrize("seed", range(4))
def test_noise_alone_never_ends_equal_shares(seed):
    assert Workers("auto", [FAST] * 4, seed, noise=0.2).run(120).history == [[64] * 4]


@pytest.mark.parametrize("seed", range(4))
def test_a_worker_too_slow_to_help_gets_no_share(seed):
    workers = Workers("auto", [FAST, FAST, 60 * FAST], seed).run(80)
    assert workers.shares["w2"] == 0
    assert workers.excess() < 1.15


@pytest.mark.parametrize("seed", range(4))
def test_long_steps_are_balanced_after_a_few_and_not_for_noise(seed):
    # With equal shares, the slowest worker's step takes 14 s.
    assert Workers("auto", [0.16, 0.08, 0.04], seed, noise=0.02).run(120).excess() < 1.1
    assert Workers("auto", [0.08] * 4, seed, noise=0.2).run(3600).history == [[64] * 4]


def test_shares_follow_a_worker_that_recovers():
    workers = Workers("auto", [FAST, FAST, FAST, 4 * FAST], 0).run(20)
    workers.paces["w3"] = FAST
    assert workers.excess() > 1.15
    assert workers.run(60).excess() < 1.1


def test_off_never_changes_shares():
    assert Workers("off", [FAST, FAST, FAST, 10 * FAST], 0).run(100).history == [[64] * 4]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=8), st.integers(0, 1000))
def test_apportioned_parts_add_up_and_are_nearly_exact(weights, total):
    parts = apportion(weights, total)
    assert sum(parts) == total
    assert all(abs(part - total * w / sum(weights)) <= 1 for part, w in zip(parts, weights, strict=True))


@pytest.mark.parametrize(("each", "stays"), [(0.0, True), (0.02, False)])
def test_a_cpu_worker_stays_beside_a_gpu_only_if_steps_are_quicker_for_it(each, stays):
    workers = Workers("auto", [FAST / 4, FAST], 0, noise=0.02, gpus=1, each=each).run(30)
    assert [BATCH, 0] in workers.history, "it was never tried without"
    settled = len(workers.history)
    assert workers.run(120).history[settled:] == []
    assert bool(workers.shares["w1"]) == stays
