"""One view change: publish, ask what the members hold, pick a version, and wait until all have it."""

from collections import Counter, defaultdict
from typing import Literal

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.tables.terms import bucket_chunks
from pscluster.psserver.coordinator.events import Effect, FindCheckpoint, Load, LoadRows


class ViewChange:
    """Takes one view through its phases. The `Coordinator` passes it the answers that it waits for.

    A fault in any phase throws this object away, and the next view starts again from the first phase.
    """

    def __init__(self, view: View, model: Model, plan: Plan) -> None:
        self.view, self.model, self.plan = view, model, plan
        self._buckets = bucket_chunks(model, view)
        self._chunks = [*plan.chunks, *self._buckets]
        self.phase: Literal["publishing", "asking", "finding", "restoring", "restored"] = "publishing"
        self.unanswered = {seat.member.id for seat in view.servers}
        self.unanswered_workers = {seat.member.id for seat in view.workers if model.worker_state}
        self.stamp = Stamp(0, view.number)
        """The version that the view goes on from, once that has been chosen."""
        self.source: Literal["servers", "workers", "checkpoint", "start"] = "servers"
        self.newest_step = 0
        """The newest version of any chunk, which shows how many steps are done again."""
        self.copied = 0
        """How many chunks the servers have to fetch."""
        self._holders: dict[Stamp, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._states: dict[str, m.HoldsState] = {}
        self.keepers: list[str] = []
        """The workers that have their part of the chosen version, or get there by finishing their step."""
        self._is_regrouped = False
        """Whether overlapped steps have ended, so that all workers take the furthest one's own weights."""

    def concerns(self, sender: str, message: m.InView) -> bool:
        return message.view == self.view.number and self.view.seat(sender) is not None

    def published(self) -> list[Effect]:
        """Servers hear of a view only once it is stored, so no two views ever have one number."""
        if self.phase != "publishing":
            return []
        self.phase = "asking"
        asked = [Send(worker, m.AskState(self.view)) for worker in sorted(self.unanswered_workers)]
        return [
            *asked,
            *(Send(seat.member.id, m.Prepare(self.view, self.model)) for seat in self.view.servers),
        ]

    def holding(self, sender: str, holding: m.Holding | m.HoldsState, *, halting: bool) -> list[Effect]:
        """Takes a member's answer. A `halting` view only saves the job, so no step is finished in it."""
        awaited = self.unanswered if isinstance(holding, m.Holding) else self.unanswered_workers
        if self.phase != "asking" or sender not in awaited:
            return []
        awaited.remove(sender)
        if isinstance(holding, m.HoldsState):
            self._states[sender] = holding
        else:
            for stamp, chunks in holding.versions:
                for chunk in chunks:
                    self._holders[stamp][chunk].append(sender)
        return [] if self.unanswered or self.unanswered_workers else self._choose(halting)

    def _choose(self, halting: bool) -> list[Effect]:
        """Picks the newest version of which every chunk has survived, and the workers' part too."""
        held = [state.held for state in self._states.values() if state.held]
        self.newest_step = max((stamp.step for stamp in (*self._holders, *held)), default=0)
        furthest = max(held, default=None)
        apart = [worker for worker, own in self._in_order() if own.is_apart and own.held == furthest]
        if furthest and apart:  # So no script goes back, and all that follows outranks the other workers'.
            self.source, self.keepers, self._is_regrouped = "workers", apart[:1], True
            self.stamp = Stamp(furthest.step, self.view.number)
            return self._restore()
        complete = [stamp for stamp, chunks in self._holders.items() if chunks.keys() == set(self._chunks)]
        if self.model.worker_state:
            complete = [stamp for stamp in complete if self._keepers_of(stamp, halting)]
        if self.model.updates_on_workers and held and all(own.step < max(held).step for own in complete):
            # The servers have lost the mean that led here. Under a new stamp, blanks cannot pass for it.
            self.source, self.stamp = "workers", Stamp(max(held).step, self.view.number)
            self.keepers = self._keepers_of(max(held), halting=True)
            return self._restore()
        if not complete:
            self.phase = "finding"
            return [FindCheckpoint(self.view, self.model)]
        # A backup that has missed only the last step would have to copy whole buckets. No worker has had that
        # step, and doing it again costs far less.
        newest = max(complete)
        recent = sorted((stamp for stamp in complete if stamp.step >= newest.step - 1), reverse=True)
        self.stamp = min(recent, key=self._buckets_to_copy)
        self.keepers = self._keepers_of(self.stamp, halting)
        return self._restore()

    def _in_order(self) -> list[tuple[str, m.HoldsState]]:
        return [(s.member.id, self._states[s.member.id]) for s in self.view.workers if self._states]

    def _keepers_of(self, stamp: Stamp, halting: bool) -> list[str]:
        """Returns them in the view's order, but with those last who want another's state."""
        return [
            worker
            for worker, state in sorted(self._in_order(), key=lambda pair: pair[1].drifted or pair[1].lags)
            if stamp == state.held or (state.leads_to(stamp) and not halting)
        ]

    @property
    def is_seamless(self) -> bool:
        """Whether the workers' steps have gone on through this change, so that none is done again."""
        return self.view.overlaps and self.source in ("servers", "workers") and not self._is_regrouped

    @property
    def behind(self) -> tuple[str, ...]:
        """The workers whose last push leads to the chosen version. No later view can have further ones."""
        return tuple(worker for worker, state in self._states.items() if state.leads_to(self.stamp))

    @property
    def can_save_at_once(self) -> bool:
        """Whether the chosen version can be saved without the view becoming active."""
        if not self.model.worker_state:
            return True
        held = self._states[self.keepers[0]].held if self.keepers else None
        return held is not None and held.step == self.stamp.step

    @property
    def saver(self) -> str | None:
        """The worker whose state goes into this view's checkpoints, and to the workers that lack it."""
        if not (self.model.worker_state and self.view.workers):
            return None
        return self.keepers[0] if self.keepers else self.view.workers[0].member.id

    def lacks_state(self, worker: str) -> bool:
        if not self.model.worker_state or self.keepers[:1] == [worker]:
            return False
        return worker not in self.keepers or self._states[worker].drifted

    def lacks_place(self, worker: str) -> bool:
        """Whether the worker has the weights, and wants only the first keeper's place in the script."""
        return self.is_seamless and worker in self.keepers[1:] and self._states[worker].lags

    def has_initial_weights(self, worker: str) -> bool:
        """Whether the job is at its start, and this worker's own weights are those of the first keeper."""
        if self.source != "start" or not self.keepers:
            return False
        return self._states[worker].initial == self._states[self.keepers[0]].initial != ""

    def _buckets_to_copy(self, stamp: Stamp) -> int:
        held = self._holders[stamp]
        return sum(owner not in held[chunk] for chunk in self._buckets for owner in self.view.owners(chunk))

    def found(self, step: int | None) -> list[Effect]:
        """Without a checkpoint the job begins at version 0, which the view's first worker sends."""
        if self.phase != "finding":
            return []
        self.stamp = Stamp(step or 0, self.view.number)
        self.source = "start" if step is None else "checkpoint"
        first = [seat.member.id for seat in self.view.workers[:1] if step is None]
        self.keepers = first if self.model.worker_state else []
        seeds = [] if self.model.updates_on_workers else first
        return [*self._restore(), *(Send(worker, m.Seed(self.view)) for worker in seeds)]

    def load(self, sender: str, fetch: m.Fetch | m.FetchRows) -> Effect:
        """Has the disk answer a server that asks for a part of the checkpoint."""
        if isinstance(fetch, m.Fetch) and fetch.chunk in self.plan.chunks:
            return Load(sender, fetch.view, fetch.stamp, fetch.chunk)
        if isinstance(fetch, m.FetchRows) and fetch.table < len(self.model.tables):
            return LoadRows(sender, fetch, len(self.view.placement))
        raise Refused("a fetch of what is not here")

    def restored(self, sender: str) -> bool:
        """Returns True when the last server confirms. Every one counts, backups and former owners too."""
        if self.phase != "restoring":
            return False
        self.unanswered.discard(sender)
        if not self.unanswered:
            self.phase = "restored"
        return not self.unanswered

    def _restore(self) -> list[Effect]:
        """Tells each server where to fetch what it lacks: from the least busy holder, or from the disk."""
        self.phase = "restoring"
        self.unanswered = {seat.member.id for seat in self.view.servers}
        sources: dict[str, dict[int, str]] = {seat.member.id: {} for seat in self.view.servers}
        served: Counter[str] = Counter()
        blank = self.model.updates_on_workers and (self.source != "servers" or not self.behind)
        # At the start, a worker sends them all.
        existing = [] if blank or self.source == "start" else self._chunks
        for chunk in existing:
            holders = self._holders[self.stamp][chunk]
            for owner in self.view.owners(chunk):
                if owner not in holders:
                    sources[owner][chunk] = min(holders, key=served.__getitem__, default=COORDINATOR)
                    served[sources[owner][chunk]] += 1
        self.copied = served.total()
        return [Send(to, m.Restore(self.view.number, self.stamp, own, blank)) for to, own in sources.items()]
