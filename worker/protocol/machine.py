"""A worker as a state machine: events in, effects out, and no socket or thread inside.

This file has the worker's half of a view change. `exchange` has the step, and `lookups` has the requests
for rows of tables. A worker enters a view with servers like this:

1. `Activate` comes. The machine leaves its old view at once, so the pushes of a step that is still being
   computed are dropped, and so are late replies.
2. It asks the computing thread to map the new view's shared memory, and waits for `Mapped`.
3. It pulls the chunks that it lacks. When the last one has `Arrived`, the computing thread has its next turn.

Where a part of each version lives on the workers, `AskState` comes before all that, and the computing thread
answers it. `Activate` then names the files that this worker lacks, and its turn waits for those too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import Download, is_lost
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Member, View
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.exchange import Exchange
from pscluster.worker.protocol.shelf import File, Shelf

if TYPE_CHECKING:
    from pscluster.worker.protocol.lookups import Lookups

WINDOW_CHUNKS, WINDOW_BYTES_ON_ONE_HOST = 2, 4 << 20


def first_window(view: View) -> int:
    """Returns how many pushes may be on their way to one server, until the link shows that it needs more."""
    hosts = {member.host for member in view.members.values()}
    return WINDOW_CHUNKS if len(hosts) > 1 else max(1, WINDOW_BYTES_ON_ONE_HOST // (4 * view.chunk_values))


class TeamMemory(Protocol):
    """The outboxes of the workers that share memory with this one. `Outboxes` maps the real ones."""

    def enter(self, view: View) -> None: ...

    def __contains__(self, worker: str) -> bool: ...

    def read(self, worker: str, push: m.Push, payloads: Payloads) -> list[Floats]:
        """Returns the arrays that a notice points to. Raises OSError if the worker is gone."""


class Worker:
    """Owns the worker's place in the job's views, its exchange and its lookups.

    The network thread calls it, or the simulator does. The computing thread never does: it posts events, and
    is given the effects that are tasks.
    """

    def __init__(
        self,
        me: Member,
        team_memory: TeamMemory,
        clock: Callable[[], float],
        window: Callable[[View], int] = first_window,
    ) -> None:
        self._me, self._team_memory, self._clock, self._window = me, team_memory, clock, window
        self._welcomed = self._mirrored = False
        self.holds_model = False
        """Whether the worker trains alone, or is about to. It then has the only copy of the model."""
        self._saving: e.Saving | None = None
        self._exchange: Exchange | None = None
        self._lookups: Lookups | None = None
        self._activated = 0
        """The number of the newest view that a coordinator has activated."""
        self._entering: m.Activate | None = None
        """The order that waits for the computing thread to map its view's memory."""
        self._entered = 0
        """The number of the last view that the exchange has entered."""
        self._early: list[e.Called] = []
        """What the team has sent in a view that this worker has yet to enter."""
        self._ready = m.Ready()
        self._frozen: File | None = None
        self._newest = 0
        """The number of the newest view that this worker has heard of. The next three fields belong to it."""
        self._shelf = Shelf(None)
        self._download: Download | None = None
        self._fetched: dict[str, bytearray] = {}

    @property
    def has_state(self) -> bool:
        """Whether the job may need this worker's computing thread in order to be saved."""
        return self.holds_model or bool(self._ready.model and self._ready.model.worker_state)

    def handle(self, event: e.Event) -> list[e.Effect]:
        """Returns the effects, which must be carried out in their order."""
        match event:
            case e.Replied():
                return self._from_peer(*event)
            case e.Computed():
                if event.view == self._newest:
                    self._shelf.passed(event.step)
                return [*self._exchange.push(*event)] if self._exchange else []
            case e.ComputedRows():
                return [*self._exchange.push_rows(*event)] if self._exchange else []
            case e.Asked(question):
                assert self._lookups is not None, "the model has no tables"
                return [*self._lookups.ask(question), *self._answer()]
            case e.Called():
                return self._from_team(event)
            case e.Ordered(message, arrays):
                return self._obey(message, arrays)
            case e.Report(sends):
                return [*sends]
            case e.Joined():
                return self._join(*event)
            case e.Redeclared(frozen):
                return [e.Declare(replace(self._ready, frozen=frozen))]
            case e.Shelved(view, step, files, offer, for_peers):
                if view != self._newest:
                    return []
                blocks = self._shelf.put(step, files, for_disk=bool(offer), for_peers=for_peers)
                return [*blocks, *([Send(COORDINATOR, offer)] if offer else ())]
            case e.Seeded(view, parts):
                return [e.Connect(view), *parts]
            case e.Mapped():
                return self._enter(event)
            case e.Unmappable(view, peer):
                return [Send(COORDINATOR, m.Broken(view, peer.id))]
            case e.Saving():
                self._saving = event
                return []

    def _join(self, ready: m.Ready, mirrored: bool, frozen: File | None) -> list[e.Effect]:
        self._ready, self._mirrored, self._frozen = ready, mirrored, frozen
        if ready.model and ready.model.tables:
            from pscluster.worker.protocol import lookups

            self._lookups = lookups.Lookups(ready.model)
        return [e.Declare(ready)]

    # A view change.

    def _obey(self, message: m.Message, arrays: list[Floats]) -> list[e.Effect]:
        match message:
            case m.Welcome():
                first, self._welcomed = not self._welcomed, True  # Each new coordinator sends one.
                return [message] if first else []
            case m.AskState(view):
                self._leave_view()
                self._hear_of(view.number)
                return [*self._ask_again(None), e.TellState(view)]
            case m.Assignment():
                return [message]
            case m.Read() | m.Block() | m.Release():
                self._hear_of(message.view)  # A view that only saves the job may begin with a `Read`.
                return self._move_files(message) if message.view == self._newest else []
            case m.Arm() if self._ready.model and self._ready.model.worker_state:
                return [message]
            case m.Prepare():
                self._leave_view()
                self.holds_model, self._saving = True, None
                return [e.Hold(message)]
            case m.Seed(view):
                self._leave_view()
                return [*self._ask_again(None), e.MakeSeed(view)]
            case m.Activate():
                return self._activate(message)
            case m.Stored(view) if self._saving and self._saving.view == view:
                # The computing thread is not needed for this, so a checkpoint goes on during a long step.
                return [*self._saving.snapshots.stored()]
        return [e.ForHolder(message, arrays)] if self.holds_model else []

    def _hear_of(self, view: int) -> None:
        if view > self._newest:
            self._newest, self._shelf, self._download, self._fetched = view, Shelf(self._frozen), None, {}

    def _move_files(self, message: m.Read | m.Block | m.Release) -> list[e.Effect]:
        if isinstance(message, m.Read):
            return [*self._shelf.read(message)]
        if isinstance(message, m.Release):
            if message.step is None:
                return [message]
            self._shelf.release(message.step)
            return []
        try:
            if self._download is None:
                raise Refused("a block that was not asked for")
            if is_lost(message):  # A later view finds the owner in a loop again, or leaves this worker out.
                return [Send(COORDINATOR, m.Broken(message.view, message.asked.owner))]
            self._download.take(message)
        except Refused as why:
            return [e.Refusal(message, str(why))]
        if not message.asked.offset:
            self._fetched[message.asked.file] = bytearray(message.size)
        start = message.asked.offset
        self._fetched[message.asked.file][start : start + len(message.data)] = message.data
        if not self._download.done:
            return [Send(COORDINATOR, read) for read in self._download.ask()]
        files, self._download, self._fetched = self._fetched, None, {}
        return [e.Fetched(self._newest, files)]

    def _leave_view(self) -> None:
        """Stops the exchange, so that nothing is written to the weights while they are mapped anew."""
        self._entering = None
        if self._exchange:
            self._exchange.pause()

    def _activate(self, order: m.Activate) -> list[e.Effect]:
        view = order.next
        if view.number <= self._activated or view.number < self._newest:
            return []
        self._activated = view.number
        self._hear_of(view.number)
        effects: list[e.Effect] = [e.Entering(order)]
        if order.fetch:
            self._download = Download(view.number, self._me.id, order.stamp.step, order.fetch)
            effects += [Send(COORDINATOR, read) for read in self._download.ask()]
        if view.solo:  # `Prepare` has made it leave its old view.
            return [*effects, e.TrainAlone(view, order.stamp.step)]
        self._leave_view()
        self._entering, self.holds_model, self._saving = order, False, None
        return [*effects, e.Connect(view), *self._ask_again(view), e.MapMemory(view)]

    def _ask_again(self, view: View | None) -> list[e.Effect]:
        """Repeats an open request for rows, since the computing thread does no task until it has them."""
        return [*self._lookups.enter(view), *self._answer()] if self._lookups else []

    def _enter(self, mapped: e.Mapped) -> list[e.Effect]:
        if self._entering is None or self._entering.next.number != mapped.view:
            return []  # The job has moved on while the memory was being mapped.
        order, self._entering = self._entering, None
        view, stamp = order.next, order.stamp
        payloads = mapped.payloads
        window = self._window(view) * 4 * (payloads.codec or payloads.plan).length(0)
        if self._exchange is None or self._exchange.payloads.plan is not payloads.plan:
            self._exchange = Exchange(self._me, payloads, mapped.buffers, window, self._clock)
        elif self._exchange.payloads is not payloads:
            self._exchange.follow(payloads, mapped.buffers, window)
        exchange = self._exchange
        self._team_memory.enter(view)
        pulls = exchange.activate(view, stamp, order.behind)
        present = [chunk for chunk in exchange.chunks if chunk not in exchange.missing]
        effects: list[e.Effect] = [*pulls, e.Arrived(view, stamp.step, present, not exchange.missing)]
        self._entered, early, self._early = view.number, self._early, []
        for call in early:
            effects += self._from_team(call)
        return effects

    # Within a view.

    def _from_team(self, call: e.Called) -> list[e.Effect]:
        sender, message, arrays = call
        if not isinstance(message, m.Push | m.Pull):
            return [e.Refusal(message, f"an unexpected {type(message).__name__}")]
        if message.view > self._entered:
            self._early.append(call)
            return []
        if isinstance(message, m.Push) and self._exchange and sender in self._team_memory:
            try:
                arrays = self._team_memory.read(sender, message, self._exchange.payloads)
            except OSError:
                return [Send(COORDINATOR, m.Broken(message.view, sender))]
        return self._from_peer(sender, message, arrays)

    def _from_peer(self, sender: str, message: m.Message, arrays: list[Floats]) -> list[e.Effect]:
        try:
            if self._lookups and isinstance(message, m.Rows):
                self._lookups.handle(sender, message, arrays)
                return self._answer()
            return self._exchange_with(self._exchange, sender, message, arrays) if self._exchange else []
        except Refused as why:
            return [e.Refusal(message, str(why))]

    def _exchange_with(
        self, exchange: Exchange, sender: str, message: m.Message, arrays: list[Floats]
    ) -> list[e.Effect]:
        """Wakes the computing thread only for a complete version, unless it has a use for each chunk."""
        missing = len(exchange.missing)
        effects: list[e.Effect] = [*exchange.handle(sender, message, arrays)]
        complete = not exchange.missing
        view = exchange.view
        if view and len(exchange.missing) < missing and (complete or self._mirrored or view.overlaps):
            assert isinstance(message, m.Values)
            chunks = message.chunks if message.chunks[0] in exchange.chunks else ()  # Buckets are left out.
            rest = message.form, message.handout, message.furthest
            effects.append(e.Arrived(view, message.step, chunks, complete, *rest))
        return effects

    def _answer(self) -> list[e.Effect]:
        answer = self._lookups.take() if self._lookups else None
        return [answer] if answer else []
