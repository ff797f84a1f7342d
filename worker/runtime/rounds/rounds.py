"""A worker's steps on its own copy of the model, and the rounds that run behind them.

To the servers a round is a step like any other: every chunk is pushed once, and the replies make the next
version. But the worker's own steps do not wait for it, so they go on through a view change too. A version is
named after a step that every worker had reached when the round began, so it has all the steps before that.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

from pscluster.common.errors import Ended, JobFailed
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import ENDLESS, Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.spec.sync import Outer, SyncSpec
from pscluster.worker.protocol import events as e
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.own_state import Handover, OwnState
from pscluster.worker.runtime.rounds.anchor import Anchor
from pscluster.worker.runtime.rounds.replica import Replica
from pscluster.worker.runtime.rounds.schedule import Round, fragments_of, patience

LAG_PERIODS, LAG_STEPS = 2, 32
"""A worker that is behind the furthest by more than both of these leaves out the steps between them."""


class Overlapping(NamedTuple):
    """What a worker brings to a job whose views may overlap the exchange with the steps."""

    replica: Callable[[], Replica]
    outer: Callable[[View, bool], Outer]
    """Returns the outer rule in a view, given whether the round ends a loop."""
    background: Executor
    """It has one thread, which prepares and packs the pushes."""

    @classmethod
    def of(cls, sync: SyncSpec, replica: Callable[[], Replica]) -> "Overlapping | None":
        """Returns None for a job that never overlaps."""
        if not sync.may_overlap:
            return None
        return cls(replica, sync.outer_round, ThreadPoolExecutor(1, "rounds"))


class Surroundings(NamedTuple):
    """What `Rounds` needs of the `Turns` that owns it."""

    member_id: str
    model: Model
    plan: Plan
    own: OwnState
    memory: Callable[[], HostMemory]
    post: e.Post

    def report(self, message: m.Message) -> None:
        self.post(e.Report([m.Send(m.COORDINATOR, message)]))


class Rounds:
    """Owns the worker's position in the job, and the round that is under way. `Turns` calls it.

    It lasts through view changes for as long as the worker has the versions that the views go on from.
    """

    def __init__(self, around: Surroundings, given: Overlapping, view: View, version: int) -> None:
        self._around, self._given, self._model = around, given, around.model
        self.replica = given.replica()
        self._anchor = Anchor(around.plan, self.replica, servers_average=self._model.updates_on_workers)
        self._is_anchored = False
        """Where workers have state, the model itself has the agreed weights until a loop's first step."""
        self.view, self.version, self.position = view, version, version
        """`position` is the number of the step that comes next."""
        self.is_in_view = False
        self._fragments = fragments_of(around.plan)
        self._round: Round | None = None
        self._next_start: int | None = None
        self._last_length: int | None = None
        self._weight, self._counted = 0.0, [0.0] * len(self._fragments)
        """The weight of all steps so far; and for each fragment, of those that a version has."""
        self._is_settling = False
        self._settled_at: int | None = version
        """The position at which the model itself has the agreed weights, until the next step."""
        self._hyper: Hyper = ()
        self._skipped = 0
        self._jobs: list[Future[None]] = []
        self.due: Handover | None = None
        """It is set while the step at `position` has yet to be handed out."""

    # Views.

    def leave_view(self) -> None:
        """A round whose replies have all come still counts, since other workers may be in the next."""
        if self.is_in_view and self._round and self._round.has_all_come:
            self._finish_round(self._round)
        self.is_in_view = False
        self._wait_for_jobs()

    def enter(self, view: View, version: int, values: Floats, handover: Handover) -> None:
        """Goes on from a view's first version. `values` are the servers' part of that."""
        self.view, under_way, self._round = view, self._round, None
        if under_way and handover.how == "stepped":
            under_way.version, under_way.reply = version, values
            self._finish_round(under_way)
        elif under_way:
            for fragment in self._fragments[: under_way.merged]:
                self._anchor.take_back(fragment)
            self._next_start = self.position
        self._wait_for_jobs()
        if not self._model.updates_on_workers:
            self._anchor.values[:] = values[: self._around.plan.size]
            if not self._is_anchored:
                self._anchor.write_to_model()
            self._is_anchored = True
        self.replica.coarsen(self._anchor.values)  # A joiner gets them in the model's types.
        position = self.position if handover.position is None else handover.position
        self.position, self.is_in_view = min(position, view.last_step(self._model)), True

    def arrive(self, arrived: e.Arrived, reply: Floats) -> None:
        assert self._round is not None, "a reply follows its push"
        self._round.arrived.update(arrived.chunks)
        self._round.version, self._round.furthest, self._round.reply = arrived.step, arrived.furthest, reply

    # Steps.

    def step(self, weight: float, hyper: Hyper, absent: Collection[int]) -> None:
        """Applies the step's gradient to the replica. One that is not finite is left out."""
        self._hyper, self.position, self.due = hyper, self.position + 1, Handover("stepped", {})
        self._settled_at = None
        if self.replica.step(hyper, absent):
            self._weight, self._skipped = self._weight + weight, 0
            return
        self._skipped += 1
        self._around.report(m.NonFinite(self.view.number, self.position - 1, (self._around.member_id,)))
        if self._skipped >= self._model.max_skipped:
            raise JobFailed(
                f"the gradient was not finite at step {self.position - 1}, as in the {self._skipped - 1} "
                "before. Lower optimizer.lr"
            )

    def tend(self, *, settling: bool) -> bool:
        """Pushes and merges what is due. Returns whether the worker may go on, and need not wait for news.

        One that is `settling` waits until the model has the agreed weights, with every worker's steps so far.
        """
        self._is_settling = settling
        if not self._is_anchored and (self.position > self.version or not settling):
            self._anchor.read_from_model()
            self._is_anchored = True
        if self._next_start is None:
            self._next_start = self.position + -(-self.view.sync.stride // len(self._fragments))
        while self.is_in_view and self._do_next(settling):
            pass
        if settling:
            return self._settle()
        due = self._round.next_merges_at if self._round else self._next_start
        steps = ENDLESS if self.view.end == ENDLESS else self._model.steps
        return self.position < due + patience(self.view.sync, steps, self._last_length)

    @property
    def is_at_end(self) -> bool:
        return self.position >= self.view.last_step(self._model)

    @property
    def awaits_last_round(self) -> bool:
        return (self.is_at_end or self._is_settling) and self._settled_at != self.position

    def agreed(self) -> Floats | None:
        """Returns the agreed weights, or None if they are the model's own."""
        self._wait_for_jobs()
        return self._anchor.values if self._is_anchored else None

    # One round.

    def _do_next(self, settling: bool) -> bool:
        """Returns False if nothing is due."""
        current, position = self._round, self.position
        self._wait_for_jobs(only_finished=True)
        if current is None:
            assert self._next_start is not None
            if position <= self.version or not (settling or position >= self._next_start):
                return False
            self._begin_round()
        elif current.can_merge and (settling or position >= current.next_merges_at):
            self._merge_next(current)
            if current.merged == len(self._fragments):
                self._finish_round(current)
                self._catch_up(current, settling)
        elif not current.has_all_left and (settling or position >= current.next_leaves_at):
            self._push_next(current, settling)
        else:
            return False
        return True

    def _begin_round(self) -> None:
        """Versions alternate between two buffers by their number, so they are an odd number apart."""
        until = self.position - (self.position - self.version + 1) % 2
        self._round = Round(self._fragments, self.position, self.view.sync.stride, until)
        self._next_start = self.position + self.view.sync.stride
        self._around.own.finished(Stamp(until, self.view.number))

    def _push_next(self, current: Round, settling: bool) -> None:
        number = len(current.weights)
        current.weights.append(self._weight)
        chunks, weight = self._fragments[number], self._weight - self._counted[number]
        if not self._anchor.take(chunks):
            raise Ended(1, "its weights are not finite, so it takes another worker's", restart=True)
        reach = current.until, current.until
        push = e.Computed(self.view.number, self.version, chunks, weight, self._hyper, (), reach)
        outer = self._given.outer(self.view, settling) if weight else None
        self._jobs.append(self._given.background.submit(self._send, push, outer, self._around.memory()))

    def _send(self, push: e.Computed, outer: Outer | None, memory: HostMemory) -> None:
        """Runs in the background. Each chunk leaves as soon as it is ready."""
        for chunk in push.chunks:
            self._anchor.prepare(chunk, outer, memory.gradient)
            if outer and (codec := memory.payloads.packer(push.step)):
                self._anchor.pack(chunk, outer, codec, memory.gradient, memory.packed)
            self._around.post(push._replace(chunks=(chunk,)))

    def _merge_next(self, current: Round) -> None:
        assert current.reply is not None
        self._anchor.merge(self._fragments[current.merged], current.reply)
        current.merged += 1

    def _finish_round(self, current: Round) -> None:
        assert current.reply is not None
        while current.merged < len(self._fragments):
            self._merge_next(current)
        self._jobs.append(self._given.background.submit(self._anchor.commit, current.reply))
        self._round, self.version, self._counted = None, current.version, current.weights
        self._last_length = self.position - current.start
        if self.is_in_view:
            self._around.own.take(self.view, self.version)

    def _catch_up(self, finished: Round, settling: bool) -> None:
        """A script's state must move with its position, so that worker asks for another's."""
        if settling or finished.furthest - self.position <= max(LAG_PERIODS * finished.stride, LAG_STEPS):
            return
        if self._model.worker_state:
            self._around.own.lags = True
            self._around.report(m.Drifted(self.view.number, lags=True))
        else:  # It takes the last step, since only a worker that has come to the end by a step settles.
            self.position = min(finished.furthest, self.view.last_step(self._model) - 1)

    def _settle(self) -> bool:
        if self.version < self.position:
            return False
        if (agreed := self.agreed()) is not None:
            self.replica.coarsen(agreed)
            self._anchor.write_to_model()
        self._is_anchored, self._next_start = not self._model.worker_state, None
        self._is_settling, self._settled_at = False, self.position
        return True

    def _wait_for_jobs(self, *, only_finished: bool = False) -> None:
        """Raises what a job has raised."""
        while self._jobs and (self._jobs[0].done() or not only_finished):
            self._jobs.pop(0).result()
