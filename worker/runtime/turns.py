"""Carries out the protocol machine's tasks on the computing thread, and makes a turn of each version.

These are the tasks that touch the worker's device or its memory map, which the network thread must not.
Nothing here waits or opens a socket, so the simulator runs this code too.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pscluster.common.codec.feedback import Attempt
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Send
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Member, Stamp, View
from pscluster.common.tables.terms import Limits
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.exchange import seed
from pscluster.worker.protocol.heartbeat import BeatNow, TableSizes
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.local_shard import Holder, MakeHolder
from pscluster.worker.runtime.own_state import Handover, OwnState, StateSource
from pscluster.worker.runtime.pool.device import Block
from pscluster.worker.runtime.rounds.rounds import Overlapping, Rounds, Surroundings

if TYPE_CHECKING:
    from pscluster.common.codec.host import Encoder
    from pscluster.worker.runtime.pool.pool import Pool
    from pscluster.worker.runtime.tables import ServedTables, Tables

ENCODED_AT_ONCE = 4
"""Chunks that are packed before they are posted, so that packing and sending overlap."""

Aim = Literal["step", "settle", "leave"]
"""What a script is about to do: take a step, get the agreed weights at its loop's end, or leave that loop."""


class Turn(NamedTuple):
    """One attempt at a step. If the view changes meanwhile, its pushes are dropped and a new turn comes."""

    view: View
    step: int
    weights: Any
    """Version `step` as a flat array, to be read only. It is on the host, unless the turn `is_local`."""
    gradient: Any
    """The flat array to fill, in the same place as `weights`."""
    batch: int
    """The number of the batch to compute on. It is `step`, except in async mode."""
    upcoming: int | None = None
    """In async mode, the batch that will most likely follow."""
    handover: Handover = Handover("stepped", {})
    block: Block | None = None
    """In a pool, the parameters' gradients go here, in place of `gradient`. If that is the job's only pool,
    their mean is here too when the next turn begins, unless the block has been vacated."""

    @property
    def skipped(self) -> bool:
        """Whether an earlier attempt was not finite, so that this one must change nothing."""
        return self.batch in self.view.skipped

    @property
    def is_local(self) -> bool:
        """Whether the worker applies its gradient by itself, and pushes nothing for this step."""
        return self.view.solo or self.view.overlaps

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.view.number, self.step, self.view.skipped)


class Mirror(Protocol):
    """Keeps a device's copy of the weights. A session calls its methods within `next_turn` and `absorb`."""

    def release(self) -> None:
        """Lets go of the host's buffers, which are about to be mapped anew."""

    def attach(self, memory: HostMemory) -> None:
        """Takes the host's buffers, once they are mapped. Their codec may have changed."""

    def arrived(self, stamp: Stamp, chunks: Sequence[int], weights: Floats, form: m.Form) -> None:
        """`stamp` has the present view. If it changes, the version that was arriving stays incomplete.

        `weights` has the chunks whole. If they came packed, the memory's `changes` has that as well.
        """


class Equipment(NamedTuple):
    """What a worker brings to its job, apart from the model."""

    initial: Callable[[], Floats]
    """Returns version 0 as a flat array."""
    make_memory: Callable[[Payloads], HostMemory]
    make_holder: MakeHolder
    limits: Limits
    """These bound the tables of a worker that holds them itself."""
    mirror: Mirror | None
    served: "ServedTables | None"
    state: StateSource | None = None
    form_pool: "Callable[[View, Plan], Pool | None] | None" = None
    """It waits for the pool's other workers, and returns None if the view can take no step."""
    overlapping: Overlapping | None = None


class Turns:
    """Owns the host's buffers, a lone worker's holder, and the turn that is due.

    `Session` calls it on the computing thread. It reaches the protocol machine only through `post`.
    """

    def __init__(self, me: Member, model: Model, equipment: Equipment, post: e.Post) -> None:
        self._me, self._model, self._equipment, self._post = me, model, equipment, post
        self.plan: Plan | None = None
        self.holder: Holder | None = None
        """It exists while the worker trains alone, or prepares to."""
        self._memory: HostMemory | None = None
        self._encoder: Encoder | None = None
        self._pool: Pool | None = None
        self._due: Turn | None = None
        self.rounds: Rounds | None = None
        """It exists while the exchange overlaps the steps. `_due` then has only a view's first version."""
        self.own = OwnState(me.id, equipment.state, post)

    @property
    def tables(self) -> "Tables | None":
        return self.holder.tables if self.holder else self._equipment.served

    @property
    def is_urgent(self) -> bool:
        """Whether a turn is due that must be taken before any further task.

        That is so where workers have state. The job cannot go on before they answer, and a worker that has
        finished its step can do so without fetching another's state.
        """
        return self._model.worker_state and (self.has_version or bool(self.rounds and self.rounds.due))

    @property
    def has_version(self) -> bool:
        """Whether a version is here, with all its files and its pool's sum, and has had no turn."""
        return self._due is not None and self.own.is_complete and not (self._pool and self._pool.is_summing)

    def take(self) -> Turn | None:
        """Returns the turn that is due, once. Do all waiting tasks first, since one may call the turn off."""
        if self._due and self.has_version and not (self.holder and not self.holder.may_go_on):
            turn, self._due, held = self._due, None, self.own.held
            turn = turn._replace(handover=self.own.take(turn.view, turn.step))
            if not turn.view.overlaps:
                return turn
            # A worker with state is told whether it has the version. Another may have a rival attempt at it.
            return self._enter_rounds(turn, self._model.worker_state or held == self.own.held)
        return self._take_step(None)

    def tend(self, aim: Aim, *, has_news: bool) -> bool | None:
        """Keeps the rounds going between a script's steps. Returns None if a task must be done first.

        Otherwise it returns whether the turn still holds. Only a view's first version makes it void.
        """
        if self.rounds is None or self.has_version:
            return False
        if has_news:
            return None
        goes_on = (
            not self.own.frozen_unsaved if aim == "leave" else self.rounds.tend(settling=aim == "settle")
        )
        self.own.lend()  # It comes second, so that a checkpoint at a loop's end has the agreed weights.
        return goes_on or None

    def _enter_rounds(self, first: Turn, may_keep: bool) -> Turn | None:
        """A worker whose state the view replaces, or that has had no rounds, begins them at its version."""
        rounds, handover = self.rounds, first.handover
        if rounds and (handover.how == "stepped" or (handover.how == "kept" and may_keep)):
            rounds.due = Handover(rounds.due.how if rounds.due else "kept", handover.files)
        else:
            assert self.plan and self._equipment.overlapping, "the job's settings allow for this mode"
            around = Surroundings(
                self._me.id, self._model, self.plan, self.own, self._host_memory, self._post
            )
            rounds = self.own.ahead = Rounds(around, self._equipment.overlapping, first.view, first.step)
            self.rounds, rounds.due = rounds, handover
        rounds.enter(first.view, first.step, first.weights, handover)
        return self._take_step(first.weights)

    def _take_step(self, on_host: Floats | None) -> Turn | None:
        """A worker with state must come to a place where it can lend that, so it waits only in `check`."""
        rounds = self.rounds
        if not (
            rounds and rounds.due and (self._model.worker_state or rounds.tend(settling=rounds.is_at_end))
        ):
            return None
        replica, step, handover, rounds.due = rounds.replica, rounds.position, rounds.due, None
        weights = on_host if replica.weights is None else replica.weights
        return Turn(rounds.view, step, weights, replica.gradient, step, handover=handover)

    def _host_memory(self) -> HostMemory:
        assert self._memory is not None
        return self._memory

    def _leave_rounds(self, rounds: Rounds, task: e.NewView) -> None:
        """The worker's steps go on through a view change, unless that ends the mode.

        One that is to fetch another's state keeps its own until that has come, since the other may die.
        """
        rounds.leave_view()
        if isinstance(task, e.TellState):
            if not task.view.overlaps or task.view.tensors != rounds.view.tensors:
                self.own.stand_apart()
        elif isinstance(task, e.Entering) and not task.order.next.overlaps:
            self.own.ahead = None

    def do(self, task: e.Task) -> None:
        """Only `Arrived` may be done in the middle of a turn."""
        if isinstance(task, e.Arrived):
            return self._arrive(task)
        if isinstance(task, e.NewView):
            self._due = None
            if self.rounds:
                self._leave_rounds(self.rounds, task)
        self._carry_out(task)
        if self.rounds and self.own.ahead is None:
            self.rounds, self._host_memory().gradient[:] = None, 0  # A step may count on zeros there.

    def _carry_out(self, task: e.Task) -> None:
        match task:
            case e.TellState(view):
                if self._pool and self._pool.is_summing:
                    self.own.abandon_step()
                    self._pool.is_summing = False
                self.own.tell(view)
            case e.Entering(order):
                self.own.enter(order)
            case e.Fetched():
                self.own.fetched(task)
            case m.Release():
                self.own.frozen_saved(task)
            case m.Arm():
                self.own.arm(task)
                if self.holder and not self._model.updates_on_workers:
                    self._report(self.holder.handle(task, []))
            case e.Hold(order):
                self._hold(order)
            case e.ForHolder(message, arrays) if self.holder:
                self._report(self.holder.handle(message, arrays))
            case e.MakeSeed(view):
                self._seed(view)
            case e.TrainAlone(view, step):
                self._due = self._lone_turn(view, step)
            case e.MapMemory(view):
                self._map(view)

    def push(
        self,
        turn: Turn,
        chunks: Sequence[int],
        weight: float,
        hyper: Hyper,
        absent: Sequence[int] = (),
        *,
        packed: bool = False,
    ) -> None:
        """Posts finished chunks of the gradient, and first packs them if the step has a codec."""
        if not chunks or not self._memory or turn.is_local:
            return
        pool, computed = self._pool, e.Computed(turn.view.number, turn.step, chunks, weight, hyper, absent)
        if packed:
            self._post(computed)
        elif not turn.block:
            self._pack_and_post(turn.view, computed)
        elif pool and pool.view == turn.view.number:
            pool.push(computed)

    def _pack_and_post(self, view: View, computed: e.Computed) -> None:
        """Takes chunks that are in the outbox. In a pool, the thread that sums calls this."""
        memory, encoder, chunks = self._memory, self._encoder, computed.chunks
        assert memory is not None
        codec = memory.payloads.packer(computed.step)
        if not (codec and encoder and computed.weight):
            return self._post(computed)
        attempt = Attempt(view.number, computed.step, view.skipped)
        for start in range(0, len(chunks), ENCODED_AT_ONCE):
            some = chunks[start : start + ENCODED_AT_ONCE]
            for chunk in some:
                values = memory.gradient[memory.payloads.plan.span(chunk)]
                encoder.encode(attempt, chunk, values, computed.absent, memory.packed[codec.span(chunk)])
            self._post(computed._replace(chunks=some))

    def finish(self, turn: Turn, weight: float, hyper: Hyper, absent: Sequence[int] = ()) -> None:
        """Ends a turn. If that `is_local`, its gradient is applied here, and the next turn is due at once."""
        absent = absent if weight else range(len(self._model.tensors))
        if self.rounds:
            return self.rounds.step(weight, hyper, absent)
        self.own.finished(Stamp(self._model.after(turn.step), turn.view.number))
        if self.holder:
            applied, sends = self.holder.step(hyper, absent)
            self._due = self._lone_turn(turn.view, turn.step + 1) if applied else None
            self._report(sends)
        elif self._equipment.served:
            self._equipment.served.end_turn(turn.view, turn.step)

    def finish_burst(self, turn: Turn, steps: int, *, halted: bool) -> None:
        """Ends a turn in which a lone worker's device has applied several steps by itself."""
        assert self.holder is not None
        self._report(self.holder.advance(steps, halted=halted))
        self._due = None if halted else self._lone_turn(turn.view, turn.step + steps)

    def _plan_for(self, view: View) -> Plan:
        self.plan = view.plan(self._model, self.plan)
        return self.plan

    def _seed(self, view: View) -> None:
        parts = seed(view, self._plan_for(view), self._equipment.initial())
        if not (view.solo and self.holder):
            return self._post(e.Seeded(view, parts))
        for _, part, arrays in parts:
            self._report(self.holder.handle(part, list(arrays)))

    # With servers.

    def _map(self, view: View) -> None:
        """Maps the view's shared memory. A view with other tensors gets new buffers."""
        self.holder, mirror, served = None, self._equipment.mirror, self._equipment.served
        if served:
            served.enter(view)
        if len(view.team(self._me)) > 1:
            # The relay's kernels take time to load, and the network thread must not stand still for that.
            importlib.import_module("pscluster.worker.protocol.relay")
        memory, plan = self._memory, self._plan_for(view)
        if not self._change_pool(view, plan):
            return None
        is_new = memory is None or memory.payloads.plan is not plan
        if memory is None or is_new:
            memory = self._equipment.make_memory(Payloads(view.applied_to(self._model), plan))
        differs = memory.payloads.model.sync != view.in_force
        if (stale := memory.stale(view)) or is_new or differs:
            if mirror:
                mirror.release()
            if differs:
                memory.follow(Payloads(view.applied_to(self._model), plan))
            if is_new or differs:
                self._encoder = memory.payloads.encoder()
            self._memory, unreachable = memory, memory.remap(stale)
            if mirror:
                mirror.attach(memory)
            if unreachable:
                return self._post(e.Unmappable(view.number, unreachable))
        if self._pool:
            self._pool.start(memory.gradient, functools.partial(self._pack_and_post, view))
        self._post(e.Mapped(view.number, memory.payloads, memory.buffers))

    def _change_pool(self, view: View, plan: Plan) -> bool:
        """Returns False if this worker has a pool in the view, and that has not come about."""
        pool, self._pool = self._pool, None
        again = self._memory.gradient if pool and self._memory and view.resends else None
        if pool:
            pool.close(again)
        if self._me.id not in view.pooled:
            return True
        assert self._equipment.form_pool is not None
        self._pool = self._equipment.form_pool(view, plan)
        if self._pool and again is not None:
            self._pool.take_gradient(again)
        return self._pool is not None

    def _arrive(self, arrived: e.Arrived) -> None:
        assert self._memory is not None
        view, step, chunks, complete, form, handout, _ = arrived
        weights = self._memory.buffers.version(step)
        if self.rounds and self.rounds.is_in_view:
            return self.rounds.arrive(arrived, weights)
        if (mirror := self._equipment.mirror) and not view.overlaps:
            mirror.arrived(Stamp(step, view.number), chunks, weights, form)
        if not complete:
            self._due = None
        elif handout and handout.batch is not None:
            self._due = Turn(view, step, weights, self._memory.gradient, handout.batch, handout.upcoming)
        else:
            block = self._pool.block if self._pool else None
            self._due = Turn(view, step, weights, self._memory.gradient, step, block=block)

    # Without servers.

    def _hold(self, order: m.Prepare) -> None:
        view = order.next
        if self.holder is None:
            self.holder = self._equipment.make_holder(self._me.id, self._model, self._plan_for(view))
            self.holder.keep_tables(self._model, view, self._equipment.limits)
        sends = self.holder.handle(order, [])
        if not self.holder.tables:  # A checkpoint reads the live rows of tables, so only this thread may.
            self._post(e.Saving(view.number, self.holder.snapshots))
        self._report(sends)

    def _lone_turn(self, view: View, step: int) -> Turn:
        assert self.holder is not None
        return Turn(view, step, self.holder.weights, self.holder.gradient, step)

    def _report(self, sends: Sequence[Send]) -> None:
        """Posts what the holder has for the coordinator."""
        if self.holder and self.holder.tables:
            self._post(TableSizes(self.holder.tables.keeper.figures()))
            if any(isinstance(send.message, m.RowsSaved) for send in sends):
                self._post(BeatNow())  # The last status then has the final figures.
        if sends:
            self._post(e.Report(sends))
