"""What the adapters of all frameworks share: their way into the job, and their view of its steps."""

import contextlib
import json
import numbers
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pscluster.common.errors import Ended, InputError
from pscluster.common.protocol.messages import Evaluate
from pscluster.common.protocol.modes import MODES
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.script.participant import RESERVED_NAMES, participant
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.data.plain_draws import PlainDraws
from pscluster.worker.torch.frameworks.cures import reworded
from pscluster.worker.torch.job import Job
from pscluster.worker.torch.join import join, latest_job
from pscluster.worker.torch.loop.batches import ScriptBatches
from pscluster.worker.torch.loop.learner import PassPlace
from pscluster.worker.torch.loop.script_loop import ScriptLoop
from pscluster.worker.torch.state.figures import LOSS, LOSS_WEIGHT
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training, updates_on_workers
from pscluster.worker.torch.state.variables import pass_over_package, script_frames

POLL_SECONDS = 0.25
"""So often, a worker that evaluates asks whether another has finished."""
SUM_SECONDS, SUM_SECONDS_IN_A_CHANGE = 30.0, 2.0
"""So long, `sum_up` waits for another worker's figures; and so long once a new view has come."""
_NAMES = "  checksum of the names"
"""This figure sorts before all others, so it has one place on all workers, whatever else they give."""
BARRIER_SECONDS = 0.05
"""So often, one that waits for the chief asks whether that has come."""


class Overtaken(BaseException):
    """Ends an evaluation whose result another worker has already given. `Driver.agree` catches it."""


class Driver:
    """Owns a framework's `Job`. The adapter calls it in place of `join`, `job.batches` and `job.step`.

    A framework counts its own steps, but a step may be done again and a joiner begins in the middle. So the
    adapter moves the framework's counters only when `step` returns true, and gives them to joiners as
    `state`. Outside sync mode there is no such state, and the counters follow `job.steps_done`.
    """

    job: Job
    """`join` sets this."""

    def __init__(self, *packages: ModuleType, cures: Mapping[str, str]) -> None:
        """The variables in these packages' functions are not the script's. `cures` are as for `reworded`."""
        self._participant = own = participant()
        own.reword = lambda text: reworded(text, cures)
        own.has_framework, mode = True, MODES[own.sync.mode]
        self.mode, self.is_lockstep = mode.name, mode.is_lockstep
        self.on_workers = updates_on_workers(own, servable=False, has_tables=False)
        self.sees_gradient = self.on_workers or mode.has_periods
        """Whether this worker runs the optimiser, so that `step` can call its `before_update`."""
        self.on_lead: Callable[[], None] = lambda: None
        """It is called when this worker has become the chief, and so also at the start. That may be within
        `step`, when the model has moved on and the adapter's counters have not."""
        self._has_led, self._draws = False, PlainDraws()
        self._batches: ScriptBatches | None = None
        self._race: tuple[str, float] | None = None
        self._turn: Turn | None = None
        """That of the last call of `step`."""
        for package in packages:
            pass_over_package(package)
        if own.spec and "batch" in own.spec.train.model_fields_set:
            raise InputError(
                "train.batch does not apply to a framework's script, which plans its steps from its own "
                "batch size; remove the key, and set the size in the script"
            )

    @property
    def is_chief(self) -> bool:
        return self._participant.is_chief

    @property
    def has_peers(self) -> bool:
        """False in a job without servers, which can never have a second worker."""
        return self._participant.has_peers

    @property
    def has_joined(self) -> bool:
        """Whether the first loop has been opened."""
        return self._participant.loop is not None

    @property
    def is_new_run(self) -> bool:
        """False if the run has a checkpoint, or has begun without this worker. It is known before `join`."""
        return not (self._participant.welcome.stored or self._participant.welcome.is_late)

    @property
    def run_number(self) -> int:
        """A random number that all workers of a run have alike, also on a resume."""
        return self._participant.welcome.script_seed

    def is_first_on_host(self) -> bool:
        """True on one worker of each host. The others wait until that one has joined."""
        return self._participant.take_host_turn()

    def at_late_lead(self, make_up: Callable[[], None]) -> None:
        """`make_up` is called if the chief is lost after this worker's script has ended."""
        self._participant.before_rerun = make_up

    @property
    def workers(self) -> int:
        """How many workers the job starts with."""
        return self._participant.welcome.workers

    @property
    def caught_up(self) -> bool:
        return not self._participant.is_catching_up

    @property
    def train(self) -> TrainSpec:
        """The job's own `train` section."""
        return self._participant.train()

    @property
    def training(self) -> Training:
        return self.job._training

    def join(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        *,
        scaler: torch.amp.GradScaler | None,
        clip_norm: float | None,
        state: Mapping[str, Any],
        export: str,
        overflow_holds_schedule: bool,
    ) -> None:
        """`clip_norm` is for servers that run the optimiser. Elsewhere, `before_update` must clip."""
        self.job = join(
            model,
            list(optimizers),
            scheduler=list(schedulers),
            scaler=scaler,
            clip_norm=None if self.sees_gradient else clip_norm,
            state=state if self.is_lockstep else None,
            export=export,
        )
        loop_state = self.job._training.state
        loop_state.waits_for_update = bool(overflow_holds_schedule and self.on_workers and loop_state.scaler)

    def keep_apart(self, things: Sequence[Any]) -> None:
        """The adapter has these objects' state in its own, so the job must not find them in the script."""
        self.job._joined += things

    # The loop.

    def open_loop(
        self,
        loader: DataLoader[Any],
        grouping: Grouping,
        *,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> None:
        """Begins one pass over the loader, or so many epochs or steps. Only sync mode has further loops."""
        settings = dict.fromkeys(("batch", "micro_batch", "pieces", "seed", "shuffle"))
        settings |= {"epochs": epochs, "steps": steps}
        if self.is_lockstep:
            state = self.wait_for_chief(torch.get_rng_state().numpy().tobytes().hex())
            self._draws.begin_loop(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
            grouping.draws = self._draws
        self._batches = self.job._open_loop(loader, settings, {}, grouping, drop_last=False, batched=False)

    def next_pass(self) -> tuple[Any] | None:
        """Returns the next pass's samples in a tuple, or None at the loop's end. It may load the state."""
        assert self._batches is not None
        self._draws.set_aside()
        try:
            found = (next(self._batches),)
        except StopIteration:
            found, self._batches = None, None
        if not found or not (self.has_peers or self._participant.model.pieces):
            self._draws.take_up()  # A lone worker's passes draw what one process's would.
        self._note_lead()
        return found

    @contextlib.contextmanager
    def outside_pass(self) -> Iterator[None]:
        """Surrounds code that one process would run between two batches, and here in an open pass."""
        self._draws.take_up()
        yield
        if self.has_peers:
            self._draws.set_aside()

    def close_loop(self, *, raised: bool = False) -> None:
        """Ends the loop before its last step, as `break` or an exception would."""
        batches, self._batches = self._batches, None
        if batches and raised:
            batches.close()
        elif batches:
            self._draws.set_aside()
            batches.finish()
            self._participant.leave_loop(for_good=True)
        self._draws.take_up()

    def decided(self, choice: int) -> int:
        """After a loop, returns `choice`; or, on a worker that catches up, what the job has chosen there."""
        progress = self._loop.progress
        figures = progress.recorded_figures() or {"choice": float(choice)}
        progress.note_figures(figures)
        return int(figures["choice"])

    @property
    def is_at_limit(self) -> bool:
        """Whether the job's `train.steps` or `train.epochs` leave a further loop no batch."""
        return self._loop.progress.is_at_limit

    def scale(self, factor: float) -> None:
        """Changes the loop's `Grouping.scale` from the open pass on. It must come before backward."""
        self._loop.learner.rescale(factor)

    @property
    def place(self) -> PassPlace:
        return self._loop.learner.place

    @property
    def share_of_batch(self) -> float:
        """How much the open pass's loss counts in that of its loader's batch. It is known after backward.

        The shares of a batch's passes add up to 1 over all workers.
        """
        return self._loop.learner.share_of_loss()

    @property
    def count_of_loss(self) -> float:
        """What the open pass's loss is the mean over: its targets, or else its samples."""
        return self._loop.learner._count_of_loss()

    @property
    def loss_is_sum(self) -> bool:
        """Whether the open pass's loss is a sum over its samples. It is known after backward."""
        return self._loop.learner.watch.is_sum

    @property
    def has_whole_gradient(self) -> bool:
        """Whether the open pass's `.grad` is all that the update will see, as on a lone worker."""
        return not self._loop.learner.watch.is_partial

    @property
    def has_next_step(self) -> bool:
        """Whether the loop goes on after the step that has just ended. A stream is read to find that out."""
        return self._loop.progress.has_batch()

    def add(self, sums: Mapping[str, Any]) -> None:
        """Adds the open pass's figures to the step's `totals`. All workers must give the same names."""
        counts = self.place.piece.counts
        self.job._training.figures.add(sums if counts else dict.fromkeys(sums, 0.0))

    def step(
        self,
        loss: Tensor | None,
        *,
        weight: float | None = None,
        before_update: Callable[[], object] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> bool:
        """Ends a pass, and returns whether the model has moved on, as `job.step` does.

        If this worker `sees_gradient`, `before_update` runs when `.grad` is the whole step's, and unscaled.
        """
        clips = [before_update] if before_update and self.sees_gradient else []
        return self.update(loss, weight, Update(None, optimizer, clips))

    def update(self, loss: Tensor | None, weight: float | None, update: Update) -> bool:
        """Is `step` for an adapter that says more about the update."""
        self._turn = self._participant.loop.turn if self._participant.loop else None
        self._draws.set_aside()
        stepped = self.job._step(loss, weight, update)
        if stepped or not (self.is_lockstep and self.place.is_last):  # What follows a void step runs again.
            self._draws.take_up()
        self._note_lead()
        return stepped

    @property
    def totals(self) -> dict[str, Any]:
        """The sums of the last step: of all workers if they run the optimiser, and otherwise of this one."""
        return self.job._training.figures.totals

    def offer(self, own: Mapping[str, Any]) -> None:
        """Comes before the step's last `step`, and lets the sums for `sum_up` travel with the gradient."""
        self.job._training.figures.add({**own, _NAMES: _checksum(own)})

    def sum_up(self, own: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the sums of all workers for the last step, whatever names they give. All must call it.

        Those that were offered have come with the gradient, unless there was no room or the names differ.
        Otherwise the coordinator adds them up, without those of a worker that is lost just then.
        """
        turn, session, loop = self._turn, self._participant.session, self._participant.loop
        if not (turn and loop and self.is_lockstep and len(turn.view.workers) > 1):
            return own
        # A worker without samples may have other names, and weighs too little to spoil the figures' checksum.
        names = self.totals.get(_NAMES, -1) / len(turn.view.workers)
        if self.job._training.figures.are_of_all and abs(names - _checksum(own)) < 2e-6:
            return {name: self.totals[name] for name in own}
        assert isinstance(session, Session)
        members = [seat.member.id for seat in turn.view.workers]
        present = {seat.member.id for seat in (loop.view or turn.view).workers}
        sums: dict[int, dict[str, float]] = {at: {} for at, one in enumerate(members) if one not in present}
        sums[members.index(session.me.id)] = {name: float(value) for name, value in own.items()}
        key, began = f"sums {turn.view.number} {turn.step}", time.monotonic()
        while (answer := session.assignment(Evaluate(key, len(members), 0, sums))).batches:
            waited, goes_on = time.monotonic() - began, session.goes_on(turn, self._participant.steps_done)
            is_late = waited > (SUM_SECONDS if goes_on else SUM_SECONDS_IN_A_CHANGE)
            sums = {at: {} for at in range(len(members)) if is_late}
            time.sleep(min(waited / 4, POLL_SECONDS))
        return answer.totals

    @property
    def loss(self) -> Any:
        """The last step's loss, from the same workers as `totals`. It is None if no pass has given one."""
        totals = self.totals
        return totals[LOSS] / totals[LOSS_WEIGHT] if totals.get(LOSS_WEIGHT) else None

    @property
    def was_skipped(self) -> bool:
        """Whether an overflow has held the last step's schedule back."""
        return self.job._training.state.was_skipped

    # Between steps.

    def agree(self, evaluate: Callable[[], Any], name: str = "") -> Any:
        """Every worker evaluates, and all get the plain values of the one that is first to finish.

        So unlike devices never disagree on an early stop, and with `check_race` a slow one holds up nobody.
        A worker that catches up gets what the job got at that place.
        """
        job = latest_job()
        if not (job and job._loop and self.is_lockstep) or self._race:
            return evaluate()
        progress = job._loop.progress
        call = progress.next_call(f"{name} {[frame.f_lineno for frame in script_frames()]}")
        if (text := progress.recorded_result(call)) is not None:
            return json.loads(text)
        if job.caught_up and self.has_peers:
            result = json.loads(text := self._run_race(f"{name} {job._evaluation_key(0)}", evaluate))
            job._loop.resume()
        else:
            text = json.dumps(result := evaluate(), default=_plain)
        progress.note_result(call, text)
        return result

    def _run_race(self, key: str, evaluate: Callable[[], Any]) -> str:
        self._race = key, time.monotonic() + POLL_SECONDS
        try:
            return self._ask(key, json.dumps(evaluate(), default=_plain))
        except Overtaken as overtaken:
            return str(overtaken)
        finally:
            self._race = None

    def check_race(self) -> None:
        """Comes before each batch of an evaluation. Raises Overtaken if another worker has finished it."""
        if self._race and time.monotonic() >= self._race[1]:
            key = self._race[0]
            if text := self._ask(key, ""):
                raise Overtaken(text)
            self._race = key, time.monotonic() + POLL_SECONDS

    def wait_for_chief(self, text: str = "passed") -> str:
        """Between two loops, waits until the chief has come to the same line, and returns its `text`.

        If the view changes meanwhile, all workers get the text of the first that notices.
        """
        own = self._participant
        if not (own.loop and own.spec and self.caught_up and self.is_lockstep and self.has_peers):
            return text
        assert isinstance(own.session, Session)
        key = f"barrier {self.job._evaluation_key(0)}"
        deadline = time.monotonic() + own.spec.cluster.step_timeout
        while not (self.is_chief or self._ask(key, "") or time.monotonic() > deadline):
            if own.session.sees_new_view(BARRIER_SECONDS):
                break
        text = self._ask(key, text)
        self._loop.resume()
        return text

    def restart(self, reason: str) -> NoReturn:
        """Starts this worker's script again. No step is lost, even if all workers do so."""
        self._participant.fail()
        assert isinstance(self._participant.session, Session)
        self._participant.session.rescue(always=True)
        raise Ended(1, reason, restart=True, planned=True)

    def weights(self) -> dict[str, Tensor]:
        """Returns the model's live tensors by name, without those that `export` leaves out."""
        return self.job._exports.tensors(self.job._training.model)

    def log(self, figures: Mapping[str, Any]) -> None:
        """Shows a framework's figures on the dashboard, as far as they are numbers and there is room."""
        for name, value in figures.items() if self._participant.loop else ():
            name = re.sub(r"[^\w./@-]+", "_", str(name)).lstrip("./@-")[:64]
            name = f"logged_{name}" if name in RESERVED_NAMES else name
            is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
            if name and is_number and self._participant.has_room_for(name):
                self._participant.log({name: value})

    @property
    def _loop(self) -> ScriptLoop:
        assert self.job._loop is not None
        return self.job._loop

    def _ask(self, key: str, text: str) -> str:
        session = self._participant.session
        assert isinstance(session, Session)
        return session.assignment(Evaluate(key, 1, 1, {0: {}} if text else {}, text)).text

    def _note_lead(self) -> None:
        if self.is_chief and not self._has_led:
            self._has_led = True
            self.on_lead()


def _checksum(sums: Mapping[str, Any]) -> float:
    return zlib.crc32("\n".join(sorted(sums)).encode()) / 2**32


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
