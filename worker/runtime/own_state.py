"""A worker's own part of the versions: which one it has, what it has fetched, and when it must lend it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import POSITION
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.view import Stamp, View
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.shelf import File, JoinedFile


class Snapshot(NamedTuple):
    files: Mapping[str, File]
    summary: bytes
    for_peers: Mapping[str, File] = {}
    """Further files, which other workers may read and no checkpoint has."""


class StateSource(Protocol):
    def snapshot(self, *, with_state: bool, agreed: Floats | None = None) -> Snapshot:
        """Returns a copy of the worker's state at its last turn, without any later pass.

        Weights on which the workers have `agreed` take the place of the model's own.
        """


class Ahead(Protocol):
    """The steps of a worker that does not wait for the versions."""

    position: int

    @property
    def awaits_last_round(self) -> bool: ...

    def agreed(self) -> Floats | None: ...


@runtime_checkable
class Digestible(Protocol):
    """A `StateSource` that can take a state without its weights, if it has the same ones already."""

    def digest(self) -> str:
        """Returns a digest of the weights that a snapshot would have."""


class Handover(NamedTuple):
    """Says how the worker's own state comes to be that of a turn."""

    how: Literal["stepped", "kept", "initial", "fetched"]
    """It has `stepped` if the turn's version is the one to which its last push led. It has `kept` the version
    of its last turn. It takes the script's `initial` state, or else one that it has `fetched`."""
    files: Mapping[str, bytearray]
    """What it has fetched. That may be the frozen tensors alone, or a state in place of one that drifted."""

    @property
    def position(self) -> int | None:
        """The step at which the fetched state was taken, if that may be later than the version."""
        return int(self.files[POSITION]) if self.files.get(POSITION) else None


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
        self.drifted = self.lags = self._is_apart = False
        self.ahead: Ahead | None = None
        """With this, `held` names only the agreed weights, and the rest of the state is at its position."""
        self._is_halting = False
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
        self._initial: str | None = None
        """The digest of the script's own weights, once it is known. It is empty from the first turn on."""

    def tell(self, view: View) -> None:
        """A worker that was left out may have read a version while it was overwritten, so it forgets all."""
        seat = view.seat(self._id)
        assert seat is not None
        if seat.since != self._since:
            self._since, self.held, self._following, self.ahead = seat.since, None, None, None
        self._view, self._armed, self._serves = view.number, {}, None
        self._in_view = self._is_halting = False
        # A latecomer would only hold up the others, since the job has most likely left its start.
        starts_with_others = len(view.workers) > 1 and view.workers[0].since == seat.since
        if self._initial is None and starts_with_others and isinstance(self._source, Digestible):
            self._initial = self._source.digest()
        self._report(self._holding())

    def stand_apart(self) -> None:
        """Gives up the agreed weights. The worker's own, at its position, may become the job's."""
        assert self.ahead and self.held
        self.held, self._following = self.held._replace(step=self.ahead.position), None
        self.ahead, self._is_apart = None, True

    def _holding(self) -> m.HoldsState:
        marks = self.drifted, self.lags, self._is_apart, self._initial or ""
        return m.HoldsState(self._view, self.held, self._following, *marks)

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
        order, files, held, before = self._order, self._files or {}, self.held, self._holding()
        self.held, self._following = order.stamp if order else Stamp(step, view.number), None
        self._order, self._files, self._in_view, self._initial = None, {}, True, ""
        for passed in [armed for armed in self._armed if armed < step and not view.overlaps]:
            del self._armed[passed]  # The loop has sat out that step.
            self._report(m.Missed(view.number, passed, step))
        if order is None:
            return Handover("stepped", files)
        self.drifted = self.lags = self._is_apart = False
        if not order.keeps:
            return Handover("fetched", files)
        if before.leads_to(order.stamp):
            return Handover("stepped", files)
        return Handover("kept" if held and held.step == step else "initial", files)

    def finished(self, following: Stamp) -> None:
        self._following = following

    def abandon_step(self) -> None:
        """The last turn's step cannot be finished here, even if the servers have all of its pushes."""
        self._following = None

    def arm(self, arm: m.Arm) -> None:
        """Until the view's first turn, `held` may be of an attempt that the job has given up."""
        if arm.view != self._view:
            return
        reached = self._following or self.held
        if self._in_view and reached and arm.step < reached.step and not self.ahead:
            return self._report(m.Missed(arm.view, arm.step, reached.step))
        self._armed[arm.step], self._is_halting = arm.with_state, arm.at_once
        if self._in_view or arm.at_once:
            self.lend()

    def lend(self) -> None:
        """Shelves the present version, if it is wanted. The state must be that of the last turn."""
        if self.held is None or self._source is None:
            return
        version, ahead = self.held.step, self.ahead
        step, for_peers = ahead.position if ahead else version, self._serves == version
        asked = [self._armed.pop(armed) for armed in self._answered_by(step)]
        if asked or (for_peers and not ahead):
            files, summary, further = self._source.snapshot(with_state=any(asked) or for_peers)
            offer = m.Offered(self._view, step, tuple(files), summary) if asked else None
            self._post(e.Shelved(self._view, step, {**files, **further}, offer, for_peers and not ahead))
        if for_peers and ahead:  # A checkpoint has its own weights, but a peer needs the agreed ones.
            files = self._source.snapshot(with_state=True, agreed=ahead.agreed()).files
            with_position = {**files, POSITION: JoinedFile(str(step).encode())}
            self._post(e.Shelved(self._view, version, with_position, None, for_peers=True))
        self._serves = None if for_peers else self._serves

    def _answered_by(self, step: int) -> list[int]:
        """A worker that is ahead of the versions answers a request at its first step from there on."""
        if self.ahead is None:
            return [step] if step in self._armed else []
        if self._is_halting or (self._in_view and not self.ahead.awaits_last_round):
            return [armed for armed in self._armed if armed <= step]
        return []

    def _report(self, message: m.Message) -> None:
        self._post(e.Report([Send(COORDINATOR, message)]))
