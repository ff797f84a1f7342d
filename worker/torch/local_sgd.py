"""A PyTorch job in local mode: the script's own optimiser steps, and each period's change is pushed."""

import logging
from collections import deque

import torch

from pscluster.common.model.tensors import Model
from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.session import Turn
from pscluster.worker.torch.job import Job
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.local_sgd import Periods

log = logging.getLogger(__name__)


class LocalJob(Job):
    """Within a period the model has this worker's own values, and `steps_done` is the job's step for them."""

    def _joined(self, model: Model) -> None:
        if self._overlap:
            log.warning("overlap=True does nothing in local mode, which sends once in a period")
        self._periods = Periods(
            model, self._place.sync, plain_sgd=type(self._optimizer.inner) is torch.optim.SGD
        )
        self._replica.keeps_parameters = self._periods.elastic

    def _begin_turn(self, turn: Turn) -> list[Piece]:
        if not self._periods.begin(turn) and self._periods.elastic:
            self._replica.load_parameters(turn)
        if self._periods.resets or turn.skipped:  # What was not finite may have reached the optimiser.
            self._optimizer.reset()
        self._pieces = deque(() if turn.skipped else self._place.work.of(turn))
        self._touched: set[int] = set()
        self._edits = [param._version for param in self._inventory.params]
        self._period_weight = 0.0
        if self._pieces:
            self._reach(self._pieces[0].batch)
        return list(self._pieces)

    def _before_last_pass(self, turn: Turn) -> None:
        """Nothing is sent in a pass."""

    def _check_last_pass(self, weight: float) -> None:
        """A script may edit its parameters: that is part of the change."""

    def _complete(self, weight: float) -> None:
        self._period_weight += self._gradients.held_weight + weight
        if not weight:
            self._gradients.clear()
        grads = self._gradients.complete(self._inventory.optimized, weight)
        self._touched.update(grads)
        self._state.step_optimizer(bool(grads), self._clip_norm, self._closure)
        self._gradients.reset()
        turn, session = self._turn, self._place.session
        if session.goes_on(turn, self._pieces.popleft().batch):
            if self._pieces:
                return self._reach(self._pieces[0].batch)
            self._push_change(turn)
        self._advance()
        if not self._place.done:
            session.begin("evaluating")

    def _idle_options(self) -> Hyper:
        return self._periods.hyper

    def _advance(self) -> None:
        super()._advance()
        if self._place.done and self._periods.elastic:
            self._replica.load_parameters(self._turn)

    def _reach(self, step: int) -> None:
        self._place.steps_done = step
        self._state.advance_to(step)

    def _push_change(self, turn: Turn) -> None:
        periods, params, base = self._periods, self._inventory.params, self._replica.version(turn)
        assert self._place.model is not None
        self._state.advance_to(self._place.model.after(turn.step))
        self._touched.update(i for i, edits in enumerate(self._edits) if params[i]._version != edits)
        moved = [
            index
            for index in self._inventory.optimized
            if params[index].dtype == torch.float32
            and (index in self._touched or (periods.elastic and params[index].requires_grad))
        ]
        with torch.no_grad():
            for param, start in ((params[i], base[i]) for i in moved):
                param.grad = torch.empty_like(param).copy_(start, non_blocking=True).sub_(param)
                if periods.pull:
                    param.add_(param.grad, alpha=periods.pull)
        say = periods.say(self._period_weight)
        self._sender.open(turn, say, overlap=False, outer=periods.hyper)
        self._sender.close(say)
        self._report(turn, periods.hyper, self._period_weight)
