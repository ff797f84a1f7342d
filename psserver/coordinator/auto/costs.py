"""What one exchange of the model costs, from its size, the job's layout and the link."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Model, TensorSpec
from pscluster.common.protocol.view import Member, View

CHUNK_SECONDS = 0.0004
"""What a process needs for the messages of one chunk."""
PACKING_SECONDS = 0.05 / 100e6
"""What a core needs to pack and unpack one byte. A server does that even where the workers have GPUs."""
SMALL_TENSOR = 4096
"""The harder codecs send tensors of fewer values as they are."""


class Link(NamedTuple):
    rate: float
    """The bytes a second that the busiest network card moves in each direction."""
    round_trip: float

    def slowed(self, factor: float) -> "Link":
        return Link(self.rate / factor, self.round_trip * factor)

    def __str__(self) -> str:
        bits, milliseconds = 8 * self.rate, 1000 * self.round_trip
        unit, name = (1e9, "Gbit/s") if bits >= 1e9 else (1e6, "Mbit/s")
        return f"{_brief(bits / unit)} {name} with a round trip of {_brief(milliseconds)} ms"


def _brief(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.1f}"


def duration(seconds: float) -> str:
    return f"{_brief(seconds)} s" if seconds >= 1 else f"{_brief(1000 * seconds)} ms"


def packed_bytes(tensors: Sequence[TensorSpec], codec: str) -> float:
    """Returns about how large these tensors are in a push. The exact figure would need the kernels."""
    if not CODECS[codec].packs:
        return 4.0 * Layout(tensors).size

    def each(tensor: TensorSpec) -> float:
        if tensor.kind == "bytes":
            return 1
        return 4 * CODECS[codec].ratio if tensor.kind == "param" and tensor.size >= SMALL_TENSOR else 4

    return sum(tensor.size * each(tensor) for tensor in tensors)


def senders(workers: Sequence[Member], servers: Sequence[Member]) -> list[Member]:
    """Returns the workers whose pushes cross the network. Of those that share memory, only the first's do."""
    leads = {worker.domain or worker.id: worker for worker in reversed(workers)}
    return [lead for lead in leads.values() if any(server.host != lead.host for server in servers)]


class Costs:
    """Knows how many bytes each network card carries under one view's layout. It does not change."""

    def __init__(self, view: View, model: Model) -> None:
        tensors = view.tensors or model.tensors
        self.sizes = {codec: packed_bytes(tensors, codec) for codec in CODECS}
        self._chunks = -(-Layout(tensors).size // view.chunk_values)
        self.servers = [view.servers[index].member for index in sorted({row[0] for row in view.placement})]
        leads = senders([seat.member for seat in view.workers], self.servers)
        self._pushers = Counter(lead.host for lead in leads)
        # For each host: the part of the model that it leads, and the parts that it sends and gets as copies.
        self._led, self._forwarded, self._copied = (dict.fromkeys(_hosts(view), 0.0) for _ in range(3))
        for row in view.placement:
            primary, *backups = (view.servers[index].member.host for index in row)
            self._led[primary] += 1 / len(view.placement)
            for backup in (host for host in backups if host != primary):
                self._forwarded[primary] += 1 / len(view.placement)
                self._copied[backup] += 1 / len(view.placement)
        self._workers = len({seat.member.domain or seat.member.id for seat in view.workers})
        self.far = {lead.id: 1 - self._led[lead.host] for lead in leads}
        """For each worker that pushes across the network, the part of the model for which it does."""
        self.round_trips = 2 if any(self._forwarded.values()) else 1
        """A reply waits for the backups' confirmation."""
        self.card_bytes = {codec: self._busiest_card(codec) for codec in CODECS}
        """For each codec, what one exchange puts on the busiest card, in its busier direction."""
        self.push_load = max(max(self._pushes(host)) for host in self._led)
        """The same for the pushes alone, as a multiple of one worker's whole push."""

    def _pushes(self, host: str) -> tuple[float, float]:
        """Returns how many whole pushes leave a host and how many reach it. Replies go the other way."""
        here, led = self._pushers[host], self._led[host]
        return here * (1 - led), led * (self._pushers.total() - here)

    def _busiest_card(self, codec: str) -> float:
        plain, packed = self.sizes["none"], self.sizes[codec]
        copy = min(plain, self._workers * packed) + (packed if CODECS[codec].packs else 0)
        return max(
            packed * sum(self._pushes(host)) + copy * max(self._forwarded[host], self._copied[host])
            for host in self._led
        )

    def on_link(self, codec: str, link: Link) -> float:
        """Returns the seconds that the link needs for one exchange."""
        return self.card_bytes[codec] / link.rate + self.round_trips * link.round_trip

    def on_cores(self, codec: str) -> float:
        """Returns the seconds that one exchange takes however fast the link is."""
        packing = PACKING_SECONDS * self.sizes["none"] if CODECS[codec].packs else 0.0
        return CHUNK_SECONDS * self._chunks + packing

    def exchange(self, codec: str, link: Link) -> float:
        return max(self.on_link(codec, link), self.on_cores(codec))


def _hosts(view: View) -> set[str]:
    return {member.host for member in view.members.values()}
