"""What workers hold and the coordinator moves as files: their state, and the frozen tensors."""

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import FROZEN, POSITION, Download
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.view import View
from pscluster.common.stored.checkpoint_format import MANIFEST, SCRIPT_STATE, STATE, WEIGHTS
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.roster import Roster
from pscluster.psserver.coordinator.view_change import ViewChange


def _check_ends(view: View, sender: str, source: str, target: str) -> None:
    """Reads and blocks go from a worker of the view to another, or to the coordinator."""
    workers = {seat.member.id for seat in view.workers}
    if source != sender or source not in workers or target not in {*workers, COORDINATOR}:
        raise Refused("a read or a block from outside the view")


def _lacked(change: ViewChange, worker: str) -> list[tuple[str, str]]:
    """Returns the files of the workers' state that this one must read, each as its owner and its name."""
    names = [SCRIPT_STATE]
    if change.lacks_state(worker) and change.has_initial_weights(worker):
        names += (STATE,)
    elif change.lacks_state(worker):
        names += (WEIGHTS, STATE) if change.model.updates_on_workers else ()
    elif not change.lacks_place(worker):
        return []
    if not change.keepers:
        return [(COORDINATOR, name) for name in (*names, MANIFEST)]
    return [(change.keepers[0], name) for name in (*names, *([POSITION] if change.view.overlaps else ()))]


class WorkerFiles:
    """Tells workers what to read from whom, passes their reads on, and has the frozen tensors stored once.

    Workers have no links to each other across hosts, so a joiner's state crosses the coordinator.
    """

    def __init__(self, settings: e.CoordinatorSettings, roster: Roster) -> None:
        self._roster, self._stored = roster, set(settings.stored_frozen)
        self._upload: Download | None = None
        """The frozen tensors on their way to the disk. A view change starts that again."""

    def frozen_are_lost(self, change: ViewChange) -> bool:
        return self._frozen_owner(change) == COORDINATOR and change.view.frozen not in self._stored

    def activations(self, change: ViewChange) -> list[e.Effect]:
        """Returns each member's `Activate`; or the job's end, if the frozen tensors are nowhere."""
        view, owner = change.view, self._frozen_owner(change)
        unlike = {seat.member.id for seat in view.workers if self._digest(seat.member.id) != view.frozen}
        if self.frozen_are_lost(change):
            return [
                e.End(
                    "failed",
                    "the model's frozen tensors are not those that the run has trained with, and the run has "
                    "not stored them; load the same base model again, or start a new run",
                    refused=True,
                )
            ]
        upload = self.store_frozen(change)
        workers = [seat.member.id for seat in view.workers]
        lacking = {worker: files for worker in workers if (files := _lacked(change, worker))}
        sends, behind = {member: m.Activate(view, change.stamp) for member in view.members}, change.behind
        for worker in workers:
            fetch = [*([(owner, FROZEN)] if worker in unlike else ()), *lacking.get(worker, ())]
            keeps = worker in change.keepers or not change.model.worker_state
            serves = bool(lacking) and change.keepers[:1] == [worker]
            sends[worker] = m.Activate(view, change.stamp, tuple(fetch), keeps, serves, bool(upload), behind)
        return [*(Send(member, order) for member, order in sends.items()), *upload]

    def store_frozen(self, change: ViewChange) -> list[e.Effect]:
        """Begins to read the frozen tensors, unless they are stored, or on their way, or not wanted."""
        view, owner = change.view, self._frozen_owner(change)
        wanted = view.frozen and change.model.stores_frozen and view.frozen not in self._stored
        if self._upload or not wanted or owner == COORDINATOR:
            return []
        self._upload = Download(view.number, COORDINATOR, 0, [(owner, FROZEN)])
        return [Send(owner, read) for read in self._upload.ask()]

    def awaits_frozen(self) -> bool:
        return self._upload is not None

    def leave_view(self) -> None:
        self._upload = None

    def read(self, change: ViewChange, sender: str, read: m.Read) -> e.Effect:
        _check_ends(change.view, sender, read.reader, read.owner)
        if read.owner != COORDINATOR:
            return Send(read.owner, read)
        if read.file == FROZEN and change.view.frozen not in self._stored:
            raise Refused("a read of what is not here")
        return e.LoadBlock(read, change.view.frozen)

    def block(self, change: ViewChange, sender: str, block: m.Block) -> list[e.Effect]:
        """Takes a block that is for another worker, or that is of the frozen tensors."""
        _check_ends(change.view, sender, block.asked.owner, block.asked.reader)
        if block.asked.reader != COORDINATOR:
            return [Send(block.asked.reader, block)]
        if self._upload is None:  # The disk has failed, and this was on its way.
            return []
        self._upload.take(block)
        follows = [Send(read.owner, read) for read in self._upload.ask()]
        return [e.WriteFrozen(change.view.frozen, block, follows, self._upload.done)]

    def frozen_stored(self, change: ViewChange, stored: e.FrozenStored) -> list[e.Effect]:
        """Lets the scripts leave their loops, even if the disk has failed: later saves try again."""
        if not stored.error:
            self._stored.add(stored.digest)
        if stored.view != change.view.number:
            return []
        self._upload = None
        return [Send(seat.member.id, m.Release(stored.view, None)) for seat in change.view.workers]

    def _digest(self, worker: str) -> str:
        ready = self._roster.entries[worker].ready
        return ready.frozen if ready else ""

    def _frozen_owner(self, change: ViewChange) -> str:
        workers = (seat.member.id for seat in change.view.workers)
        return next((own for own in workers if self._digest(own) == change.view.frozen), COORDINATOR)
