"""A script's part in its job, which `pscluster.torch` and `pscluster.Client` both build on."""

import contextlib
import hashlib
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.model.tensors import ENDLESS, Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import View
from pscluster.common.spec.job import JobSpec, TrainSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.common.spec.validate import validate
from pscluster.common.tables.terms import check_tables
from pscluster.worker.runtime.interface import BaseSession
from pscluster.worker.runtime.offline_session import OfflineSession
from pscluster.worker.runtime.session import Session
from pscluster.worker.training.batch_split import BatchSplit, Piece
from pscluster.worker.training.loop import Learner, StepLoop
from pscluster.worker.training.sample_order import BatchOrder, Epochs, Order

MAX_LOGGED_NAMES = 64
RESERVED_NAMES = ("step", "time", "loss", "train_loss", "samples_per_second")


class Participant:
    """Joins the job for a script, logs its figures, and ends its part.

    Under plain `python` it is the whole job. A script first calls `declare` and then `join`.
    """

    # `declare` sets these.
    model: Model
    """The model as the servers know it."""
    split: BatchSplit
    order: Order
    """The batches of the script's present loop."""

    def __init__(
        self,
        session: BaseSession,
        spec: JobSpec | None = None,
        welcome: m.Welcome | None = None,
        had_sigterm: Callable[[], bool] = lambda: False,
    ) -> None:
        self.session, self.spec = session, spec
        self.sync = spec.sync if spec else SyncSpec.model_validate({})
        self.welcome = welcome or m.Welcome("", "", alone=True)
        self.has_peers = not self.welcome.alone
        self.is_catching_up = False
        """Whether the script is passing through loops that the job has already been through."""
        self.had_no_batch = False
        """Whether the script's last loop has yielded nothing."""
        self.is_needed = True
        """It is False while other workers have the state that this one has yet to load."""
        self.sets_up_as_chief = False
        """Whether the script has been started again so as to run the lines that only a chief runs first."""
        self.has_framework = False
        """Whether a framework's adapter runs the loop."""
        self.pass_samples = 0
        """The size of the pass that is under way, if a smaller one would give the same model."""
        self.loop: StepLoop | None = None
        """It is None until the script has joined."""
        self.before_joining: Callable[[], None] = lambda: None
        self.before_rerun: Callable[[], None] = lambda: None
        """It is called when this worker, whose script has ended, must take the chief's place."""
        self.reword: Callable[[str], str] = str
        """It puts a message's cure into the terms of the script's framework."""
        self.take_host_turn: Callable[[], bool] = lambda: True
        self._had_sigterm, self._broke_off = had_sigterm, False
        self._close_loop: weakref.WeakMethod[Callable[[], None]] | None = None
        self._logged: set[str] = set()

    def train(self, **from_script: Any) -> TrainSpec:
        """Returns the job's `train` section, with the script's values for the keys that it leaves out."""
        from_job = self.spec.train.model_dump(exclude_unset=True, exclude_none=True) if self.spec else {}
        if from_job.keys() & {"steps", "epochs"}:
            from_script |= {"steps": None, "epochs": None}
        given = {key: value for key, value in from_script.items() if value is not None}
        try:
            return validate(TrainSpec, given | from_job, ())
        except InputError as error:
            raise InputError(f"{'.'.join(map(str, error.key))}: {error}") from None

    def limit(self, length: int, per_epoch: int, first: int, first_epoch: int) -> int:
        """Returns a loop's length. The job's `train.steps` and `train.epochs` limit all loops together."""
        train = self.spec and self.spec.train
        if train and train.steps is not None:
            return min(length, max(train.steps - first, 0))
        if train and train.epochs is not None:
            return min(length, max(train.epochs - first_epoch, 0) * per_epoch)
        return length

    def declare(self, model: Model, order: Order | None = None) -> None:
        """Settles what the script trains. Raises InputError if the job's mode cannot train that."""
        if self.loop:
            raise InputError("this script has joined the job already; a job trains one model, once")
        self.model = model = self.sync.declare(replace(model, script_seed=self.welcome.script_seed))
        if misfit := self.sync.misfit(model.steps):
            raise InputError(f"{'.'.join(map(str, misfit.place))}: {misfit}")
        check_tables(model)
        me = self.session.me.id
        self.split = BatchSplit(
            model, me, lambda view: view.group(me), lambda _, batch: self.order.count(batch)
        )
        shuffled = BatchOrder(model.samples or model.batch, model.batch, model.seed, model.shuffle)
        self.order = order or Epochs(shuffled, model.steps)

    def join(
        self,
        learner: Learner,
        initial: Callable[[], Floats],
        marks: m.Marks = (),
        digest: str = "",
        lockstep: str = "",
        **devices: Any,
    ) -> StepLoop:
        """Tells the coordinator that this worker is ready. `digest` is that of its frozen tensors.

        `lockstep` says why its steps cannot overlap the exchange, if so. `devices` are the options of
        `Session.join`.
        """
        self.before_joining()
        self.loop = StepLoop(self.session, self.model, self.split, learner)
        self.session.join(
            m.Ready(self.model, self.model.samples or 0, marks=marks, frozen=digest, lockstep=lockstep),
            initial,
            **devices,
        )
        return self.loop

    @property
    def steps_done(self) -> int:
        return self.loop.steps_done if self.loop else 0

    @property
    def is_chief(self) -> bool:
        if not (self.loop and self.loop.view):
            return self.welcome.leads or self.welcome.alone or self.sets_up_as_chief
        return self._leads(self.loop.view) and not self.is_catching_up

    @property
    def has_left_loop(self) -> bool:
        """Whether the script has taken the job's last step, or has left its loop with `break` or `return`."""
        return not self.is_catching_up and (self._broke_off or bool(self.loop and self.loop.done))

    @property
    def is_spare(self) -> bool:
        """Whether the script's last lines may fail here without harm.

        A framework's script was written for one process, and may read what only the chief has saved.
        """
        return self.has_framework and self.has_left_loop and not self.is_chief

    @property
    def lacks_set_up(self) -> bool:
        """Whether this is a framework's chief that began as another worker, and so may lack a logger, say."""
        return self.has_framework and self.is_chief and not (self.welcome.leads or self.sets_up_as_chief)

    def was_left_out(self) -> bool:
        """Whether what the script has just raised may come of values that were not the job's."""
        view = self.loop.view if self.loop else None
        if view is None or self.has_left_loop or not isinstance(self.session, Session):
            return False
        with contextlib.suppress(Ended, JobFailed):
            return self.session.was_left_out(view)
        return False

    def indices(self, piece: Piece) -> npt.NDArray[np.int64]:
        """Returns the dataset's indices of the piece's samples."""
        return self.order.indices(piece.batch)[piece.positions.start : piece.positions.stop]

    def own_seed(self, common: object) -> int | None:
        """Derives 56 bits that no other worker and no other start has, from a value that they may all have.

        Returns None for a lone worker at step 0, which should draw what the plain script would.
        """
        assert self.loop and self.loop.view
        if self.loop.view.solo and not self.steps_done:
            return None
        key = f"{common} {self.session.me.name} {self.steps_done}"
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])

    def log(self, figures: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in figures.items():
            if name in RESERVED_NAMES:
                raise InputError(
                    f"the job records {name!r} itself; log yours under another name, like test_{name}"
                )
            if not re.fullmatch(r"\w[\w./@-]{0,63}", name):
                raise InputError(f"cannot log {name!r}: a name has up to 64 letters, digits and . / @ - _")
            try:
                numbers[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"cannot log {name}: it is a {type(value).__name__}, not one number"
                ) from None
        self._logged.update(numbers)
        if len(self._logged) > MAX_LOGGED_NAMES:
            raise InputError(f"a script may log {MAX_LOGGED_NAMES} names; keep the step out of a name")
        if numbers and not self.is_catching_up:
            self.session.log(self.steps_done, numbers)

    def has_room_for(self, name: str) -> bool:
        """Whether `log` would take a figure of this name, if the name is well formed."""
        return name in self._logged or len(self._logged) < MAX_LOGGED_NAMES

    def enter_loop(self) -> None:
        self._broke_off = False

    def leave_loop(self, *, for_good: bool) -> None:
        """Notes that the script is outside its loop.

        After a `break` that is `for_good`, the job is saved at this step, without waiting for the script.
        """
        assert self.loop is not None
        loop, session, self._broke_off = self.loop, self.session, True
        if for_good and isinstance(session, Session) and loop.turn and not self._had_sigterm():
            # A worker that has the state must hand it over. If the job ends meanwhile, `conclude` hears that.
            with contextlib.suppress(Ended, JobFailed):
                while (turn := loop.advance()).view.last_step(self.model) != ENDLESS and not loop.done:
                    session.report(m.Quit(turn.view.number, turn.step, final=not self.model.worker_state))
                    if not (turn.view.solo or self.model.worker_state):
                        break
                    loop.drop_turn()
                session.lend()
        session.begin("finishing")

    def at_failure(self, close_loop: Callable[[], None]) -> None:
        """`fail` will call this method, if its object still exists."""
        self._close_loop = weakref.WeakMethod(close_loop)

    def fail(self) -> None:
        """Ends a loop that the script still holds after an exception."""
        if self._close_loop and (close := self._close_loop()):
            with contextlib.suppress(Exception):  # The device may be past use.
                close()

    def restart(self, reason: str, report: m.Message | None = None) -> NoReturn:
        """Starts this worker's script again. No step is lost, even if all workers do so."""
        assert isinstance(self.session, Session)
        self.fail()
        if report:
            self.session.report(report)
        self.session.rescue(always=True)
        raise Ended(1, reason, restart=True, planned=True)

    def conclude(self, session: Session, failure: str = "", *, is_cut_short: bool = False) -> None:
        """Stays in the job after the script's end, until the model is saved. It ends by raising `Ended`.

        A script that stopped before the last step ends the job there. `failure` is what the script raised
        after its loop. A script that `is_cut_short` leaves the end, or any further loop, to the others.
        """
        if self.loop is None:
            raise InputError(
                "the script ended without training, since it never joined the job; "
                "loop over job.batches() of pscluster.torch, or use pscluster.Client. With a framework, use "
                "pscluster.transformers.distribute, pscluster.lightning.Strategy or the Accelerator of "
                "pscluster.accelerate"
            )
        if self._had_sigterm() and not self.loop.done:  # The script's own handler has cut it short.
            session.rescue()
            raise Ended(0, "it was asked to leave")
        if self.is_catching_up:
            cure = "validate with job.evaluate, or put `if not job.caught_up: continue`"
            if self.has_framework:
                cure = "with Accelerate put `if not accelerator.caught_up: continue`"
            raise InputError(
                "the script ended before it reached the job's present step. A worker that joins or resumes "
                f"passes through the earlier loops without training, so {cure} after the loop; on a resume, "
                "do not shorten the script"
            )
        turn = reached = self.loop.turn or session.next_turn()
        while True:
            if turn.step < reached.step:
                raise Ended(1, "the job went back to a checkpoint after the script's end", restart=True)
            if self._leads(turn.view) and not self._leads(reached.view):
                self.before_rerun()
                session.rescue(always=self.model.worker_state)
                raise Ended(1, "the chief was lost, so the code after the loop runs again", restart=True)
            is_last = turn.step == turn.view.last_step(self.model)
            if is_last and not session.settle():  # A loop that an exception has ended has yet to do that.
                turn = session.next_turn()
                continue
            session.lend()
            if is_last:
                session.evaluated(turn, {}, failure)
            elif is_cut_short:
                session.rescue(always=True)
                raise Ended(0, "the chief runs the rest of the script")
            else:
                session.report(m.Quit(turn.view.number, turn.step))
            turn = session.next_turn()

    def _leads(self, view: View) -> bool:
        return view.workers[0].member.id == self.session.me.id


_launched: Participant | None = None


def set_participant(own: Participant) -> None:
    """A worker process calls this before it runs the script."""
    global _launched
    _launched = own


def participant() -> Participant:
    """Returns the launched script's participant; or, under plain `python`, a job of this process alone."""
    return _launched or Participant(OfflineSession())
