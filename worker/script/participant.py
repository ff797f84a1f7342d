"""A script's place in its job, which `pscluster.torch` and `pscluster.Client` build on."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from pscluster.common.errors import Ended, InputError
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import View
from pscluster.common.spec.job import JobSpec, TrainSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.common.spec.validate import validate
from pscluster.common.tables.terms import check_tables
from pscluster.worker.runtime.offline_session import Alone
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.training.batch_split import Piece, Work
from pscluster.worker.training.sample_order import BatchOrder

MAX_LOGGED_NAMES = 64
_RESERVED = ("step", "time", "loss", "train_loss", "samples_per_second")


class Place:
    """A script's place in its job. Under plain `python` it is the whole job."""

    def __init__(
        self, session: Session | Alone, spec: JobSpec | None = None, welcome: m.Welcome | None = None
    ) -> None:
        self.session, self.spec = session, spec
        self._script_seed = welcome.script_seed if welcome else 0
        self.has_peers = bool(welcome and not welcome.alone)
        self.sync = spec.sync if spec else SyncSpec.model_validate({})
        self.model: Model | None = None
        self.turn: Turn | None = None
        """The turn that has been handed out and not finished; after the last step, the final one."""
        self.done = False
        self.broke_off = False
        """The script has left its loop with `break` or `return`."""
        self.between_steps = False
        """The script has ended a step and not asked for the next batch. No restart repeats these lines."""
        self.steps_done = 0
        self._view: View | None = None
        self._logged: set[str] = set()

    def train(self, **from_script: Any) -> TrainSpec:
        """The job's `train` section, with the script's values for the keys that the job leaves out."""
        from_job = self.spec.train.model_dump(exclude_unset=True, exclude_none=True) if self.spec else {}
        if from_job.keys() & {"steps", "epochs"}:
            from_script |= {"steps": None, "epochs": None}
        given = {key: value for key, value in from_script.items() if value is not None}
        try:
            return validate(TrainSpec, given | from_job, ())
        except InputError as error:
            raise InputError(f"{'.'.join(map(str, error.key))}: {error}") from None

    def join(self, model: Model, initial: Callable[[], Floats], marks: m.Marks = (), **devices: Any) -> Model:
        """Returns the model as the servers know it. `devices` are the options of `Session.join`."""
        if self.model is not None:
            raise InputError("this script has joined the job already; a job trains one model, once")
        self.model = model = self.sync.declare(replace(model, script_seed=self._script_seed))
        if misfit := self.sync.misfit(model.steps):
            raise InputError(f"{'.'.join(map(str, misfit.place))}: {misfit}")
        check_tables(model)
        me = self.session.me.id
        self.work = Work(model, me, lambda view: view.group(me), self._count)
        self._order = order = BatchOrder(model.samples or model.batch, model.batch, model.seed, model.shuffle)
        drop_last = model.last_batch == "dropped"
        self.steps_per_epoch = order.samples // order.batch if drop_last else order.steps_per_epoch
        self.session.join(m.Ready(model, model.samples or 0, marks=marks), initial, **devices)
        return model

    def next_turn(self) -> Turn:
        """Sets `done` if the turn holds the final version, on which nothing is computed."""
        assert self.model is not None
        self.turn = turn = self.session.next_turn()
        self._view, self.steps_done = turn.view, turn.step
        self.done = turn.step >= turn.view.last_step(self.model)
        if self.done:
            self.session.report_steps(wait=True)
            self.session.begin("finishing")
        return turn

    def own_seed(self, common: object) -> int | None:
        """56 bits that no other worker and no other start has, from a value that they may all have.

        It is None for a lone worker at step 0, which draws what the plain script would.
        """
        assert self.turn is not None
        if self.turn.view.solo and not self.turn.step:
            return None
        key = f"{common} {self.session.me.name} {self.turn.step}"
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])

    def break_off(self) -> None:
        """The other workers need not wait while this one runs the code after its loop."""
        self.broke_off = True
        self.session.begin("finishing")
        if isinstance(self.session, Session) and self.turn and not (self.done or self.turn.view.solo):
            self.session.quit(self.turn)

    @property
    def is_chief(self) -> bool:
        if self._view is None:
            raise InputError("there is no chief before the first step; ask inside the loop, or after it")
        return self._view.workers[0].member.id == self.session.me.id

    def indices(self, piece: Piece) -> npt.NDArray[np.int64]:
        (epoch, number), part = divmod(piece.batch, self.steps_per_epoch), piece.positions
        return self._order.indices(epoch * self._order.steps_per_epoch + number)[part.start : part.stop]

    def _count(self, view: View, batch: int) -> int:
        order = self._order
        return min(order.batch, order.samples - batch % self.steps_per_epoch * order.batch)

    def log(self, figures: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in figures.items():
            if name in _RESERVED:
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
        if numbers:
            self.session.log(self.steps_done, numbers)

    def conclude(self, session: Session, failure: str = "") -> None:
        """The script is over, and may have raised a `failure` after its loop. Stays until the model is saved.

        A script that broke off ends the job.
        """
        if self.model is None:
            raise InputError(
                "the script ended without training, since it never joined the job; "
                "loop over job.batches() of pscluster.torch, or use pscluster.Client"
            )
        reached = self.turn or session.next_turn()
        turn = reached
        while True:
            if turn.step < reached.step:
                raise Ended(1, "the job went back to a checkpoint after the script's end", restart=True)
            if turn.view.workers[0].member.id == session.me.id != reached.view.workers[0].member.id:
                raise Ended(1, "the chief was lost, so the code after the loop runs again", restart=True)
            if turn.step == turn.view.last_step(self.model):
                session.evaluated(turn, {}, failure)
            else:
                session.quit(turn)
            turn = session.next_turn()


launched: Place | None = None
"""The place of the script that this process runs as a worker."""


def place() -> Place:
    """The launched script's place; or, under plain `python`, a new job of this process alone."""
    return launched or Place(Alone())
