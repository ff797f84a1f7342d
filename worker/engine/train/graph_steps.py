"""A GPU that trains alone takes its steps in bursts: one CUDA graph each, and no word from it in between."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from pscluster.common.model.tensors import Model
from pscluster.common.optim.update import Hyper
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.cuda.update import MAX_STEPS, GraphUpdate
from pscluster.worker.engine.execute.figures import objective
from pscluster.worker.engine.execute.net import Net
from pscluster.worker.engine.train.batches import Batches
from pscluster.worker.runtime.local_shard import Solo
from pscluster.worker.runtime.session import Session, Turn

BURST_SECONDS = 0.1
"""About as long as the worker takes to notice an order, and its status lags."""


class GraphSteps:
    def __init__(self, session: Session, net: Net, batches: Batches, model: Model, solo: Solo) -> None:
        self._session, self._net, self._batches, self._solo = session, net, batches, solo
        self._scores = net.schedule(TRAIN).scores
        self._update = GraphUpdate(net.device, model, solo.version, solo.gradient, len(self._scores))
        self._length = 1

    def run(
        self,
        turn: Turn,
        stop: int,
        params: Sequence[Any],
        grads: Sequence[Any],
        hyper: Callable[[int], Hyper],
    ) -> None:
        """Takes some of the steps from the turn's up to `stop`, and ends the turn."""
        began, sizes, self._solo.torn = time.perf_counter(), [], True
        pauses = [step for step in (*self._solo.armed, *turn.view.skipped) if step > turn.step]
        for step in range(turn.step, min(stop, turn.step + self._length, *pauses)):
            now = Turn(turn.view, step, None, None, step)
            for part in self._batches.parts(now, self._batches.split.of(now)):
                tail = (self._update, self._update.next_values(hyper(step))) if part.last else None
                self._net.begin(
                    params, grads, part.samples, part.position, accumulate=not part.first, tail=tail
                ).finish()
            sizes.append(len(part.piece.positions))
            if self._session.has_news:
                break
        losses = [objective(self._scores, sums) for sums in self._update.collect()]
        self._net.take_totals()
        self._session.finish_burst(
            turn, list(zip(sizes, losses, strict=False)), halted=len(losses) < len(sizes)
        )
        self._length = max(1, min(MAX_STEPS, int(BURST_SECONDS * len(sizes) / (time.perf_counter() - began))))
