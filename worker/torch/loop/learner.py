"""A PyTorch model as the step loop sees it: it sums the passes of a step, and hands the result over."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Model, TensorSpec
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.download import FROZEN
from pscluster.common.protocol.messages import Use
from pscluster.worker.runtime.pool.device import Pooling
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.checks.backward import BackwardWatch
from pscluster.worker.torch.data.loader import Pass, PassReader
from pscluster.worker.torch.data.loops import DataLoop
from pscluster.worker.torch.loop.weighing import PassPlace, Weighing
from pscluster.worker.torch.state.figures import LOSS, LOSS_WEIGHT
from pscluster.worker.torch.state.layout import ModelLayout
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update import pooled
from pscluster.worker.torch.update.local_shard import TorchShard
from pscluster.worker.torch.update.mean import MeanPusher
from pscluster.worker.torch.update.overlap import Overlap
from pscluster.worker.torch.update.pull import Puller, Receiver, undone_edit
from pscluster.worker.torch.update.push import LEAST_WEIGHT, Pusher
from pscluster.worker.torch.update.replica import TorchReplica
from pscluster.worker.torch.update.site import UpdateSite
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.loop import Contribution, Learner
from pscluster.worker.training.sample_order import derive

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables


EDIT_CHECK_STEPS = 16
"""In overlapped steps an edit of `.grad` is sought only so often, since it harms just the exact ones."""


class TorchLearner(Learner):
    """Owns the gradient and the losses of the present step. `ScriptLoop` reports each pass to it."""

    computes_skipped_steps = True
    """A gradient scaler must lower its scale in step with the other workers', which needs a push."""

    site: UpdateSite
    """Where the present turn's update runs. There is none before the first turn."""
    data: DataLoop
    reader: PassReader
    """`read_from` sets these two for each of the script's loops."""
    _pass: Pass
    place: PassPlace

    def __init__(
        self,
        participant: Participant,
        training: Training,
        agreement: Agreement,
        tables: "ModelTables | None",
        *,
        overlap: bool | None,
    ) -> None:
        self._participant, self._training, self._agreement = participant, training, agreement
        self._tables, layout = tables, training.layout
        sends_again = participant.sync.kind.is_lockstep and not tables
        self._overlap = Overlap(overlap if sends_again else bool(overlap))
        self._sent: tuple[Turn, Contribution] | None = None
        self.pushed_in = 0
        """The number of the view in which the last step was pushed."""
        self.receiver = (
            Receiver(layout.device, participant.sync)
            if training.on_workers
            else Puller(layout, training.state, participant.sync)
        )
        is_wanted = participant.has_peers and participant.spec and participant.spec.cluster.sum_on_gpus
        self._device = pooled.open_device(layout.device) if is_wanted and training.on_workers else None
        self.pooling = Pooling(self._device, self._vacate) if self._device else None
        self.watch = BackwardWatch(training)
        self._pusher: Pusher | None = None
        self._pushed_layout: ModelLayout | None = None
        self._view_tensors = participant.model.tensors
        self._shard: TorchShard | None = None
        self.replica = TorchReplica(training)
        self._passes: Iterator[Pass] = iter(())
        self._samples = self._passes_done = 0
        self._losses: list[tuple[Any, float]] = []
        self.weighing = Weighing(training, self.watch, lambda piece: self.reader.read_again(piece))
        self._update = Update()

    def make_shard(self, member_id: str, model: Model, plan: Plan) -> TorchShard:
        """The session calls this if the worker comes to train alone."""
        kind = self._tables.shard_type if self._tables else TorchShard
        self._shard = kind(member_id, model, plan, self._training, bool(self._participant.spec))
        return self._shard

    def read_from(self, data: DataLoop, reader: PassReader) -> None:
        self.data, self.reader = data, reader

    # What the step loop calls.

    def load(self, turn: Turn) -> None:
        training, session = self._training, self._participant.session
        if FROZEN in turn.handover.files and isinstance(session, Session):
            training.frozen.adopt(turn.handover.files[FROZEN], turn.view.frozen)
            session.adopt_frozen(turn.view.frozen)
        if turn.view.tensors and turn.view.tensors != self._view_tensors:
            self._view_tensors = turn.view.tensors
            training.lay_out(turn.view.tensors)
        self.choose_site(turn)
        session.tear()
        self.site.load(turn)
        if self.site is self.replica and self._pusher:  # The last exact step may have led to this turn.
            self._pusher.load(turn)
            self.note_restore()
        if turn.handover.how != "fetched":  # Otherwise the state is whole only once it has been restored.
            session.mend()
        training.gradients.reset()

    def choose_site(self, turn: Turn) -> None:
        """A pusher belongs to one layout, so a new phase or an unfrozen tensor brings a new one."""
        session, training = self._participant.session, self._training
        if not turn.is_local and self._pushed_layout is not training.layout:
            assert isinstance(session, Session)
            parts, self._pushed_layout = (session, training, self.receiver, self._agreement), training.layout
            if self._device:
                self._pusher = pooled.PooledPusher(*parts, self._device, overlap=self._overlap)
            else:
                self._pusher = (MeanPusher if training.on_workers else Pusher)(*parts, overlap=self._overlap)
        site = self._shard if turn.view.solo else self.replica if turn.is_local else self._pusher
        assert site is not None
        self.site = site

    def grow(self, tensors: Sequence[TensorSpec]) -> None:
        """A lone worker's script has unfrozen tensors.

        There are no buffers to change, so no view need say so.
        """
        earlier = self._training.buffers
        self._training.lay_out(tensors)
        self._training.buffers.take_over(earlier)

    def note_restore(self) -> None:
        """The model's values have been replaced, which must not be taken for an edit by the script."""
        (self._pusher or self.site).note_restore()
        self._agreement.start_anew()

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        self._passes, self._samples, self._losses = self.reader.read(turn, pieces), 0, []
        self.weighing.weight, self._passes_done = 0.0, 0

    def idle_options(self, turn: Turn) -> Hyper:
        return self._training.state.optimizer.hyper()

    def send(self, turn: Turn) -> Contribution:
        weight = self._training.gradients.held_weight + self.weighing.weight
        if self._tables:
            self._tables.push(turn, self._training.state.scaler)
        hyper = self.site.send(self.weighing.weight, self._update, self.watch.verdict)
        self._sent, self.pushed_in = (turn, self._contribution(turn, hyper, weight)), turn.view.number
        return self._sent[1]

    def send_again(self, turn: Turn) -> Contribution | None:
        sent, self._sent = self._sent, None
        if not (sent and self._pusher and turn.view.resends) or turn.handover.files:
            return None
        if (turn.view.number, turn.step) != (sent[0].view.number + 1, sent[0].step):
            return None
        self._participant.session.lend()
        self._pusher.send_again(turn)
        self.pushed_in = turn.view.number
        return sent[1]

    # What `ScriptLoop` calls.

    def next_pass(self, turn: Turn) -> Any:
        """Begins the step's next micro-batch, and returns its samples."""
        clock = self._participant.session.clock
        clock.turn_to(Use.LOADING)
        self._pass = own = next(self._passes)
        clock.turn_to(Use.COMPUTING)
        self._training.gradients.clear()
        model, samples = self._participant.model, len(own.piece.positions)
        if model.pieces:
            key = derive(derive(model.seed, 3), own.piece.batch)
            random.seed(key)
            torch.manual_seed(key := derive(key, own.piece.positions.start))
            np.random.seed(key >> 32)
        is_fixed = model.pieces or self.data.grouping.has_pass_per_batch
        self._participant.pass_samples = 0 if is_fixed else samples
        parts = self.data.parts(own.piece.batch)
        part = next(number for number, span in enumerate(parts) if own.piece.positions.start in span)
        self.place = PassPlace(own.piece, parts, part, not self._passes_done, own.is_last)
        self.watch.open_pass(is_partial=self._is_partial(turn), parts=len(parts[part]) / samples)
        self.watch.looks_for_edits = not (turn.view.overlaps and turn.step % EDIT_CHECK_STEPS)
        self.watch.damping = self._damping(samples / parts[-1].stop)
        self.open_pass(turn)
        return own.batch

    def _damping(self, part: float) -> float:
        """Returns what a framework's scaled loss is multiplied by, so that it overflows no sooner.

        A pass's mean is over fewer samples than the step's, so its gradients in float16 are larger.
        """
        state = self._training.state
        applies = self._participant.has_framework and state.scaler and len(state.optimizer.inners) == 1
        return 2.0 ** round(math.log2(part)) if applies else 1.0

    def open_pass(self, turn: Turn) -> None:
        """Also comes when a further optimiser takes its turn on the pass that the last step has had."""
        self.weighing.open(self.place, self._pass.samples, self.data.grouping)
        if not self._passes_done and (self.site.can_take_back or self._participant.model.pieces):
            self._training.buffers.keep()
        if self._sends_after_pass:
            self.site.open_last_pass(turn, self.weighing.likely_weight)
        foresees = self._sends_after_pass and len(self.place.parts) > 1 and self._overlap.is_listening
        self.watch.before_backward = self.weighing.foresee_share if foresees else None

    @property
    def has_one_pass(self) -> bool:
        return self._pass.is_last and self._passes_done <= 1

    @property
    def is_only_pass(self) -> bool:
        """Whether the open pass is its step's first and last."""
        return self._pass.is_last and not self._passes_done

    def end_pass(self, turn: Turn, loss: Any, weight: float | None, update: Update) -> bool:
        """Returns whether this pass was the step's last. An InputError leaves the pass open."""
        training, own, watch = self._training, self._pass, self.watch
        weight = self.weighing.settle(weight)
        if self._sends_after_pass:
            self.site.check_last_pass(turn)
        if not own.is_last and training.state.unscaled():
            raise InputError("job.step() unscales the gradients; remove scaler.unscale_()")
        if not training.on_workers and self._participant.spec and (edited := training.frozen.edited()):
            raise undone_edit(next(iter(edited)))
        watch.end_pass()
        self.weighing.weight, self._update = weight, update._replace(clips=[*watch.clips, *update.clips])
        self._samples += len(own.piece.positions) * own.piece.counts
        self._passes_done += 1
        training.state.note_modes()
        if has_loss := weight > LEAST_WEIGHT and loss is not None:
            loss = loss.detach() if isinstance(loss, Tensor) else float(loss)
            self._losses.append(
                (loss if (factor := self.weighing.loss_factor) == 1 else loss * factor, weight)
            )
        if self._participant.has_framework:
            last, part = self._losses[-1] if has_loss else (0.0, 0.0)
            training.figures.add({LOSS: last * part, LOSS_WEIGHT: part})
        if self._tables:
            self._tables.end_pass(weight)
        if self._participant.model.pieces > 1:
            training.buffers.end_piece(weight, last=own.is_last)
        if not own.is_last:
            training.gradients.set_aside(weight)
        return own.is_last

    def catch_up(self, steps_done: int) -> None:
        """Does nothing here, since each step brings a new version, and that holds the scheduler's state."""

    @property
    def _sends_after_pass(self) -> bool:
        return self._pass.is_last

    def _vacate(self) -> None:
        assert self._device is not None
        if isinstance(self._pusher, pooled.PooledPusher):
            self._pusher.vacate()
        self._device.synchronize()

    def _is_partial(self, turn: Turn) -> bool:
        """Whether the update will see more than this pass's gradient."""
        has_whole_batch = turn.view.solo or (
            not self._training.on_workers and len(turn.view.group(self._participant.session.me.id)) == 1
        )
        return not (has_whole_batch and self._is_whole_gradient)

    @property
    def _is_whole_gradient(self) -> bool:
        """Whether this worker's gradient for the step is `.grad`, just as the open pass leaves it."""
        grouping = self.data.grouping
        return self.is_only_pass and grouping.scale == 1 and not grouping.has_carry()

    def _contribution(self, turn: Turn, hyper: Hyper, weight: float) -> Contribution:
        if turn.skipped:
            return Contribution(self._samples, None, hyper, range(len(self._training.layout.specs)), weight)
        if not (self._losses and self._participant.spec):
            return Contribution(self._samples, None, hyper, (), weight)
        weight = sum(part for _, part in self._losses)
        mean = self._losses[0][0]
        if len(self._losses) > 1:
            mean = sum(value * (part / weight) for value, part in self._losses)
        loss: Loss = self.site.read_loss(mean) if isinstance(mean, Tensor) else mean
        return Contribution(self._samples, loss, hyper, (), weight)
