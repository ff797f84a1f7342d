"""How the workers of a framework's script come to the same figures, by way of the coordinator."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any

from pscluster.common.protocol.messages import Evaluate, Use
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.frameworks.role import Role
from pscluster.worker.torch.job import Job
from pscluster.worker.torch.join import latest_job
from pscluster.worker.torch.loop.script_loop import ScriptLoop
from pscluster.worker.torch.state.figures import checksum_of
from pscluster.worker.torch.state.variables import script_frames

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


class Consensus(Role):
    """Owns the evaluation that is under way. It is the part of `Driver` that needs no open pass."""

    job: Job
    """`Driver.join` sets this."""
    _turn: Turn | None = None
    """That of the last step."""
    _race: tuple[str, float] | None = None
    """The evaluation's key, and when this worker will next ask whether another has finished it."""

    def agree(self, evaluate: Callable[[], Any], name: str = "") -> Any:
        """Every worker evaluates, and all get the plain values of the one that is first to finish.

        So unlike devices never disagree on an early stop, and with `check_race` a slow one holds up nobody.
        A worker that catches up gets what the job got at that place.
        """
        job = latest_job()
        if not (job and job._loop and self.shares_steps) or self._race:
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
        if not (own.loop and own.spec and self.caught_up and self.shares_steps and self.has_peers):
            return text
        assert isinstance(own.session, Session)
        key = f"barrier {self.job._evaluation_key(0)}"
        deadline = time.monotonic() + own.spec.cluster.step_timeout
        own.session.clock.turn_to(Use.BLOCKED)
        while not (self.is_chief or self._ask(key, "") or time.monotonic() > deadline):
            if own.session.sees_new_view(BARRIER_SECONDS):
                break
        text = self._ask(key, text)
        self._loop.resume()
        return text

    def offer(self, own: Mapping[str, Any]) -> None:
        """Comes before the step's last `step`, and lets the sums for `sum_up` travel with the gradient."""
        self.job._training.figures.add({**own, _NAMES: checksum_of(own)})

    def sum_up(self, own: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the sums of all workers for the last step, whatever names they give. All must call it.

        Those that were offered have come with the gradient, unless there was no room or the names differ.
        Otherwise the coordinator adds them up, without those of a worker that is lost just then.
        """
        turn, session, loop = self._turn, self._participant.session, self._participant.loop
        if not (turn and loop and self.shares_steps and len(turn.view.workers) > 1) or turn.view.overlaps:
            return own
        # A worker without samples may have other names, and weighs too little to spoil the figures' checksum.
        totals = self.job._training.figures.totals
        names = totals.get(_NAMES, -1) / len(turn.view.workers)
        if self.job._training.figures.are_of_all and abs(names - checksum_of(own)) < 2e-6:
            return {name: totals[name] for name in own}
        assert isinstance(session, Session)
        members = [seat.member.id for seat in turn.view.workers]
        present = {seat.member.id for seat in (loop.view or turn.view).workers}
        sums: dict[int, dict[str, float]] = {at: {} for at, one in enumerate(members) if one not in present}
        sums[members.index(session.me.id)] = {name: float(value) for name, value in own.items()}
        key, began = f"sums {self._loop.learner.pushed_in} {turn.step}", time.monotonic()
        use = session.clock.turn_to(Use.BLOCKED)
        while (answer := session.assignment(Evaluate(key, len(members), 0, sums))).batches:
            waited, goes_on = time.monotonic() - began, session.goes_on(turn, self._participant.steps_done)
            is_late = waited > (SUM_SECONDS if goes_on else SUM_SECONDS_IN_A_CHANGE)
            sums = {at: {} for at in range(len(members)) if is_late} | sums
            time.sleep(min(waited / 4, POLL_SECONDS))
        session.clock.turn_to(use)
        return answer.totals

    @property
    def _loop(self) -> ScriptLoop:
        assert self.job._loop is not None
        return self.job._loop

    def _ask(self, key: str, text: str) -> str:
        session = self._participant.session
        assert isinstance(session, Session)
        return session.assignment(Evaluate(key, 1, 1, {0: {}} if text else {}, text)).text


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
