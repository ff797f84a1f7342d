"""One server's chunks within one view: a primary writes the next version, and has its backups do so too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pscluster.common.model.tensors import Floats, aligned_zeros
from pscluster.common.optim import kernels
from pscluster.common.optim.update import Version
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Mean, average
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import Member, Stamp, View
from pscluster.psserver.shard.store import Store


class Reply(NamedTuple):
    """What a worker needs to get from a chunk's previous version to its newest."""

    form: m.Form
    arrays: list[Floats]


def visible(version: Version) -> Floats:
    """Returns the weights that workers compute on."""
    weights: Floats = version.weights if version.published is None else version.published
    return weights


def as_it_is(version: Version) -> Reply:
    """Returns the reply to a pull, which needs no earlier version."""
    return Reply("whole", [visible(version)]) if version.packed is None else Reply("packed", [version.packed])


class Replicator:
    """Writes new versions into the `Store`, and keeps track of the backups that have yet to confirm them.

    On a primary, `SyncStep` or `AsyncStep` calls `apply` with a mean. On a backup, they call `forward`.
    """

    def __init__(
        self,
        me: Member,
        view: View,
        store: Store,
        step: int,
        on_version: Callable[[int, Stamp], list[Send]],
    ) -> None:
        """Goes on from version `step`. `on_version` is called with each new version of a primary chunk."""
        self.me, self.view, self.payloads, self.store = me, view, store.payloads, store
        self._model, self._plan = store.payloads.model, store.plan
        self._updater, self._on_version = store.updater, on_version
        owners = {chunk: view.owners(chunk) for chunk in self._plan.chunks}
        self.steps = {chunk: step for chunk, ids in owners.items() if me.id in ids}
        """For each chunk held here, its newest version."""
        self.previous = dict.fromkeys(self.steps, step - 1)
        """For each, the version before that; or, until this view has made one, the step before."""
        self.backups = {chunk: ids[1:] for chunk, ids in owners.items() if ids[0] == me.id}
        """For each chunk whose primary this is, its backups."""
        self._primary_of = {chunk: ids[0] for chunk, ids in owners.items()}
        self._near = {seat.member.id for seat in view.workers if me.shares_memory(seat.member)}
        self._scratch = aligned_zeros(min(self._plan.values, self._plan.size))
        self._unconfirmed: dict[int, tuple[set[str], Reply]] = {}
        self._settled: dict[int, Reply] = {}

    def shares_memory(self, worker: str) -> bool:
        return worker in self._near

    def check(self, push: m.Push) -> None:
        if not self._fits(push, push.reach or ()) or any(chunk not in self.backups for chunk in push.chunks):
            raise Refused("a push that does not fit the model")

    def _fits(self, message: m.Push | m.Forward, versions: Sequence[int]) -> bool:
        """Checks the options; or, where the exchange overlaps the steps, the versions that are proposed."""
        if not self.view.overlaps:
            return not versions and self._updater.accepts(message.hyper)
        step, slot, limit = message.step, self._model.slot, self._model.step_limit
        return bool(versions) and all(step < own <= limit and slot(own) != slot(step) for own in versions)

    def credit(self, sender: str, push: m.Push, arrays: list[Floats]) -> list[Send]:
        """Credit returns on receipt. If it waited for the reply, workers that push their chunks in
        different orders would each fill their window and wait for the other."""
        if not arrays or (sender in self._near and not push.others):
            return []
        return [Send(sender, m.Credit(self.view.number, sum(array.nbytes for array in arrays)))]

    def gradient_buffer(self, chunk: int) -> Floats:
        """Returns room for a mean. One that goes to a backup is lent to the socket, so it gets its own."""
        length = self._plan.length(chunk)
        return np.empty(length, np.float32) if self.backups[chunk] else self._scratch[:length]

    def squares(self, chunk: int, gradient: Floats) -> float:
        runs = self._updater.trained(self._plan.segments[chunk])
        return float(sum(kernels.squares(gradient[run]) for run in runs))

    def apply(
        self, chunk: int, gradient: Floats, mean: Mean, factor: float = 1.0, pending: tuple[int, ...] = ()
    ) -> list[Send]:
        """Writes a primary chunk's next version. The chunk is among the `settled` once every copy has it."""
        needless = self._all_absent(chunk, mean.absent) or self._packs_mean(chunk)
        in_parts = self.payloads.packer(mean.step) and 0 < sum(map(len, mean.parts)) < len(gradient)
        scales = tuple(mean.scales) if in_parts and not needless else ()
        terms = mean.hyper, mean.absent, factor, scales, pending, mean.reach[0] if mean.reach else 0
        forward = m.Forward(self.view.number, self.steps[chunk], chunk, *terms)
        lent = [] if needless else mean.parts if scales else [gradient]
        reply = self._advance(forward, gradient, None)
        if not scales:  # The mean itself has been clipped by now.
            forward = replace(forward, factor=1.0)
        if reply.form == "packed":  # A backup adds the same change as the workers, and never works it out.
            lent = [*lent, *reply.arrays]
        if self.backups[chunk]:
            self._unconfirmed[chunk] = set(self.backups[chunk]), reply
        else:
            self._settled[chunk] = reply
        sends = [Send(backup, forward, lent) for backup in self.backups[chunk]]
        return sends + self._on_version(chunk, Stamp(self.steps[chunk], self.view.number))

    def settled(self) -> dict[int, Reply]:
        """Returns the chunks that all copies have got since the last call. Only those are replied to."""
        settled, self._settled = self._settled, {}
        return settled

    def forward(self, sender: str, forward: m.Forward, arrays: list[Floats]) -> list[Send]:
        """Repeats the primary's update on this backup, and confirms it."""
        chunk, codec = forward.chunk, self.payloads.codec
        if self.steps.get(chunk) != forward.step or self._primary_of[chunk] != sender:
            raise Refused("a forwarded sum out of turn")
        idle, packed_length = self._all_absent(chunk, forward.absent), codec.length(chunk) if codec else -1
        lengths = []
        if not (idle or self._packs_mean(chunk)):
            lengths = [packed_length for _ in forward.scales] or [self._plan.length(chunk)]
        with_reply = not idle and (self._packs_reply(forward) or self._packs_mean(chunk))
        if [len(array) for array in arrays] != ([*lengths, packed_length] if with_reply else lengths):
            raise Refused("a forwarded sum of the wrong length")
        proposed = [forward.until] if forward.until else []
        if not self._fits(forward, proposed) or (forward.factor < 1 and not forward.scales):
            raise Refused("a forwarded sum with the wrong options")
        gradient = self._scratch[: self._plan.length(chunk)]
        if forward.scales and lengths:
            average(self.payloads, chunk, True, arrays[: len(lengths)], forward.scales, gradient)
        elif lengths:
            gradient = arrays[0]
        self._advance(forward, gradient, arrays[-1] if with_reply else None)
        return [Send(sender, m.Confirm(self.view.number, forward.step, chunk))]

    def confirm(self, sender: str, confirm: m.Confirm) -> None:
        chunk = confirm.chunk
        waiting = self._unconfirmed[chunk][0] if chunk in self._unconfirmed else set()
        if sender not in waiting or self.previous[chunk] != confirm.step:
            raise Refused("a confirmation out of turn")
        waiting.remove(sender)
        if not waiting:
            self._settled[chunk] = self._unconfirmed.pop(chunk)[1]

    def _all_absent(self, chunk: int, absent: tuple[int, ...]) -> bool:
        return bool(absent) and all(segment.tensor in absent for segment in self._plan.segments[chunk])

    def _following(self, order: m.Forward) -> int:
        return order.until or self._model.after(order.step)

    def _packs_reply(self, order: m.Forward) -> bool:
        return self.store.publishes and self.payloads.packs_reply(self._following(order))

    def _packs_mean(self, chunk: int) -> bool:
        """Whether the next version is just a packed mean. That is then all that a backup gets."""
        return self._model.updates_on_workers and self.payloads.packer(self.steps[chunk]) is not None

    def _advance(self, order: m.Forward, gradient: Floats, change: Floats | None) -> Reply:
        """Overwrites the version before last: a push for this step proves that nobody needs it."""
        chunk, segments, step = order.chunk, self._plan.segments[order.chunk], self._following(order)
        if order.factor < 1:
            for run in self._updater.trained(segments):
                gradient[run] *= np.float32(order.factor)
        old, new = self.store.version(chunk, order.step), self.store.claim(chunk, step)
        idle, averages = self._all_absent(chunk, order.absent), self._model.updates_on_workers
        if self._packs_mean(chunk):
            reply = self._pack_mean(order, old, gradient, new, change)
        else:
            if self.view.overlaps and not averages:
                self._updater.add(segments, old, gradient, new, idle)
            else:
                self._updater.apply(segments, old, gradient, new, order.hyper, order.absent)
            new.residual = None
            reply = self._publish(order, old, new, idle, change)
        if idle and averages and self.view.overlaps:  # Workers add each mean to their weights.
            new.weights[:], new.packed = 0, None
        new.pending = order.pending
        self.store.seal(chunk, Stamp(step, self.view.number))
        self.steps[chunk], self.previous[chunk] = step, order.step
        return reply

    def _pack_mean(
        self, order: m.Forward, old: Version, mean: Floats, new: Version, packed: Floats | None
    ) -> Reply:
        """Each version has its own residual, so a step that is done again starts from the same one.

        A backup gets the reply `packed` by its primary, and keeps no residual.
        """
        chunk, codec, new.counts = order.chunk, self.payloads.codec, old.counts
        assert codec is not None
        if self._all_absent(chunk, order.absent):
            new.packed, new.residual = old.packed, None if old.residual is None else old.residual.copy()
            return Reply("unchanged", [])
        if packed is not None:
            new.packed, new.residual = packed.copy(), None
            return Reply("packed", [new.packed])
        residual = aligned_zeros(len(mean)) if old.residual is None else old.residual
        new.residual = aligned_zeros(len(mean)) if new.residual is None else new.residual
        new.packed = np.empty(codec.length(chunk), np.float32)
        codec.encode(chunk, mean, order.absent, residual, new.residual, new.packed)
        return Reply("packed", [new.packed])

    def _publish(
        self, order: m.Forward, old: Version, new: Version, idle: bool, change: Floats | None
    ) -> Reply:
        """Writes the weights that workers will see. A backup gets the packed `change` from its primary."""
        chunk, codec = order.chunk, self.payloads.codec
        if codec and self._packs_reply(order):
            if idle:
                new.published[:] = old.published
                return Reply("unchanged", [])
            if change is None:
                change = codec.publish(chunk, new.weights, old.published, new.published)
            else:
                codec.advance(chunk, change, old.published, new.published)
            return Reply("packed", [change])
        if self.store.publishes:
            new.published[:] = new.weights
            idle = idle and np.array_equal(old.published, new.published)
        return Reply("unchanged", []) if idle else Reply("whole", [visible(new)])
