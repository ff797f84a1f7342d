"""What the next view should be: at once when one is needed, and at leisure when a better one is possible."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from pscluster.common.model.tensors import ENDLESS, Model, Sync, TensorSpec
from pscluster.common.protocol.messages import NonFinite, StepRecord
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Member, View
from pscluster.psserver.coordinator.auto.tuner import Tuner
from pscluster.psserver.coordinator.balance import Balancer
from pscluster.psserver.coordinator.event_text import listing
from pscluster.psserver.coordinator.events import CoordinatorSettings, Effect, End, Note
from pscluster.psserver.coordinator.membership import Quorum
from pscluster.psserver.coordinator.planner import next_view, shares_by_data, shares_in_groups

REMEMBERED_SKIPS = 64


class Proposer:
    """Plans views for `Views`. It owns what outlasts each: measured speeds, skipped steps, an early end."""

    def __init__(self, settings: CoordinatorSettings, last: View | None) -> None:
        self._settings = settings
        shares = [seat.share for seat in last.workers] if last else []
        uneven = max(shares, default=0) - min(shares, default=0) > 1
        self.balancer = Balancer(settings.cluster.balance, uneven)
        self.tuner = Tuner()
        self._first: Sync | None = None
        """What `auto` has chosen for the first view. Later views inherit the setting of the last."""
        self.skipped = last.skipped if last else ()
        self._early_end = last.end if last else None
        self._final = bool(last and last.final)
        self._tensors = last.tensors if last else ()
        self._frozen = last.frozen if last else settings.frozen
        self._unpooled: set[str] = set()
        """The memory domains whose workers have failed to sum on their GPUs."""
        self._considered: set[str] = set()
        """The members that were there when `better` last planned a view."""

    def observe(self, view: View, worker: str, records: Sequence[StepRecord]) -> None:
        """Passes a worker's times to the balancer, if this job's shares may follow them."""
        if not (MODES[view.sync.mode].hands_out_batches or view.solo or self._settings.local_data):
            self.balancer.observe(worker, records, view.number, view.sync.period)

    def end_at(self, step: int, *, final: bool) -> bool:
        """Moves the job's end, and returns whether it has. Only a script's own end overrules `ENDLESS`."""
        if not final and (self._final or self._early_end == ENDLESS):
            return False
        self._early_end, self._final = step, final
        return True

    def forget_frozen(self) -> None:
        """The next view takes the frozen tensors of its first worker."""
        self._frozen = ""

    def thaw(self, tensors: tuple[TensorSpec, ...]) -> None:
        self._tensors = tensors

    def skip(self, view: View, report: NonFinite, model: Model) -> list[Effect]:
        """Marks a step as skipped in all later views. Too many in a row end the job."""
        limit, period = model.max_skipped, model.sync.period
        what = MODES[view.sync.mode].unit
        self.skipped = (*self.skipped, report.step)[-REMEMBERED_SKIPS:]
        names = [view.members[worker].name for worker in report.workers if worker in view.members]
        text = f"the gradient of {listing(names) or 'the whole batch'} was not finite at step {report.step}"
        note = Note(
            "skipped", f"{text}, so that {what} changes nothing", {"workers": names, "step": report.step}
        )
        if any(report.step - back * period not in self.skipped for back in range(limit)):
            return [note]
        reason = f"{text}, as in the {limit - 1} before. Lower optimizer.lr"
        return [note, End("failed", reason)]

    def end_pool(self, worker: Member, reason: str) -> list[Effect]:
        """Makes this worker's host sum in its own memory in all later views."""
        if worker.domain in self._unpooled:
            return []
        self._unpooled.add(worker.domain)
        text = f"{worker.name} cannot sum on the GPU ({reason}), so gradients on {worker.host} go through"
        return [Note("warning", f"{text} host memory, which is slower", {"member": worker.name})]

    def needed(self, last: View | None, found: Quorum, model: Model) -> View:
        """Returns a view that repairs `last`. It copies nothing, unless a server hands over its chunks."""
        self._considered = set()
        if last is None and model.sync.auto:
            self._first = self.tuner.first(self._plan(None, found, model, repair_only=False), found, model)
        return self._plan(last, found, model, repair_only=not any(entry.leaving for entry in found.servers))

    def better(self, view: View, found: Quorum, model: Model, now: float) -> tuple[View, str] | None:
        """Returns a view with joiners, all copies or new shares, and its cause. None if `view` is as good."""
        rebalance = self.balancer.review(view, found.workers, model.batch, now)
        here = {entry.member.id for entry in (*found.workers, *found.servers)}
        if not rebalance and here == self._considered:
            return None
        self._considered = here
        better = self._plan(view, found, model, repair_only=False)
        if replace(better, number=view.number, resends=view.resends) == view:
            return None
        if joined := [member.name for i, member in better.members.items() if not view.seat(i)]:
            return better, f"{listing(joined)} joined"
        return better, "the workers' speeds differ" if rebalance else "chunks are spread anew"

    def _plan(self, last: View | None, found: Quorum, model: Model, *, repair_only: bool) -> View:
        workers = found.workers
        if repair_only and last:  # Those who wait to join may wait a little longer.
            workers = [entry for entry in workers if last.seat(entry.member.id)] or workers
        sync = last.sync if last else model.sync
        if MODES[sync.mode].hands_out_batches:
            shares = shares_in_groups(workers, sync, model.batch)
        elif not workers:
            shares = {}
        elif self._settings.local_data:
            shares = shares_by_data(workers, model.batch)
        else:
            shares = self.balancer.shares(workers, model.batch)
        if found.keepers and not any(shares.get(keeper) for keeper in found.keepers):
            shares = {**shares, **dict.fromkeys(found.keepers, 1)}  # They stay until others have the state.
        if last is None and (earlier := self._settings.broke_off) and earlier[1] == model.steps:
            self._early_end = earlier[0]  # Only the code after the script's loop is left to run.
        sharing = (entry.ready for entry in workers if shares.get(entry.member.id))
        self._frozen = self._frozen or next((ready.frozen for ready in sharing if ready), "")
        arguments = (self._settings, model, last, workers, found.servers, shares, self.skipped)
        view = next_view(*arguments, repair_only=repair_only, thawed=self._tensors, first=self._first)
        frozen, pooled = self._frozen if model.frozen else "", self._pooled(view, found)
        return replace(view, end=self._early_end, final=self._final, frozen=frozen, pooled=pooled)

    def _pooled(self, view: View, found: Quorum) -> tuple[str, ...]:
        """A host's only GPU worker has nobody to sum with, unless that keeps the gradient on its GPU."""
        if view.solo or view.overlaps or not self._settings.cluster.sum_on_gpus:
            return ()
        able = {entry.member.id for entry in found.workers if entry.ready and entry.ready.pools}
        members = [seat.member for seat in view.workers if seat.member.id in able and seat.member.domain]
        sizes = Counter(member.domain for member in members if member.domain not in self._unpooled)
        return tuple(member.id for member in members if sizes[member.domain] >= min(2, len(view.workers)))
