"""The step loop that the layer engine, `pscluster.Client` and PyTorch scripts all share.

    while piece := loop.begin():
        ...  # Compute the mean gradient over the piece's samples.
        loop.end()

The loop decides what happens when: it waits for versions, deals out the samples, sits out the steps in which
this worker has none, and ends local mode's periods. Whatever touches tensors is left to a `Learner`.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.model.tensors import Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.messages import Use
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.worker.runtime.interface import BaseSession
from pscluster.worker.runtime.session import Turn
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.training.batch_split import BatchSplit, Piece


class Contribution(NamedTuple):
    """What a worker has put into one turn."""

    samples: int
    loss: Loss
    hyper: Hyper
    """The optimiser's options for this step."""
    absent: Sequence[int] = ()
    """The tensors that got no gradient."""
    weight: float | None = None
    """What the loss is the mean over, if not the samples."""


class Learner:
    """One framework's side of a step. The `StepLoop` calls these methods, in the order given here."""

    computes_skipped_steps: bool = False
    """Whether a step whose gradient was not finite is computed again, although it must change nothing."""

    def load(self, turn: Turn) -> None:
        """Makes the turn's version the model's present values. The job's last version comes this way too."""

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        """Prepares for the turn's pieces. There is one, or in local mode one for each step of the period."""

    def idle_options(self, turn: Turn) -> Hyper:
        """Returns the optimiser's options for a turn with no pieces, since even an empty push has them."""
        raise NotImplementedError

    def step_locally(self, piece: Piece) -> None:
        """In local mode, applies the piece's gradient to this worker's own weights."""

    def abandon_period(self) -> None:
        """In local mode, forgets a period that a view change has cut short."""

    def send(self, turn: Turn) -> Contribution:
        """Pushes what is still unsent of the gradient, or in local mode of the period's change."""
        raise NotImplementedError

    def send_again(self, turn: Turn) -> Contribution | None:
        """Comes before `load`. If the turn only asks for the last push once more, this makes that push."""
        return None


class StepLoop:
    """Owns a worker's progress through the job. Only the thread that computes may call it."""

    def __init__(self, session: BaseSession, model: Model, split: BatchSplit, learner: Learner) -> None:
        self._session, self._model, self._split, self._learner = session, model, split, learner
        self.turn: Turn | None = None
        """The turn that is under way, or after the last step the final one. It is None between two turns."""
        self.view: View | None = None
        """The view of the newest turn."""
        self.steps_done = 0
        """The number of steps behind the model's present values. It falls if the job goes back."""
        self.done = False
        """Whether the model has the job's last version."""
        self.between_steps = False
        """Whether `end` has been called, and `begin` not yet again."""
        self._pieces: deque[Piece] = deque()
        self._paused = False

    def begin(self) -> Piece | None:
        """Waits until this worker has samples to compute on, and returns them. After the last step, None."""
        self.between_steps = False
        if self._paused and not self.done:
            self._session.begin("computing")
        self._paused = False
        if not self.done:
            self._session.clock.turn_to(Use.COMPUTING)
        while (turn := self.advance()) and not self.done:
            if not self._pieces:
                self._open(turn)
            if self._pieces:
                self.advance()
                return self._pieces[0]
        return None

    def end(self) -> None:
        """Ends the step whose gradient has been computed. It does not wait for the other workers."""
        turn, piece = self.turn, self._pieces.popleft()
        assert turn is not None
        self.between_steps = True
        if MODES[turn.view.sync.mode].has_periods:
            self._learner.step_locally(piece)
            if not self._session.goes_on(turn, piece.batch, len(piece.positions)):
                self._learner.abandon_period()
                return self.drop_turn()
            if self._pieces:
                return None
        self._session.finish(turn, *self._learner.send(turn))
        return self.drop_turn()

    def advance(self) -> Turn:
        """Waits until the model has the values that follow the last `end`, and returns their turn.

        `begin` does this too. Call it earlier if code between two steps must see the updated model.
        """
        if self.turn is None:
            while again := self._learner.send_again(turn := self._session.next_turn()):
                self._session.finish(turn, *again)
            self.turn = turn
            self.view, self.steps_done = turn.view, turn.step
            self.done = turn.step >= turn.view.last_step(self._model)
            if self.done:
                self._session.report_steps(wait=True)
                self._session.begin("finishing")
            self._learner.load(turn)
        elif self._pieces and MODES[self.turn.view.sync.mode].has_periods:
            self.steps_done = self._pieces[0].batch
        return self.turn

    def pause(self) -> None:
        """Says that the time until the next `begin` goes to the script's own work.

        That time then does not count when the workers' speeds are compared.
        """
        if not self.done:
            self._paused = True
            self._session.clock.turn_to(Use.SCRIPT)

    def restart_turn(self) -> None:
        """Forgets the pieces of a turn that has not been pushed, so that `begin` deals them out anew."""
        self._pieces.clear()

    def drop_turn(self) -> None:
        """Forgets the present turn. It is for a caller that has finished the turn with the session itself."""
        self.turn, self.done = None, False
        self._pieces.clear()

    def _open(self, turn: Turn) -> None:
        if not turn.skipped or self._learner.computes_skipped_steps:
            self._pieces.extend(self._split.of(turn))
        self._learner.open(turn, tuple(self._pieces))
        if not self._pieces:  # The servers wait for every worker, so this one pushes a gradient of no weight.
            hyper = self._learner.idle_options(turn)
            self._session.push(turn, self._session.plan.chunks, 0, hyper)
            self._session.finish(turn, 0, None, hyper)
            self.drop_turn()
