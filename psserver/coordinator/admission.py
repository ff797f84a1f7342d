"""Letting members in, and sending them away."""

from collections.abc import Mapping

from pscluster.common.model.tensors import Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.events import Effect, End, Note, Settings
from pscluster.psserver.coordinator.planner import table_of
from pscluster.psserver.coordinator.roster import Roster, RosterEntry

MARK_TOLERANCE = 0.02
"""As a part of the norm. Two JPEG decoders differ by less, and two pictures by more."""


def dismiss(entry: RosterEntry, status: int = 0, reason: str = "it asked to leave") -> Send:
    entry.dismissed = True
    return Send(entry.member.id, m.Dismiss(status, reason))


class Admission:
    def __init__(self, settings: Settings, roster: Roster) -> None:
        self._settings, self._roster = settings, roster
        self.model: Model | None = None
        """What the first worker declared."""
        self._marks: dict[str, list[float]] = {}
        self._reported: set[str] = set()

    def hello(self, hello: m.Hello, now: float) -> list[Effect]:
        member = hello.member
        effects: list[Effect] = []
        if hello.note and member.id not in self._roster.entries:
            text = f"{member.name} was restarted after {hello.note}"
            effects.append(Note("restarted", text, {"member": member.name}))
        self._roster.greet(member, now).dismissed = False
        return [*effects, Send(member.id, self._settings.welcome)]

    def ready(self, entry: RosterEntry, ready: m.Ready, view: View | None) -> list[Effect]:
        """A worker with another model is sent away; before the first view, it fails the job."""
        if (entry.member.role == "worker") != (ready.model is not None):
            raise Refused("a worker without a model")
        if ready.model and (difference := self._difference(ready.model, view) or self._unlike(ready.marks)):
            reason = f"{entry.member.name} does not train this job's model: {difference}"
            if view is None:
                return [End("failed", reason)]
            return [Note("refused", reason, {"member": entry.member.name}), dismiss(entry, 2, reason)]
        self.model, self._marks = (
            self.model or ready.model,
            self._marks or {w: rest for w, *rest in ready.marks},
        )
        entry.ready, entry.awaited = ready, False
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

    def dismiss_leavers(self, view: View | None) -> list[Effect]:
        """Only a holder of chunks has anything to hand over."""
        holders = {seat.member.id for seat in view.servers} if view else set()
        return [dismiss(entry) for entry in self._roster.leavers() if entry.member.id not in holders]

    def dismiss_relieved(self, view: View) -> list[Effect]:
        """For a view that has become active: the leavers whose chunks are now with others."""
        owners = {owner for row in table_of(view) for owner in row}
        effects: list[Effect] = []
        for entry in self._roster.seated(view):
            if entry.leaving and entry.member.id not in owners:
                name = entry.member.name
                effects += [
                    Note("left", f"{name} has handed over its chunks", {"member": name}),
                    dismiss(entry),
                ]
        return effects

    def dismiss_stuck(self, view: View | None, now: float) -> list[Effect]:
        """The code after a script's loop is no step, and may take any time."""
        limit = self._settings.cluster.step_timeout
        return [
            dismiss(entry, 1, f"step {entry.beat.step} took longer than cluster.step_timeout")
            for entry in self._roster.seated(view)
            if entry.beat.state in ("computing", "evaluating")
            and now - entry.at_step_since > limit
            and not entry.dismissed
        ]

    def report_losses(self, lost: Mapping[str, str]) -> list[Effect]:
        """A note for each member that was not lost at the last call."""
        fresh = [(self._roster.entries[i].member, why) for i, why in lost.items() if i not in self._reported]
        self._reported = set(lost)
        return [
            Note("left", f"{member.name} on {member.host} left: {why}", {"member": member.name, "why": why})
            for member, why in fresh
        ]
