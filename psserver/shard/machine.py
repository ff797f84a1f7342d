"""A server as a state machine: messages in, messages out, and no socket, clock or thread inside.

This file has the server's half of a view change, and its snapshots; `sync_step` has the step, and
`async_step` that of async mode.
"""

from collections import deque
from typing import TYPE_CHECKING

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.net.shm import SharedSegment
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.snapshot import SnapshotQueue, check_part, lend_part
from pscluster.common.protocol.view import Member, Stamp, View
from pscluster.common.tables.terms import Limits
from pscluster.psserver.shard.async_step import AsyncStep
from pscluster.psserver.shard.replication import Replicator
from pscluster.psserver.shard.store import Store
from pscluster.psserver.shard.sync_step import SyncStep

if TYPE_CHECKING:
    from pscluster.common.tables.keeper import TableKeeper

FETCHES = 8
"""How many chunks a new owner asks for at once."""


class Shard:
    """Owns one server's part of the model through all views. `ServerProcess` passes it every message.

    It holds nothing until the first `Prepare` names the model. It takes its mode and codec from each view.
    A view cannot change the period, since that numbers the versions.
    """

    def __init__(
        self, me: Member, segment: SharedSegment | None = None, limits: Limits | None = None
    ) -> None:
        self._me, self._segment, self._limits = me, segment, limits or Limits()
        self.store: Store | None = None
        self.keeper: TableKeeper | None = None
        """Holds the embedding tables, if the model has any."""
        self._since = 0
        """The first view of this server's present stay in the job."""

        # The fields below belong to one view, and `_prepare` resets them.
        self.view: View | None = None
        self.stepper: SyncStep | AsyncStep | None = None
        """Takes the steps. It is None until this server has the version that the view goes on from."""
        self._owned: set[int] = set()
        self._target: Stamp | None = None
        """The version that the coordinator has told this server to restore."""
        self._lacking: set[int] = set()
        self._fetches: deque[Send] = deque()
        self._armed: dict[int, bool] = {}
        """The steps that the coordinator wants to save, and for each whether with the optimiser's state."""
        self._snapshots = SnapshotQueue()

    @property
    def steps(self) -> list[int]:
        """The newest versions of the chunks that are here, and of the buckets that this server leads."""
        if self.stepper is None:
            return []
        rows = [self.keeper.newest.stamp.step] if self.keeper and self.keeper.led else []
        return [*self.stepper.replicator.steps.values(), *rows]

    def handle(self, sender: str, message: m.Message, arrays: list[Floats]) -> list[Send]:
        """Raises `Refused`, with nothing changed, for a message that no correct member sends."""
        if isinstance(message, m.Prepare) and sender == COORDINATOR:
            return self._prepare(message.next, message.model)
        if isinstance(message, m.Activate) and sender == COORDINATOR:
            return self._activate(message.next.number)
        if isinstance(message, m.Ping):
            return [Send(sender, m.Pong(message.ticket))]
        if not isinstance(message, m.InView):
            raise Refused(f"an unexpected {type(message).__name__}")
        if self.view is None or self.store is None or message.view != self.view.number:
            return []
        match message:
            case m.Restore() if sender == COORDINATOR:
                return self._restore(self.view, self.store, message)
            case m.Fetch() if sender in self.view.members:
                return self._serve(self.store, sender, message)
            case m.Part() if not self.stepper and message.chunk in self._owned:
                return self._receive(self.view, self.store, message, arrays)
            case m.FetchRows() if self.keeper and sender in self.view.members:
                return self.keeper.serve(sender, message)
            case m.RowPart() if self.keeper and not self.stepper:
                sends = self.keeper.receive(sender, message, arrays)
                return sends + self._go_on_restoring(self.view, self.store, 0)
            case m.Arm() if self.stepper and sender == COORDINATOR:
                return self._arm(self.store, self.stepper.replicator, message)
            case m.Stored() if sender == COORDINATOR:
                sends = self._snapshots.stored()
                return sends + self.stepper.resume() if self.keeper and self.stepper else sends
            case _ if self.stepper:
                return self.stepper.handle(sender, message, arrays)
        raise Refused(f"an unexpected {type(message).__name__}")

    def _prepare(self, view: View, model: Model) -> list[Send]:
        """Leaves the old view, and tells the coordinator which versions are here."""
        seat = view.seat(self._me.id)
        if seat is None or (self.view and view.number <= self.view.number):
            return []
        if view.sync.period != model.sync.period:
            raise Refused("a view with another period than the model's")
        model = view.applied_to(model)
        plan = view.plan(model, self.store.plan if self.store else None)
        if self.store is None or self.store.plan is not plan:
            self.store = Store(model, plan, self._segment)
            if model.tables:
                from pscluster.common.tables import keeper

                self.keeper = keeper.TableKeeper(self._me.id, model, view, self._limits)
        elif self._since != seat.since:
            self.store.forget()
            if self.keeper:
                self.keeper.store.keep_only(())
        self.store.follow(model)
        self._since, self.view = seat.since, view
        self.stepper = self._target = None
        self._owned = {chunk for chunk in self.store.plan.chunks if self._me.id in view.owners(chunk)}
        self._lacking, self._fetches, self._armed = set(), deque(), {}
        self._snapshots, held = SnapshotQueue(), self.store.holdings()
        if self.keeper:
            self.keeper.enter(view)
            self._snapshots, held = SnapshotQueue(self.keeper.next_part), held + self.keeper.holdings()
        return [Send(COORDINATOR, m.Holding(view.number, held))]

    def _restore(self, view: View, store: Store, restore: m.Restore) -> list[Send]:
        """Goes back to the version that the coordinator has chosen, and fetches what is lacking of it."""
        if self._target is not None:
            return []  # Once in a view: a second rollback would undo steps that workers have seen.
        self._target = stamp = restore.stamp
        if restore.blank:
            store.clear(self._owned, stamp)
        store.roll_back(stamp)
        self._lacking = {chunk for chunk in self._owned if store.stamp(chunk, stamp.step) != stamp}
        for chunk in sorted(self._lacking & restore.sources.keys()):
            self._fetches.append(Send(restore.sources[chunk], m.Fetch(view.number, stamp, chunk)))
        sends = self.keeper.restore(restore) if self.keeper else []
        return sends + self._go_on_restoring(view, store, FETCHES)

    def _serve(self, store: Store, sender: str, fetch: m.Fetch) -> list[Send]:
        if store.stamp(fetch.chunk, fetch.stamp.step) != fetch.stamp:
            raise Refused("a fetch of what is not here")
        # Lending is safe: no step runs until the receiver has confirmed, or has been left out of a view.
        version = store.version(fetch.chunk, fetch.stamp.step)
        return [Send(sender, *lend_part(fetch.view, fetch.stamp, fetch.chunk, version))]

    def _receive(self, view: View, store: Store, part: m.Part, arrays: list[Floats]) -> list[Send]:
        check_part(store.plan, store.state_rows, part, arrays, store.payloads.mean_packing)
        if part.stamp != (self._target or Stamp(0, view.number)):  # A seed may overtake `Restore`.
            raise Refused("a part of another version")
        store.load(part, arrays)
        self._lacking.discard(part.chunk)
        return self._go_on_restoring(view, store, 1)

    def _go_on_restoring(self, view: View, store: Store, fetches: int) -> list[Send]:
        """Sends up to `fetches` more requests; or, if nothing is lacking, gets ready to take steps."""
        if self._target is None or self._lacking or (self.keeper and self.keeper.restoring):
            return [self._fetches.popleft() for _ in range(min(fetches, len(self._fetches)))]
        replicator = Replicator(self._me, view, store, self._target.step, self._snapshot)
        rows = None
        if self.keeper:
            from pscluster.psserver.shard.table_replication import RowReplicator

            rows = RowReplicator(self._me.id, view, store.payloads.model, self.keeper, self._snapshot_rows)
        kind = AsyncStep if MODES[view.sync.mode].hands_out_batches else SyncStep
        self.stepper = kind(replicator, rows)
        return [Send(COORDINATOR, m.Restored(view.number))]

    def _activate(self, number: int) -> list[Send]:
        """Drops the chunks that now belong to others. Their new owners have them by this time."""
        if self.view and self.store and self.view.number == number:
            self.store.keep_only(self._owned)
            if self.keeper:
                self.keeper.store.keep_only(self.keeper.owned)
        return []

    def _arm(self, store: Store, replicator: Replicator, arm: m.Arm) -> list[Send]:
        """Sends the chunks that have reached the version to be saved. The others follow when they do."""
        passed = [chunk for chunk in replicator.backups if replicator.steps[chunk] >= arm.step]
        wanted = dict.fromkeys(passed, arm.step)
        if replicator.view.overlaps:  # It asks for the first version at this step or later.
            wanted = {c: replicator.steps[c] for c in passed if replicator.previous[c] < arm.step}
        stamps = {chunk: stamp for chunk, step in wanted.items() if (stamp := store.stamp(chunk, step))}
        steps = self.steps
        if len(stamps) < len(passed) or (self.keeper and not self.keeper.can_save(arm.step)):
            return [Send(COORDINATOR, m.Missed(arm.view, arm.step, max(steps)))]
        oldest = min(steps, default=0)
        self._armed = {step: state for step, state in self._armed.items() if step >= oldest}
        self._armed[arm.step] = arm.with_state
        sends = [send for chunk, stamp in stamps.items() for send in self._snapshot(chunk, stamp)]
        return sends + self._snapshot_rows(arm.step)

    def _snapshot_rows(self, step: int) -> list[Send]:
        if self.keeper is None or step not in self._armed:
            return []
        self.keeper.save(step, self._armed[step])
        return self._snapshots.release()

    def _snapshot(self, chunk: int, stamp: Stamp) -> list[Send]:
        if not (self.view and self.store and self.stepper):
            return []
        since = self.stepper.replicator.previous[chunk] if self.view.overlaps else stamp.step - 1
        if not (
            asked := [with_state for step, with_state in self._armed.items() if since < step <= stamp.step]
        ):
            return []
        part, arrays = lend_part(self.view.number, stamp, chunk, self.store.version(chunk, stamp.step))
        state_rows = self.store.state_rows if any(asked) else 0
        return self._snapshots.add(part, arrays[: 1 + state_rows])
