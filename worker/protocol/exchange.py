"""A worker's half of a step, as a state machine: no socket or thread inside, and the clock is passed in."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.modes import MODES, shares_weights
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Member, Stamp, View
from pscluster.common.tables.terms import bucket_chunks
from pscluster.worker.protocol.window import Window

if TYPE_CHECKING:
    from pscluster.common.codec.host import HostCodec
    from pscluster.worker.protocol.relay import Relay

NOTICE_CHUNKS = 8
"""A notice names at most so many chunks, so that replies begin while the server works on the rest."""


def seed(view: View, plan: Plan, initial: Floats) -> list[Send]:
    """Returns the messages that give version 0 to every owner of every chunk."""
    sends = []
    for chunk in plan.chunks:
        part = m.Part(view.number, Stamp(0, view.number), chunk, (0,) * len(plan.segments[chunk]))
        sends += [Send(owner, part, [initial[plan.span(chunk)]]) for owner in view.owners(chunk)]
    return sends


class Route(NamedTuple):
    """Names the member to which a worker pushes a chunk, and from which it gets the chunk's versions."""

    peer: Member
    mapped: bool
    """Whether the worker reads the chunk's weights in the peer's memory."""


def routes(view: View, me: Member, chunks: range) -> dict[int, Route]:
    """Routes each chunk to its primary; or, where that would cross the network, to the team's lead."""
    members, lead, found = view.members, view.team(me)[0], {}
    is_shared = shares_weights(view.in_force)
    for chunk in chunks:
        primary = members[view.owners(chunk)[0]]
        direct = is_shared and me.shares_memory(primary)
        found[chunk] = Route(primary, direct) if direct or lead.id == me.id else Route(lead, True)
    return found


class Buffers(NamedTuple):
    """The host memory that an exchange works on: the gradient that it sends, and two versions."""

    model: Model
    outbox: Floats
    weights: Sequence[Floats]
    changes: Floats | None = None
    """Holds each chunk's last packed reply, for a GPU that unpacks it by itself."""
    stays_packed: range = range(0)
    """The chunks of a mean that only the GPU reads, so that the host need not unpack them."""

    def version(self, step: int) -> Floats:
        """Returns a version's buffer. Async mode uses only one, since no reply precedes the whole push."""
        return self.weights[0 if MODES[self.model.sync.mode].hands_out_batches else self.model.slot(step)]


class Exchange:
    """Pushes from the outbox, fills the weights, and knows which chunks are missing. `Worker` calls it.

    The routes that are `mapped` must have been mapped before `activate`. Only notices travel on those: they
    are messages with no array, which say that a chunk is ready in shared memory.
    """

    def __init__(
        self, me: Member, payloads: Payloads, buffers: Buffers, window: int, clock: Callable[[], float]
    ) -> None:
        self._me, self._plan, self._clock = me, payloads.plan, clock
        self._use(payloads, buffers, window)
        self.view: View | None = None
        self.chunks = self._plan.chunks
        self.step: int | None = 0
        """The version that this worker has, or waits for. The first reply tells, if the next is not fixed."""
        self.missing: set[int] = set()
        """The chunks of that version that are yet to come."""
        self._stamp = Stamp(0, 0)
        self._base: int | None = None
        """The version of the last push, to which a packed reply is added."""
        self._handout: m.Handout | None = None
        self._copies: list[dict[int, Stamp]] = [{}, {}]
        """For each of the two buffers, the version of each chunk that has been copied into it."""
        self._entered = -1
        self._routes: dict[int, Route] = {}
        self._row_sources: dict[int, str] = {}
        """Maps the first bucket of each primary of tables to it. In `missing` it stands for all of them."""
        self._relay: Relay | None = None
        self._still_packed: dict[int, tuple[int, HostCodec, Floats]] = {}
        """The chunks that the host has not unpacked, each with its version, its codec and its words."""

    def follow(self, payloads: Payloads, buffers: Buffers, window: int) -> None:
        """Takes another mode or codec, between two views. The weights' buffers must be the same."""
        was_async, had_published = self._async, self.payloads.codec and not self.payloads.mean_packing
        self._use(payloads, buffers, window)
        if was_async or (had_published and not payloads.codec):  # The copies are not the servers' weights.
            self._copies = [{}, {}]

    def _use(self, payloads: Payloads, buffers: Buffers, window: int) -> None:
        self.payloads, self._buffers, self._model = payloads, buffers, payloads.model
        self._async = MODES[self._model.sync.mode].hands_out_batches
        self._windows: dict[str, Window] = defaultdict(lambda: Window(window))
        self._team_encoder = payloads.encoder()

    def pause(self) -> None:
        """Leaves the view: from now on its replies are dropped, and nothing more is sent in it."""
        self.view = self._relay = None
        for window in self._windows.values():
            window.clear()

    def activate(self, view: View, stamp: Stamp, behind: Collection[str] = ()) -> list[Send]:
        """Enters a view that goes on from `stamp`, and pulls what this worker lacks of that.

        A mean is pulled only for workers that are `behind`, and by their whole team, which waits together.
        """
        self.pause()
        fresh = routes(view, self._me, self.chunks)
        # A server may free or reload a chunk whose reply is still lent to its socket, and `Turns` maps a
        # chunk anew when its route changes. So a copy counts only if this worker has seen it stay put.
        before = self._routes if view.number == self._entered + 1 and not self._async else None
        self._copies = [
            {chunk: held for chunk, held in copies.items() if before and before[chunk] == fresh[chunk]}
            for copies in self._copies
        ]
        self.view, self.step, self._stamp = view, None if self._async else stamp.step, stamp
        self._entered, self._routes, self._base = view.number, fresh, None
        for gone in self._windows.keys() - view.members.keys():
            del self._windows[gone]
        lacking, copies = defaultdict(list), self._copies[self._model.slot(stamp.step)]
        is_needed = not self._model.updates_on_workers or any(own.id in behind for own in view.team(self._me))
        for chunk, (peer, mapped) in fresh.items():
            if is_needed and copies.get(chunk) != stamp and not (mapped and peer.role == "server"):
                lacking[peer.id].append(chunk)
        self._unpack_kept(stamp, is_needed)
        self.missing = {chunk for chunks in lacking.values() for chunk in chunks}
        self._lead(view, stamp.step)
        firsts = {view.owners(chunk)[0]: chunk for chunk in reversed(bucket_chunks(self._model, view))}
        self._row_sources = {chunk: server for server, chunk in firsts.items()}
        pulls = list(lacking.items())
        if self._async:  # A turn begins only when the tables' primaries have reached its version too.
            pulls += [(server, [chunk]) for server, chunk in firsts.items()]
            self.missing.update(self._row_sources)
        return [Send(to, m.Pull(view.number, stamp.step, tuple(chunks))) for to, chunks in pulls]

    def push(
        self,
        view: int,
        step: int,
        chunks: Sequence[int],
        weight: float,
        hyper: Hyper,
        absent: Sequence[int] = (),
        reach: m.Reach | None = None,
    ) -> list[Send]:
        """Sends some chunks of the gradient at version `step`. Does nothing if the view has changed."""
        if not self._begin_push(view, step):
            return []
        notices, sends = defaultdict(list), []
        for chunk in chunks:
            peer, relayed = self._routes[chunk].peer, self._relay and chunk in self._relay.chunks
            if not relayed and (not weight or self._me.shares_memory(peer)):
                notices[peer.id].append(chunk)
                continue
            push = m.Push(view, step, (chunk,), weight, hyper, self._within((chunk,), absent), (), reach)
            array = self.payloads.within(self._buffers.outbox, chunk, step)
            if relayed:
                sends += self._to_relay(self._me.id, push, [array] if weight else [])
            else:
                sends += self._to_primary(push, array)
        for to, own in notices.items():
            for start in range(0, len(own), NOTICE_CHUNKS):
                some = tuple(own[start : start + NOTICE_CHUNKS])
                push = m.Push(view, step, some, weight, hyper, self._within(some, absent), (), reach)
                sends.append(Send(to, push))
        return sends

    def push_rows(self, view: int, step: int, pushes: list[Send]) -> list[Send]:
        """Lets out the step's push to each primary of tables, unless the view has changed."""
        return pushes if self._begin_push(view, step) else []

    def _begin_push(self, view: int, step: int) -> bool:
        """Returns False if the view has changed. A step's first push makes the next version missing."""
        if self.view is None or self.view.number != view:
            return False
        if not self.missing:
            self._base, self._stamp = step, Stamp(self._model.after(step), view)
            self.step = None if self._async or self.view.overlaps else self._stamp.step
            self.missing = {*self.chunks, *self._row_sources}
        return True

    def handle(self, sender: str, message: m.Message, arrays: list[Floats]) -> list[Send]:
        if not isinstance(message, m.Credit | m.Values | m.Push | m.Pull):
            raise Refused(f"an unexpected {type(message).__name__}")
        if self.view is None or message.view != self.view.number:
            return []  # A late reply would mix two attempts at a step.
        match message:
            case m.Credit():
                return self._windows[sender].credit(message.size, self._clock())
            case m.Values():
                return self._receive(sender, message, arrays)
            case m.Push() if self._relay:
                return self._to_relay(sender, message, arrays)
            case m.Pull() if self._relay:
                return self._relay.pull(sender, message)
        raise Refused("a message for a team's lead")

    def _unpack_kept(self, stamp: Stamp, is_needed: bool) -> None:
        """A view begins with whole chunks, whatever its codec. A mean that is not needed now never is."""
        still_packed, self._still_packed = self._still_packed, {}
        for chunk, (step, codec, words) in still_packed.items():
            if is_needed and step == stamp.step and self._copies[self._model.slot(step)].get(chunk) == stamp:
                codec.decode(chunk, words, self._buffers.version(step)[self._plan.span(chunk)])
            else:
                self._copies[self._model.slot(step)].pop(chunk, None)

    def _lead(self, view: View, step: int) -> None:
        """Starts a relay if this worker leads a team, and tells it of the chunks that are here already."""
        team = view.team(self._me)
        if len(team) > 1 and team[0].id == self._me.id:
            from pscluster.worker.protocol import relay

            chunks = {chunk for chunk, route in self._routes.items() if not route.mapped}
            self._relay = relay.Relay(self.payloads, view, team, chunks, self._to_primary, self._team_encoder)
            for chunk in chunks - self.missing:
                self._relay.arrived(m.Values(view.number, step, (chunk,)), [])

    def _to_relay(self, sender: str, push: m.Push, arrays: list[Floats]) -> list[Send]:
        assert self._relay is not None
        batch = self._handout.batch if self._handout else None
        return self._relay.push(sender, push, arrays, push.step if batch is None else batch)

    def _to_primary(self, push: m.Push, array: Floats | None) -> list[Send]:
        server = self._routes[push.chunks[0]].peer.id
        if array is None:
            return [Send(server, push)]
        return self._windows[server].add(Send(server, push, [array]), self._clock())

    def _receive(self, sender: str, values: m.Values, arrays: list[Floats]) -> list[Send]:
        chunks, codec = values.chunks, self.payloads.codec
        if self.step not in (None, values.step) or not chunks or not self.missing.issuperset(chunks):
            raise Refused("values out of turn")
        if self._row_sources.get(chunks[0]) == sender and len(chunks) == 1:
            self.step, self._handout = values.step, values.handout
            self.missing.remove(chunks[0])
            return []
        if any(chunk not in self.chunks or self._routes[chunk].peer.id != sender for chunk in chunks):
            raise Refused("values from another than their source")
        is_change = values.form == "unchanged" or (values.form == "packed" and not self.payloads.mean_packing)
        if (is_change and self._base is None) or (values.form == "packed" and not codec):
            raise Refused("a change to nothing")
        mapped = self._routes[chunks[0]].mapped
        lengths = []
        if codec and values.form == "packed":
            lengths = [codec.length(chunk) for chunk in chunks]
        elif values.form == "whole" and not mapped:
            lengths = [self._plan.length(chunk) for chunk in chunks]
        if [len(array) for array in arrays] != lengths:
            raise Refused("values of the wrong length")
        if len(chunks) > 1 and (arrays or not mapped):
            raise Refused("several chunks that are not in shared memory")
        self.step, self._handout = values.step, values.handout
        self._stamp = self._stamp._replace(step=values.step)
        self.missing.difference_update(chunks)
        if codec and values.form == "packed" and self._buffers.changes is not None:
            self._buffers.changes[codec.span(chunks[0])] = arrays[0]
        if mapped:
            return []
        self._store(chunks[0], values, arrays)
        return self._relay.arrived(values, arrays) if self._relay else []

    def _store(self, chunk: int, values: m.Values, arrays: list[Floats]) -> None:
        span, version, codec = self._plan.span(chunk), self._buffers.version, self.payloads.codec
        old, new, changes = version(self._base or 0)[span], version(values.step)[span], self._buffers.changes
        self._still_packed.pop(chunk, None)
        if codec and values.form == "packed":
            if not self.payloads.mean_packing:
                codec.advance(chunk, arrays[0], old, new)
            elif changes is not None and chunk in self._buffers.stays_packed and not self._relay:
                self._still_packed[chunk] = values.step, codec, changes[codec.span(chunk)]
            else:
                codec.decode(chunk, arrays[0], new)
        elif not arrays and self._model.updates_on_workers and MODES[self._model.sync.mode].overlaps:
            new[:] = 0  # No worker has had anything new.
        else:
            new[:] = arrays[0] if arrays else old
        self._copies[self._model.slot(values.step)][chunk] = self._stamp

    def _within(self, chunks: Sequence[int], absent: Sequence[int]) -> tuple[int, ...]:
        """Returns those of the absent tensors that lie in these chunks."""
        if not absent:
            return ()
        return tuple({part.tensor for chunk in chunks for part in self._plan.segments[chunk]} & set(absent))
