"""A pool's sum, with its workers' pushes and offers in any order."""

import random
from collections import deque

import numpy as np
import pytest

from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import TensorSpec
from pscluster.worker.protocol.events import Computed
from pscluster.worker.protocol.tally import Average, Download, Offer, Summed, Tally, Written

NOTES = TensorSpec("notes", (GRAIN,), "buffer")


class Host:
    """Carries out the effects of a pool's workers on arrays, and keeps what reaches the servers."""

    def __init__(self, plan, size):
        self.plan, self.tallies = plan, [Tally(plan, rank, size) for rank in range(size)]
        self.awaited = size * (1 if plan.is_tail else len(plan.chunks))
        self.blocks = np.full((size, plan.gradient_values), np.nan)
        self.outboxes = np.zeros((size, plan.size))
        self.offers = {(rank, to): deque() for rank in range(size) for to in range(size)}
        self.pushes, self.summed = {}, {}

    def do(self, rank, effects):
        for effect in effects:
            match effect:
                case Offer(to, chunks, weight):
                    self.offers[rank, to].append((chunks, weight))
                case Average(span, ranks, scales, _):
                    target = self.blocks if self.plan.is_tail else self.outboxes[rank]
                    target[..., span] = np.array(scales) @ self.blocks[ranks, span]
                case Download(span):
                    self.outboxes[rank, span] = self.blocks[rank, span]
                case Written():
                    for to in set(range(len(self.tallies))) - {rank}:
                        self.offers[rank, to].append(None)
                case Summed():
                    assert rank not in self.summed
                    self.summed[rank] = self.blocks[rank].copy()
                case Computed():
                    for chunk in effect.chunks:
                        assert (rank, chunk) not in self.pushes
                        values = self.outboxes[rank, self.plan.span(chunk)].copy()
                        self.pushes[rank, chunk] = effect.weight, values

    def step(self, step, gradients, weights, rng):
        """Returns as soon as the workers would go on."""
        plan, unsent, self.pushes, self.summed = self.plan, [], {}, {}
        for _ in self.tallies:
            chunks = rng.sample(range(plan.chunks[-1]), plan.chunks[-1])
            ends = sorted(rng.choices(range(len(chunks) + 1), k=3))
            runs = [chunks[start:stop] for start, stop in zip([0, *ends], [*ends, None], strict=True)]
            unsent.append(deque([range(plan.chunks.stop)] if plan.is_tail else [*runs, [plan.chunks[-1]]]))
        while len(self.summed if plan.is_tail else self.pushes) < self.awaited:
            due = [link for link, offers in self.offers.items() if offers]
            rank, to = rng.choice(due + [(rank, None) for rank, runs in enumerate(unsent) if runs])
            if to is not None:
                offer, tally = self.offers[rank, to].popleft(), self.tallies[to]
                self.do(to, tally.offered(rank, *offer) if offer else tally.written())
                continue
            chunks = unsent[rank].popleft()
            for span in map(plan.span, chunks):
                self.blocks[rank, span] = gradients[rank, span]
            self.do(rank, self.tallies[rank].push(Computed(1, step, chunks, weights[rank], ((),), ())))

    def servers_mean(self, chunk):
        weights, values = zip(*(self.pushes[rank, chunk] for rank in range(len(self.tallies))), strict=True)
        return np.average(values, axis=0, weights=weights)


@pytest.mark.parametrize("is_tail", [True, False])
@pytest.mark.parametrize("values", [48, 2 * GRAIN, 70 * GRAIN + 48])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_mean_is_whole_when_the_step_ends(size, values, is_tail):
    plan, rng = Plan((TensorSpec("weight", (values,)), NOTES), GRAIN, is_tail=is_tail), random.Random(0)
    host = Host(plan, size)
    for step in range(6):
        gradients = np.random.default_rng(step).normal(size=(size, values))
        weights = [rng.choice([0, 1, 3.5]) for _ in range(size - 1)] + [2]
        host.step(step, gradients, weights, rng)
        served = [] if is_tail else [np.concatenate([*map(host.servers_mean, plan.chunks)])[:values]]
        for own in (*host.summed.values(), *served):
            np.testing.assert_allclose(own, np.average(gradients, axis=0, weights=weights), atol=1e-12)
        with_values = sum(bool(weight) for weight, _ in host.pushes.values())
        assert with_values <= 2 * size + (0 if is_tail else values // GRAIN)
