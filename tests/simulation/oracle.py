"""The model that is trained, and what one process would have made of it, in plain NumPy."""

import functools
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from pscluster.common.model.plan import GRAIN
from pscluster.common.model.tensors import MEAN, Model, TensorSpec
from pscluster.common.protocol.view import Stamp
from tests.simulation import tables

BATCH = 7
RATE, MOMENTUM, DAMPENING = 0.1, 0.5, 0.25
HYPER = ((RATE, 0.0, MOMENTUM, DAMPENING, 0.0),)
TOLERANCE, WITH_BF16 = 2e-5, 2.5e-3
_SAMPLES = np.random.default_rng(0).uniform(-1, 1, (64, BATCH, 2)).tolist()


class Violation(Exception):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Truth(NamedTuple):
    weights: np.ndarray
    momentum: np.ndarray
    updates: int
    batches: tuple[int, ...] = ()
    tables: tuple = (tables.TableTruth({}),) * len(tables.TABLES)


def model_of(schedule):
    sizes = (48, schedule.chunks * GRAIN - 48 - 2 * 160, 160)
    tensors = tuple(TensorSpec(f"t{index}", (size,)) for index, size in enumerate(sizes))
    period = schedule.sync.period
    steps = schedule.steps * period - schedule.chunks % period  # The last period may be short.
    return Model(
        tensors,
        MEAN if schedule.update == "workers" else "sgd_momentum",
        steps,
        BATCH,
        clip_norm=schedule.clip_norm,
        sync=schedule.sync,
        tables=tables.TABLES if schedule.buckets else (),
        worker_state=bool(schedule.update),
        frozen=(TensorSpec("base", (4,)),) if schedule.frozen else (),
    )


@functools.cache
def _vectors(size):
    return np.random.default_rng(size).uniform(-1, 1, (2, size)).astype(np.float32)


class Oracle:
    """A gradient depends a little on the view, so each attempt at a step has an answer of its own.

    The versions thus form a tree. All that the oracle takes from the run is where each view branched off,
    and in async mode whose push came next.
    """

    def __init__(self, model, bad_steps):
        self.model, self.bad_steps = model, bad_steps
        self.initial, self._pattern = _vectors(sum(tensor.size for tensor in model.tensors))
        self.starts = {}
        self.exact_views = set()
        """The numbers of the views in which a job with a codec has gone without it."""
        self._versions, self._drifts = {}, {}
        self.computing, self._arrivals, self._clocks, self._published = {}, {}, Counter(), {}
        self.row_pushes = defaultdict(list)
        """By view and batch. They are taken from the run too, once the rows behind them have been checked."""
        self._tolerance = TOLERANCE if model.sync.codec == "none" else WITH_BF16

    def _close(self, found, expected):
        return np.abs(found - expected).max() <= self._tolerance

    def check_rows(self, view, step, keys, rows):
        """In async mode each row may also be of a later version."""
        steps = [step]
        while Stamp(steps[-1] + 1, view) in self._arrivals:
            steps.append(steps[-1] + 1)
        versions = [self.version(self.stamp(view, own)).tables for own in steps]
        for index, (own, found) in enumerate(zip(keys, rows, strict=True)):
            for key, row in zip(own.tolist(), found, strict=True):
                if not any(self._close(row, tables.record(v, index, key)[: len(row)]) for v in versions):
                    raise Violation("weights", f"the row of {key} is not that of step {step} in view {view}")

    def has_rows(self, stamp, updates, records, own=(0,), buckets=1):
        """`records` has each table's, of the buckets in `own`."""
        return all(
            count == truth.updates
            and tables.holds(truth, found, tables.in_buckets(truth.records, own, buckets), self._tolerance)
            for truth, count, found in zip(self.version(stamp).tables, updates, records, strict=True)
        )

    def arrived(self, view, step, group):
        self._arrivals[Stamp(step + 1, view.number)] = self.computing.pop((view.number, group))
        self._clocks[view.number, group] += 1

    def check_bound(self, view, group):
        """Only the groups that still have a batch count."""
        busy = [self._clocks[key] for key in self.computing if key[0] == view.number]
        lead, bound = self._clocks[view.number, group] - min(busy), self.model.sync.staleness
        if bound is not None and lead > bound:
            raise Violation("staleness", f"group {group} is {lead} steps ahead")

    def check_published(self, view, stamp, chunk, values):
        """With a codec, every server and worker must come to the very same bits.

        A view without the codec drops the published weights, so the views after it start from others.
        """
        if view.sync.codec == "none" or view.sync.mode == "async":
            return
        key = stamp, chunk, max((number for number in self.exact_views if number < view.number), default=0)
        if self._published.setdefault(key, values.tobytes()) != values.tobytes():
            raise Violation("weights", f"the published weights of {stamp} differ")

    def check_mean(self, stamp, values):
        """Workers that run the optimiser stay alike only if they all get the very same bits."""
        if self._published.setdefault(stamp, values.tobytes()) != values.tobytes():
            raise Violation("weights", f"the workers have different means for {stamp}")

    def check_drift(self, view, drift):
        if self._drifts.setdefault(view, drift) != drift:
            raise Violation("weights", f"the workers begin view {view} with copies that have drifted apart")

    def gradient(self, weights, step, samples, view):
        """The mean over `samples`. Reversing the weights makes each chunk depend on another."""
        own = _SAMPLES[step][samples.start : samples.stop]
        slope, offset = (sum(column) / len(own) for column in zip(*own, strict=True))
        return weights[::-1] * (0.5 + slope) + self._pattern * (offset + 0.05 * (view % 16))

    def loaded(self, view, checkpoint):
        """The view starts from a checkpoint with that stamp; or, with None, from the initial weights."""
        fresh = Truth(self.initial, np.zeros_like(self.initial), 0)
        stamp = Stamp(checkpoint.step if checkpoint else 0, view)
        self._versions[stamp] = self.version(checkpoint) if checkpoint else fresh

    def stamp(self, view, step):
        return self.starts[view] if step <= self.starts[view].step else Stamp(step, view)

    def version(self, stamp):
        if stamp not in self._versions:
            step = (stamp.step - 1) // self.model.sync.period * self.model.sync.period
            old = self.version(self.stamp(stamp.view, step))
            base, batch = self._arrivals[stamp] if self.model.sync.mode == "async" else (step, step)
            if batch in old.batches:
                raise Violation("batches", f"{stamp} has batch {batch} twice")
            rate = RATE / (1 + step - base) if self.model.sync.scale_rate else RATE
            new = self._step(old, self.version(self.stamp(stamp.view, base)), batch, stamp.view, rate)
            self._versions[stamp] = new._replace(batches=(*old.batches, batch))
        return self._versions[stamp]

    def _step(self, old, base, batch, view, rate):
        if batch in self.bad_steps:
            return old
        gradient = self.gradient(base.weights, batch, range(BATCH), view)
        sums, factor = tables.mean(self.row_pushes[view, batch]), 1.0
        if self.model.clip_norm:
            squares = sum(
                float(np.square(g).sum()) for g in (gradient, *(g for s in sums for g in s.values()))
            )
            factor = min(1.0, self.model.clip_norm / (squares**0.5 + 1e-6))
        gradient *= factor
        rows = tables.step(old.tables, sums, factor, RATE / rate)
        momentum = MOMENTUM * old.momentum + (1 - DAMPENING) * gradient if old.updates else gradient
        return Truth(old.weights - rate * momentum, momentum, old.updates + 1, tables=rows)

    def has_weights(self, stamp, weights, span=slice(None)):
        return self._close(weights, self.version(stamp).weights[span])

    def has_chunk(self, stamp, span, counts, arrays):
        """`arrays` are the weights and, unless it was left out, the momentum."""
        truth = self.version(stamp)
        # A codec's error is in the momentum at full size, and in the weights only times the rate.
        scales = (1, 1 if self.model.sync.codec == "none" else RATE)
        triples = zip(arrays, (truth.weights, truth.momentum), scales, strict=False)
        return set(counts) == {truth.updates} and all(
            self._close(k * a, k * whole[span]) for a, whole, k in triples
        )
