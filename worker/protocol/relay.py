"""What a team's lead does for the other workers on its host: it sums their pushes, and passes on the replies.

To them it is like a server that shares memory. They map its weights, so only notices travel.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from pscluster.common.codec.feedback import Attempt
from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Accumulator
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Member, View

if TYPE_CHECKING:
    from pscluster.common.codec.host import Encoder


class Relay:
    """Owns the team's sums within one view. The lead's `Exchange` calls it.

    `onward(push, array)` returns the messages that take one chunk's sum to its primary.
    """

    def __init__(
        self,
        payloads: Payloads,
        view: View,
        team: Sequence[Member],
        chunks: Collection[int],
        onward: Callable[[m.Push, Floats | None], list[Send]],
        encoder: "Encoder | None",
    ) -> None:
        self._skipped, self._encoder = view.skipped, encoder
        self._payloads, self.chunks, self._onward = payloads, chunks, onward
        self._lead, *others = ids = [member.id for member in team]
        self._others = tuple(others)
        self._on_gpus = {member.id for member in team if member.device != "cpu"}
        self._accumulator = Accumulator(payloads, ids)
        self._sums = np.empty(2 * payloads.stride, np.float32)
        """The sums are laid out like an outbox. Pages that are never used cost nothing."""
        self._scratch = np.empty(min(payloads.plan.values, payloads.plan.size), np.float32)
        self._latest: dict[int, m.Values] = {}
        """The notice of each chunk's newest version."""
        self._waiting: dict[int, list[str]] = defaultdict(list)
        """The workers that wait for each chunk's next version."""

    def push(self, sender: str, push: m.Push, arrays: Sequence[Floats], batch: int) -> list[Send]:
        """Takes a push, and sends on each sum that it completes. A non-finite one is reported as `batch`."""
        if any(chunk not in self._latest or self._latest[chunk].step != push.step for chunk in push.chunks):
            raise Refused("a push out of turn")
        complete, sends = self._accumulator.add(sender, push, arrays), []
        if sender != self._lead:
            for chunk in push.chunks:
                self._waiting[chunk].append(sender)
        for chunk in complete:
            sends += self._sum(push.view, push.step, chunk)
        return sends + self._accumulator.report(push.view, batch)

    def pull(self, sender: str, pull: m.Pull) -> list[Send]:
        if sender not in self._others or any(chunk not in self.chunks for chunk in pull.chunks):
            raise Refused("a pull of what is not here")
        for chunk in pull.chunks:
            if chunk not in self._latest:
                self._waiting[chunk].append(sender)
        return [Send(sender, self._latest[chunk]) for chunk in pull.chunks if chunk in self._latest]

    def arrived(self, values: m.Values, arrays: Sequence[Floats]) -> list[Send]:
        """Tells the team that a chunk is now in the lead's memory. A GPU gets the packed change as well."""
        (chunk,) = values.chunks
        self._latest[chunk] = whole = replace(values, form="whole")
        as_it_came = values, arrays if values.form == "packed" else ()
        return [
            Send(worker, *as_it_came) if worker in self._on_gpus else Send(worker, whole)
            for worker in self._waiting.pop(chunk, ())
        ]

    def _sum(self, view: int, step: int, chunk: int) -> list[Send]:
        payloads = self._payloads
        out, encoder = payloads.within(self._sums, chunk, step), payloads.packer(step) and self._encoder
        values = self._scratch[: payloads.plan.length(chunk)] if encoder else out
        if (mean := self._accumulator.mean(chunk, values)) is None:
            return []
        self._accumulator.reopen(chunk)
        if encoder and len(mean.parts) == 1:  # That is a pool's sum, which need not lose any more.
            out[:] = mean.parts[0]
        elif encoder and mean.weight:
            encoder.encode(Attempt(view, step, self._skipped), chunk, values, mean.absent, out)
        push = m.Push(view, step, (chunk,), mean.weight, mean.hyper, mean.absent, self._others, mean.reach)
        return self._onward(push, out if mean.weight else None)
