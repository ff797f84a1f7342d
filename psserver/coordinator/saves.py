"""Which versions to ask the servers for, and when all parts of one have come."""

from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.rules import RULES
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import Download
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.snapshot import check_part
from pscluster.common.protocol.view import Stamp
from pscluster.common.spec.cadence import Cadence
from pscluster.common.stored.checkpoint_format import SCRIPT_STATE, STATE, WEIGHTS, Summary
from pscluster.common.tables.frames import one_array
from pscluster.common.tables.terms import bucket_chunks, width
from pscluster.psserver.coordinator.events import Abandon, Begin, Commit, Effect, Write, WriteBlock
from pscluster.psserver.coordinator.view_change import ViewChange

BACKLOG_BYTES, BACKLOG_VERSIONS = 64 << 20, 16
"""How far checkpoints may lag before one is left out. Training never waits for the disk."""
WORKER_STATE = -1
"""The number under which a worker's files count among a version's chunks."""


def _check_offer(offer: m.Offered) -> None:
    if len({WEIGHTS, STATE, SCRIPT_STATE}.intersection(offer.files)) != len(offer.files):
        raise Refused("a file that no checkpoint has")
    try:
        msgspec.json.decode(offer.summary, type=Summary)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Refused("an offer without a summary") from None


class Saves:
    """Owns one view's requests for snapshots, and counts their parts.

    The `Coordinator` calls it. Parts are keyed by their stamp, so a checkpoint never mixes two attempts at a
    step. Where the exchange overlaps the steps, not every step has a version. A request is then for the first
    one at its step or later, and `lands` there when the first part comes.
    """

    def __init__(
        self, change: ViewChange, cadence: Cadence | None, awaits_frozen: Callable[[], bool] = lambda: False
    ) -> None:
        """Nothing is committed while the run `awaits_frozen`, since no model is whole without those."""
        view, model = change.view, change.model
        self._view, self._model, self._plan, self._cadence = view, model, change.plan, cadence
        self._start, self._saver, self._awaits_frozen = change.stamp, change.saver, awaits_frozen
        primaries = [] if model.updates_on_workers else view.primaries
        self._holders = list(dict.fromkeys([*primaries, *filter(None, [change.saver])]))
        self._downloads: dict[Stamp, Download] = {}
        self._last = view.last_step(model)
        self._state_rows = len(RULES[model.rule].state)
        self._buckets = bucket_chunks(model, view)
        chunks = 0 if model.updates_on_workers else len(change.plan.chunks)
        self._part_count = chunks + len(self._buckets) + model.worker_state
        self._rows: Counter[tuple[Stamp, str]] = Counter()
        self._table_bytes: Counter[Stamp] = Counter()
        self._backlog = self._backlog_with(BACKLOG_BYTES if model.tables else 0)
        self._armed: dict[int, bool] = {}
        self._overlaps = view.overlaps
        self._landed: dict[int, int] = {}
        """For each request that has been answered with a later version, that version."""
        self._parts: dict[Stamp, set[int]] = {}
        self.committing: set[Stamp] = set()
        self._after = 0
        self._misses = 0
        self._soon: int | None = None
        """The version that `arm_soon` has asked for."""

    def start(self, step: int, saved: int, *, timed: bool = False) -> list[Effect]:
        """Asks for what is due from version `step` on, given that the last checkpoint was at `saved`.

        If a run has any checkpoints, `timed` ones too, its last step gets one. So its newest checkpoint is
        never older than its model.
        """
        self._after = max(step, saved) if self._overlaps else step
        effects = self.arm(self._last, with_state=bool(self._cadence or timed or saved))
        if self._cadence and self._cadence.falls(saved, step):  # A view change cut that one short.
            effects += self.arm(step)
        return effects + self._arm_ahead()

    def is_armed(self, step: int) -> bool:
        return step in self._armed

    def arm(self, step: int, *, with_state: bool = True, at_once: bool = False) -> list[Effect]:
        if step in self._armed:
            return []
        self._armed[step] = with_state
        return [Send(holder, m.Arm(self._view.number, step, with_state, at_once)) for holder in self._holders]

    def arm_soon(self, step: int) -> list[Effect]:
        """Asks for the first version after `step` that can still be caught, unless that is under way."""
        if self._soon in self._armed or self._soon in self._landed:
            return []
        self._soon = min(self._model.after(step), self._last)
        return self.arm(self._soon) if self._soon < self._last else []

    def part(self, sender: str, part: m.Part, arrays: Sequence[Floats]) -> list[Effect]:
        check_part(self._plan, self._state_rows, part, list(arrays))
        step, has_come = part.stamp.step, part.chunk in self._parts.get(part.stamp, ())
        self._land(step)
        if step not in self._armed or (self._overlaps and (has_come or part.stamp in self.committing)):
            return [Send(sender, m.Stored(part.view))]
        if has_come:
            raise Refused("a part that came before")
        return self._write(part.stamp, Write(sender, part, arrays), [part.chunk])

    def rows(self, sender: str, part: m.SaveRows | m.RowsSaved, arrays: Sequence[Floats]) -> list[Effect]:
        """Takes a part of the tables. A sender's buckets count only once all of its rows have come."""
        stamp, tables = part.stamp, self._model.tables
        if stamp.step not in self._armed or stamp in self.committing:
            return [Send(sender, m.Stored(part.view))]
        if isinstance(part, m.RowsSaved):
            if len(part.updates) != len(tables) or any(chunk not in self._buckets for chunk in part.chunks):
                raise Refused("a part that does not fit the tables")
            whole = self._rows.pop((stamp, sender), 0) == part.count
            return self._write(stamp, Write(sender, part, ()), part.chunks if whole else ())
        if part.table >= len(tables):
            raise Refused("a part that does not fit the tables")
        records = one_array(arrays, part.count, width(tables[part.table], with_state=self._armed[stamp.step]))
        self._rows[stamp, sender] += part.count
        self._table_bytes[stamp] += records.nbytes
        return self._write(stamp, Write(sender, part, arrays), ())

    def state(self, sender: str, part: m.Offered | m.Block) -> list[Effect]:
        """Takes a worker's offer of its state, or a block of that, and asks for the blocks that follow."""
        if sender != self._saver:
            raise Refused("a state that was not asked for")
        step, number = part.step if isinstance(part, m.Offered) else part.asked.step, self._view.number
        stamp = self._start if step == self._start.step else Stamp(step, number)
        release = Send(sender, m.Release(number, step))
        if isinstance(part, m.Offered):
            _check_offer(part)
            self._land(step)
            if stamp in self._downloads:
                return []
            has_come = stamp in self.committing or WORKER_STATE in self._parts.get(stamp, ())
            if step not in self._armed or has_come:
                return [release]
            self._downloads[stamp] = Download(number, COORDINATOR, step, ((sender, n) for n in part.files))
        elif stamp in self._downloads:
            self._downloads[stamp].take(part)
        else:
            return [release]  # That checkpoint has been given up.
        download = self._downloads[stamp]
        follows = [Send(sender, read) for read in download.ask()]
        if not download.done:
            return self._write(stamp, WriteBlock(stamp, part, follows), ())
        del self._downloads[stamp]
        return [release, *self._write(stamp, WriteBlock(stamp, part, ()), [WORKER_STATE])]

    def _land(self, version: int) -> None:
        """Turns the open requests for earlier steps into one for this version."""
        if not self._overlaps:
            return
        begun = {stamp.step for stamp in (*self._parts, *self.committing)}
        for step in [step for step in self._armed if step < version and step not in begun]:
            self._armed[version] = self._armed.pop(step) or self._armed.get(version, False)
            self._landed[step], self._after = version, max(self._after, version)

    def _write(self, stamp: Stamp, write: Write | WriteBlock, chunks: Sequence[int]) -> list[Effect]:
        effects: list[Effect] = []
        if stamp not in self._parts:
            self._parts[stamp] = set()
            final = stamp.step == self._last
            effects.append(Begin(stamp, self._view, self._model, self._armed[stamp.step], final))
        self._parts[stamp].update(chunks)
        return [*effects, write, *self.commit_whole()]

    def commit_whole(self) -> list[Effect]:
        """Commits the versions of which every part has come."""
        if self._awaits_frozen():
            return []
        whole = sorted(stamp for stamp, parts in self._parts.items() if len(parts) == self._part_count)
        for stamp in whole:
            del self._parts[stamp]
            self._backlog = self._backlog_with(self._table_bytes.pop(stamp, 0))
            self.committing.add(stamp)
        return [Commit(stamp) for stamp in whole]

    def _backlog_with(self, table_bytes: int) -> int:
        state_rows = 2 if self._model.updates_on_workers else self._state_rows  # Most optimisers have two.
        size = 4 * self._plan.size * (1 + state_rows) + table_bytes
        return max(1, min(BACKLOG_VERSIONS, BACKLOG_BYTES // size))

    def missed(self, missed: m.Missed) -> list[Effect]:
        version = self._landed.pop(missed.step, missed.step)
        is_sure = version != missed.step and version in (self._last, *(own.step for own in self.committing))
        if is_sure or self._armed.pop(version, None) is None:
            return []
        self._misses += 1
        self._after = max(self._after, missed.reached + self._misses * self._model.sync.period)
        effects = self.abandon(version)
        if missed.step == self._soon:  # The steps are quicker than the messages, so aim further ahead.
            effects += self.arm_soon(missed.reached + (self._misses - 1) * (missed.reached - missed.step))
        return effects + self._arm_ahead()

    def committed(self, stamp: Stamp) -> list[Effect]:
        self.committing.remove(stamp)
        self._armed.pop(stamp.step, None)
        self._landed = {step: version for step, version in self._landed.items() if version != stamp.step}
        self._misses = 0
        return self._arm_ahead()

    def abandon(self, step: int | None = None) -> list[Effect]:
        """Gives up the incomplete snapshots of one step, or all of them."""
        stamps = [stamp for stamp in self._parts if step in (None, stamp.step)]
        for stamp in stamps:
            del self._parts[stamp]
            self._downloads.pop(stamp, None)
        return [Abandon(stamp) for stamp in stamps]

    def _arm_ahead(self) -> list[Effect]:
        effects: list[Effect] = []
        while self._cadence and self._last in self._armed and len(self._armed) <= self._backlog:
            due = self._model.version_from(self._cadence.following(self._after))
            if due >= self._last:
                break
            self._after = due
            effects += self.arm(due)
        return effects
