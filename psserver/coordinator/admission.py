"""Letting members in, and sending them away."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pscluster.common.model.tensors import Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import Member, View
from pscluster.psserver.coordinator.events import CoordinatorSettings, Effect, End, Note
from pscluster.psserver.coordinator.planner import table_of
from pscluster.psserver.coordinator.roster import Roster, RosterEntry

MARK_TOLERANCE = 0.02
"""How far two workers' marks may differ, as a part of the norm.

Two JPEG decoders differ by less, and two pictures by more."""


class Admission:
    """Owns the job's model, as the first worker declared it. The `Coordinator` has it check each newcomer."""

    def __init__(self, settings: CoordinatorSettings, roster: Roster) -> None:
        self._settings, self._roster = settings, roster
        self.model: Model | None = None
        self._marks: dict[str, list[float]] = {}
        self._reported: set[str] = set()
        self._micro_batches: dict[str, int] = {}

    def hello(self, hello: m.Hello, view: View | None, now: float) -> list[Effect]:
        member = hello.member
        effects: list[Effect] = []
        if hello.note and member.id not in self._roster.entries:
            text = f"{member.name} was restarted after {hello.note}"
            effects.append(Note("restarted", text, {"member": member.name}))
        self._roster.greet(member, now)
        micro_batch, leads = self._micro_batches.get(member.name, 0), self._will_lead(member, view)
        welcome = replace(self._settings.welcome, micro_batch=micro_batch, leads=leads, is_late=bool(view))
        return [*effects, Send(member.id, welcome)]

    def _will_lead(self, member: Member, view: View | None) -> bool:
        """The first view's chief is the first by name. Without the names, the first to come is the guess."""
        if view:
            return all(seat.member.name == member.name for seat in view.workers)
        expected = (name for name in self._settings.expected if name.startswith("worker"))
        greeted = (own.member.name for own in self._roster.entries.values() if own.member.role == "worker")
        return member.name == next(expected, next(greeted, None))

    def shrink(self, member: Member, micro_batch: int) -> list[Effect]:
        """Remembers the size of pass with which a worker that has run out of memory starts again."""
        self._micro_batches[member.name] = micro_batch
        text = f"{member.name} ran out of memory, and goes on with passes of at most {micro_batch} samples"
        return [Note("warning", text, {"member": member.name, "micro_batch": micro_batch})]

    def ready(self, entry: RosterEntry, ready: m.Ready, view: View | None) -> list[Effect]:
        """A worker with another model is sent away; before the first view, it fails the job."""
        if (entry.member.role == "worker") != (ready.model is not None):
            raise Refused("a worker without a model")
        if ready.model and (difference := self._difference(ready.model, view) or self._unlike(ready.marks)):
            reason = f"{entry.member.name} does not train this job's model: {difference}"
            if view is None:
                return [End("failed", reason)]
            return [Note("refused", reason, {"member": entry.member.name}), entry.dismiss(2, reason)]
        self.model = self.model or ready.model
        self._marks = self._marks or {words: figures for words, *figures in ready.marks}
        entry.admit(ready)
        return []

    def _difference(self, model: Model, view: View | None) -> str | None:
        if self.model:
            return self.model.difference(model)
        return "its tensors or settings differ" if view and view.model != model.digest else None

    def _unlike(self, marks: m.Marks) -> str | None:
        for words, total, norm in marks:
            first, first_norm = self._marks.get(words, (total, norm))
            if max(abs(total - first), abs(norm - first_norm)) > MARK_TOLERANCE * max(norm, first_norm):
                return words
        return None

    def dismiss_leavers(self, view: View | None, last_keepers: Sequence[str]) -> list[Effect]:
        """Lets go at once of the leavers that have nothing to hand over."""
        holders = {*last_keepers, *(seat.member.id for seat in (view.servers if view else ()))}
        return [entry.dismiss() for entry in self._roster.leavers() if entry.member.id not in holders]

    def dismiss_relieved(self, view: View) -> list[Effect]:
        """Lets go of the leavers whose chunks are with others, now that `view` has become active."""
        owners = {owner for row in table_of(view) for owner in row}
        effects: list[Effect] = []
        for entry in self._roster.seated(view):
            if entry.leaving and entry.member.id not in owners:
                name = entry.member.name
                effects += [
                    Note("left", f"{name} has handed over its chunks", {"member": name}),
                    entry.dismiss(),
                ]
        return effects

    def dismiss_stuck(self, view: View | None, now: float) -> list[Effect]:
        """Restarts workers whose step takes too long. The code after a script's loop may take any time."""
        limit = self._settings.cluster.step_timeout
        return [
            entry.dismiss(1, f"step {entry.beat.step} took longer than cluster.step_timeout")
            for entry in self._roster.seated(view)
            if entry.stuck_for(now) > limit and not entry.dismissed
        ]

    def report_losses(self, lost: Mapping[str, str]) -> list[Effect]:
        """Returns a note for each member that has been lost since the last call."""
        fresh = [(self._roster.entries[i].member, why) for i, why in lost.items() if i not in self._reported]
        self._reported = set(lost)
        return [
            Note("left", f"{member.name} on {member.host} left: {why}", {"member": member.name, "why": why})
            for member, why in fresh
        ]
