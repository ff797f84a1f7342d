"""A worker's own part of the versions: which one it has, what it has fetched, and when it must lend it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.view import Stamp, View
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.shelf import File


class Snapshot(NamedTuple):
    files: Mapping[str, File]
    summary: bytes


class StateSource(Protocol):
    def snapshot(self, *, with_state: bool) -> Snapshot:
        """Returns a copy of the worker's state at the version of its last turn, without any later pass."""


class Handover(NamedTuple):
    """Says how the worker's own state comes to be that of a turn."""

    how: Literal["stepped", "kept", "initial", "fetched"]
    """It has `stepped` if the turn's version is the one to which its last push led. It has `kept` the version
    of its last turn. It takes the script's `initial` state, or else one that it has `fetched`."""
    files: Mapping[str, bytearray]
    """What it has fetched. That may be the frozen tensors alone, or a state in place of one that drifted."""


class OwnState:
    """Owns the stamps of a worker's state, and the coordinator's open requests for it. `Turns` calls it.

    For a job whose versions lie wholly on the servers, it only waits for the frozen tensors.
    """

    def __init__(self, member_id: str, source: StateSource | None, post: e.Post) -> None:
        self._id, self._source, self._post = member_id, source, post
        self.held: Stamp | None = None
        """The version of the last turn."""
        self._following: Stamp | None = None
        """The version to which the push of the last finished turn leads."""
        self.drifted = False
        self.frozen_unsaved = False
        self._since = self._view = 0
        self._order: m.Activate | None = None
        """The present view's, until its first turn."""
        self._files: Mapping[str, bytearray] | None = {}
        """It is None while some are on their way."""
        self._armed: dict[int, bool] = {}
        self._serves: int | None = None
        """The version that other workers wait for."""
        self._in_view = False
        """Whether the worker has begun a turn in the present view."""

    def tell(self, view: View) -> None:
        """A worker that was left out may have read a version while it was overwritten, so it forgets all."""
        seat = view.seat(self._id)
        assert seat is not None
        if seat.since != self._since:
            self._since, self.held, self._following = seat.since, None, None
        self._view, self._armed, self._serves, self._in_view = view.number, {}, None, False
        self._report(m.HoldsState(view.number, self.held, self._following, self.drifted))

    def enter(self, order: m.Activate) -> None:
        self._view, self._order, self._files = order.next.number, order, None if order.fetch else {}
        self._serves = order.stamp.step if order.serves else None
        self.frozen_unsaved = order.frozen_unsaved

    def fetched(self, fetched: e.Fetched) -> None:
        if fetched.view == self._view:
            self._files = fetched.files

    def frozen_saved(self, release: m.Release) -> None:
        if release.view == self._view:
            self.frozen_unsaved = False

    @property
    def is_complete(self) -> bool:
        return self._files is not None

    def take(self, view: View, step: int) -> Handover:
        """Notes that the worker begins a turn."""
        order, files, held, following = self._order, self._files or {}, self.held, self._following
        self.held, self._following = order.stamp if order else Stamp(step, view.number), None
        self._order, self._files, self._in_view = None, {}, True
        for passed in [armed for armed in self._armed if armed < step]:  # The loop has sat out that step.
            del self._armed[passed]
            self._report(m.Missed(view.number, passed, step))
        if order is None:
            return Handover("stepped", files)
        self.drifted = False
        if not order.keeps:
            return Handover("fetched", files)
        if order.stamp == following:
            return Handover("stepped", files)
        return Handover("kept" if held and held.step == step else "initial", files)

    def finished(self, following: Stamp) -> None:
        self._following = following

    def arm(self, arm: m.Arm) -> None:
        """Until the view's first turn, `held` may be of an attempt that the job has given up."""
        if arm.view != self._view:
            return
        reached = self._following or self.held
        if self._in_view and reached and arm.step < reached.step:
            return self._report(m.Missed(arm.view, arm.step, reached.step))
        self._armed[arm.step] = arm.with_state
        if self._in_view or arm.at_once:
            self.lend()

    def lend(self) -> None:
        """Shelves the present version, if it is wanted. The state must be that of the last turn."""
        if self.held is None or self._source is None:
            return
        step, for_peers = self.held.step, self._serves == self.held.step
        if step not in self._armed and not for_peers:
            return
        for_disk, with_state = step in self._armed, self._armed.pop(step, False)
        files, summary = self._source.snapshot(with_state=with_state or for_peers)
        offer = m.Offered(self._view, step, tuple(files), summary) if for_disk else None
        self._post(e.Shelved(self._view, step, files, offer, for_peers))
        self._serves = None if for_peers else self._serves

    def _report(self, message: m.Message) -> None:
        self._post(e.Report([Send(COORDINATOR, message)]))
