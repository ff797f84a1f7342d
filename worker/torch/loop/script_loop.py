"""Runs a script's loops on the one step loop, and keeps the script's state at the job's version."""

import contextlib
import functools
import logging
import random
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.model.tensors import Model
from pscluster.common.protocol import messages as m
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.checks import catching_up
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.checks.body import BodyCheck
from pscluster.worker.torch.data.checksums import tensor_marks
from pscluster.worker.torch.data.loader import PassReader
from pscluster.worker.torch.data.loops import DataLoop, SamplerDraws
from pscluster.worker.torch.loop.gaps import GpuGaps
from pscluster.worker.torch.loop.learner import TorchLearner
from pscluster.worker.torch.loop.local_sgd import LocalTorchLearner
from pscluster.worker.torch.loop.progress import Progress
from pscluster.worker.torch.state.exports import Exports
from pscluster.worker.torch.state.keeper import Keeper
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.pull import undone_edit

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables

log = logging.getLogger(__name__)

PATIENT_STEPS = 1000
"""After so many steps, or two epochs, a scheduler that has not been stepped seems to be forgotten."""


class ScriptLoop:
    """Joins the job, and then turns the script's calls of `next` and `job.step` into steps.

    `Job` calls it.
    """

    def __init__(
        self,
        participant: Participant,
        training: Training,
        model: Model,
        first: tuple[DataLoop, PassReader],
        draws: SamplerDraws,
        tables: "ModelTables | None",
        *,
        exports: Exports,
        overlap: bool | None,
    ) -> None:
        self._participant, self._training, self._tables = participant, training, tables
        self._exports = exports
        self._session, self._has_state = participant.session, model.worker_state
        participant.declare(model, first[0])
        self.progress = Progress(participant, draws, training.script.numbers)
        self._keeper = Keeper(training, self._place, may_lag=participant.sync.may_overlap)
        self._body = BodyCheck(training, model.worker_state)
        self._agreement = Agreement(participant, training, self._whereabouts)
        if overlap and participant.sync.kind.steps_locally:
            log.warning("overlap=True does nothing in local mode, which sends no gradients")
        kind = LocalTorchLearner if participant.sync.kind.has_periods else TorchLearner
        self.learner = learner = kind(participant, training, self._agreement, tables, overlap=overlap)
        # This is kept, in case the servers have to go back to the job's start.
        initial = (
            np.empty(0, np.float32) if training.on_workers else training.layout.pack(training.state.dump())
        )
        marks = (*tensor_marks(training.model), *first[1].marks()) if participant.has_peers else ()
        self._loop = participant.join(
            learner,
            lambda: initial,
            marks,
            training.frozen.digest,
            "" if training.on_workers else "the servers run the script's optimiser (cluster.update)",
            mirror=learner.receiver,
            holder=learner.make_shard,
            state=self._keeper if model.worker_state else None,
            frozen=training.frozen,
            pooling=learner.pooling,
            overlapping=Overlapping.of(participant.sync, lambda: learner.replica),
        )
        self._gaps: GpuGaps | None = None
        if participant.spec and training.layout.device.type == "cuda":
            self._gaps = GpuGaps(self._session.clock, functools.partial(torch.cuda.Event, enable_timing=True))
        self._seen: Turn | None = None
        """The last turn whose handover has been dealt with."""
        self._has_trained = self._is_prepared = self._is_decorrelated = self._is_past_limit = False
        self.in_pass = False
        """Whether a batch has been handed out, and has not had its `step` yet."""
        self._step_ended = self._is_void = self._is_skipped = self._is_split = False
        self._turns_taken = self._turns_before = 0
        """How many optimisers have had their turn on the present batch, and how many had on the last."""
        self._update = Update()
        self.passes_begun = 0

    def passes(self, data: DataLoop, reader: PassReader) -> Generator[Any, None, None]:
        """Yields the samples of each pass. The script's call of `step` in between ends that pass."""
        loop, learner, training = self._loop, self.learner, self._training
        self._is_past_limit, self._participant.had_no_batch = self.progress.is_at_limit, True
        if self._is_past_limit:  # The version stays where the limit was met, so that a resume goes on there.
            return self._participant.leave_loop(for_good=False)
        self._session.begin("computing")
        self._keeper.forget()
        self._advance()
        loop.restart_turn()  # The script may have left its last loop in the middle of a step.
        training.gradients.reset()
        self.progress.begin(data)
        learner.read_from(data, reader)
        is_announced = not self._has_state  # Without the state there is one loop, whose length is declared.
        try:
            with learner.watch.installed():
                while self._reach(data):
                    if not is_announced:
                        self._session.expect(self.progress.horizon())
                        is_announced = True
                    training.frozen.note_place(outside_loop=False)
                    if not loop.begin():
                        continue
                    learner.catch_up(loop.steps_done)
                    self._step_ended = self._is_void = False
                    self._turns_taken = 0
                    training.figures.begin_step()
                    while not self._step_ended:
                        batch, self.in_pass = learner.next_pass(loop.advance()), True
                        self.passes_begun += 1
                        self._participant.had_no_batch = False
                        if self._gaps:
                            self._gaps.close()
                        yield batch
                        self._session.clock.turn_to(m.Use.COMPUTING)
                        self._end_body()
        finally:
            reader.close()
            data.close()

    def step(self, loss: Any, weight: float | None, update: Update) -> bool:
        """Returns whether the model has moved on by this step."""
        self._update, participant = update, self._participant
        self._session.clock.turn_to(m.Use.COMPUTING)
        if not self.in_pass and (outcome := self._begin_further_turn()) is not None:
            self._session.clock.turn_to(m.Use.SCRIPT)
            return outcome
        loop, turn, before = self._loop, self._loop.advance(), self._participant.steps_done
        self._body.before_step()
        if self._thaw(turn):
            self.in_pass, self._step_ended, self._is_void = False, True, True
            return self._after_step(stepped=False, void=True)
        self.learner.watch.check_clips(update.only)
        others = self._set_others_aside(update)
        self._step_ended = self.learner.end_pass(turn, loss, weight, update)
        self.in_pass, participant.pass_samples = False, 0
        if not self._step_ended:
            return self._after_step(stepped=False, void=False)
        self.learner.watch.close()
        loop.end()
        following = self._advance()
        again = following.step == turn.step and following.skipped and not loop.done
        if again and not self.learner.site.restores_skipped_steps:
            loop.begin()  # Nothing was rolled back, so the loop's body must not run for this step again.
            loop.end()
            turn, following = following, self._advance()
        self.learner.catch_up(loop.steps_done)
        stepped = following.handover.how == "stepped" if self._has_state else participant.steps_done > before
        self._is_void, self._is_skipped = self._has_state and not stepped, turn.skipped
        self._is_split = following.view.number != self.learner.pushed_in
        if stepped:
            self._has_trained, self._keeper.mark = True, None
            self._turns_taken += 1
            self._exports.forget()
            self._agreement.inherit()
            for param, grad in others:
                param.grad = grad
            self.learner.watch.reopen(others, is_partial=not following.view.solo and update.only is not None)
        loop.pause()
        return self._after_step(stepped=stepped, void=self._is_void, settled=following is not turn)

    def may_step(self, update: Update) -> bool:
        """Whether `step` may be called now: in a pass, or for a further optimiser's turn."""
        return self.in_pass or bool(self._step_ended and update.only and self._update.only)

    def resume(self) -> None:
        """Says what this worker does after an evaluation."""
        self._session.begin("finishing" if self.progress.left else "computing")
        if not self.in_pass:
            self._session.clock.turn_to(m.Use.SCRIPT)

    def leave(self, raised: bool) -> None:
        """Comes whenever the script's loop may be over, with whether an exception has ended it."""
        raised_in_pass, self.in_pass = raised and not self._loop.between_steps, False
        self.learner.watch.close()
        if self._loop.view is None or self._participant.is_catching_up:
            return
        if self._is_past_limit or self.progress.left == "exhausted":
            return
        if self._has_state and self._participant.spec and not self._session.torn:
            if raised and 0 < self._turns_taken < self._turns_before:
                self.progress.repeat_batch()
                self._is_void = True
            if self._is_void or raised_in_pass:
                self._keeper.take_back()
            self._training.buffers.restore()
            self._keeper.forget()
        self.learner.site.leave_loop(raised_in_pass=raised_in_pass)
        self.progress.end("")
        if not raised:
            with contextlib.suppress(Ended, JobFailed):  # The script's next wait raises it again.
                self.progress.end("broke")
                while not self._close_loop():
                    self._loop.drop_turn()
                    self._advance()

    # Between two passes.

    def _advance(self) -> Turn:
        """Waits for the next turn, and notes any state that has come with it."""
        turn = self._loop.advance()
        if turn is not self._seen and self._has_state:
            if turn.handover.how == "initial" and self._has_trained:
                raise Ended(1, "the job went back to its start", restart=True, planned=True)
            self.progress.receive(turn)
        self._seen = turn
        return turn

    def _reach(self, data: DataLoop) -> bool:
        """Brings the script's state to the job's version. Returns whether its loop has a batch there."""
        loop, progress, keeper = self._loop, self.progress, self._keeper
        while True:
            turn = self._advance()
            progress.end("")
            if progress.is_behind():
                progress.pass_over()
                self._share_draws()
                model, numbers = self._training.model, self._training.script.numbers
                catching_up.guard(model, numbers, has_framework=self._participant.has_framework)
                return False
            if capture := progress.take_state():
                self._session.tear()
                keeper.restore(capture, has_trained=self._has_trained)
                self._session.mend()
                self.learner.note_restore()
                self._has_trained = self._has_trained or turn.step > 0
            self._prepare(turn)
            may_extend = self._has_state and not turn.view.final and progress.is_open_ended
            if not progress.has_batch() or (loop.done and not may_extend):
                progress.end("exhausted")
                self.learner.site.leave_loop(raised_in_pass=False)
                if self._close_loop():
                    return False
            elif not self._has_state:
                return True
            else:
                if self._participant.spec:
                    keeper.begin_step()
                if loop.done:
                    self._session.report(m.Extend(turn.view.number))
                elif not self._thaw(turn) and self._session.check():
                    return True
            loop.drop_turn()
            if self._advance() and self._has_state and not progress.is_pending:
                keeper.take_back()

    def _prepare(self, turn: Turn) -> None:
        self.learner.choose_site(turn)
        if self._participant.is_chief:
            self._exports.make_up()
        self._agreement.inherit()
        if not self._is_decorrelated:
            self._decorrelate()
        if self._tables and not self._is_prepared:
            self._tables.connect()
        self._is_prepared = True

    def _close_loop(self) -> bool:
        """Keeps the version from what the script does next. Returns False if the view has changed."""
        training = self._training
        if self._participant.spec and not training.on_workers and (changed := training.frozen.changed()):
            raise undone_edit(next(iter(changed)))
        if not self._session.settle():
            return False
        if self._participant.spec and self._has_state:
            self._keeper.keep_for_loop_end()
        if not self._session.check(leaving=True):
            return False
        training.frozen.note_place(outside_loop=True)
        self._share_draws()
        self._participant.leave_loop(for_good=False)
        return True

    def _thaw(self, turn: Turn) -> bool:
        """Returns True if the script has unfrozen a tensor, and the step must wait for a view that has it."""
        tensors = self._training.thawed()
        if tensors and turn.view.solo:
            self.learner.grow(tensors)
        elif tensors:
            self._session.report(m.Thaw(turn.view.number, tensors))
            self._loop.drop_turn()
        return bool(tensors) and not turn.view.solo

    def _after_step(self, *, stepped: bool, void: bool, settled: bool = False) -> bool:
        edits = self.learner.site.has_seen_edits
        self._body.after_step(stepped=stepped, void=void, settled=settled, edits_weights=edits)
        self._session.clock.turn_to(m.Use.SCRIPT)
        if self._gaps:
            self._gaps.open()
        return stepped

    def _end_body(self) -> None:
        if self.in_pass:
            raise InputError(
                "every batch needs its job.step(). To accumulate gradients, make the batch that much larger, "
                "do not divide the loss, and pass job.batches(..., micro_batch=...). "
                "To leave one out, call job.step(weight=0)"
            )
        self._body.before_next()
        if self._is_void:
            self._keeper.take_back()
            self.learner.note_restore()
        elif self._step_ended:
            self._turns_before = self._turns_taken
            self._keeper.forget()
            self.learner.watch.close()
            if self.progress.epoch >= 2 or self.progress.batches_done >= PATIENT_STEPS:
                self._training.name_idle_schedulers()

    # Optimisers that take turns on one batch. Each turn is a step of the job, and a batch has all or none.

    def _set_others_aside(self, update: Update) -> list[tuple[Tensor, Tensor]]:
        """Takes away the gradients of the optimisers whose turn it is not. They may have theirs next."""
        if update.only is None:
            return []
        if not self._turns_taken and self._participant.spec:
            self._keeper.keep_for_turns()
        own = {id(param) for param in self._training.state.optimizer.params(update.only)}
        others = [
            (p, p.grad) for p in self._training.layout.params if id(p) not in own and p.grad is not None
        ]
        for param, _ in others:
            param.grad = None
        return others

    def _begin_further_turn(self) -> bool | None:
        """Opens another step on the last one's batch; or returns what `step` must, if there will be none."""
        if self._is_void or self._is_skipped:
            return not self._is_void
        if not self.learner.has_one_pass:
            raise InputError(
                "optimisers that take turns need each worker's part of a batch in one pass; "
                "remove micro_batch and pieces, or make the batch smaller"
            )
        loop, turn = self._loop, self._loop.advance()
        self.progress.repeat_batch()
        if loop.done and not self._participant.spec:  # Under plain `python`, the job simply goes on.
            grads = [(param, param.grad) for param in self._training.layout.params]
            self._session.report(m.Extend(turn.view.number))
            loop.drop_turn()
            self._advance()
            for param, grad in grads:
                param.grad = grad
        # A merge between two turns would be lost if the batch were taken back.
        if loop.done or self._is_split or not (turn.view.overlaps or self._session.check()):
            self._is_void = True
            if not self._is_split:
                loop.drop_turn()
                if turn.step >= turn.view.last_step(self._participant.model):
                    self._session.report(m.Extend(turn.view.number))
            return self._after_step(stepped=False, void=True)
        loop.begin()
        self.learner.open_pass(turn)
        self.in_pass = True
        return None

    def _place(self, tensors: dict[str, Tensor]) -> tuple[Any, bool]:
        """Comes whenever the state is about to be saved, or given to another worker."""
        if self._is_prepared:
            self.learner.site.check_finite()
        return self.progress.export(tensors)

    def _whereabouts(self) -> dict[str, Any]:
        inners = self._training.state.optimizer.inners
        only = next((number for number, own in enumerate(inners) if own is self._update.only), None)
        only = -1 if self._update.holds else only
        return self.progress.whereabouts(only) | {"clips": len(self.learner.watch.clips)}

    def _decorrelate(self) -> None:
        """Gives this worker its own random numbers, or all workers and restarts would drop the same units.

        Python's `random` stays in step on all workers, since a loop draws from it once for a whole batch.
        """
        self._is_decorrelated = True
        if (key := self._participant.own_seed(torch.initial_seed())) is not None:
            torch.manual_seed(key)
            np.random.seed(key >> 24)
        if steps := self._participant.steps_done:
            random.seed(f"{random.random()} {steps}")

    def _share_draws(self) -> None:
        """Between two loops a script may split its data or initialise a layer, so all must draw alike."""
        if self._participant.spec and self._has_state:
            self._is_decorrelated, key = False, self.progress.shared_seed
            random.seed(key)
            torch.manual_seed(key)
            np.random.seed(key >> 32)
