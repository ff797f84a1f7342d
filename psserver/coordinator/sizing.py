"""How many servers a job needs, and how large its chunks are. Both wait until a worker declares the model."""

import math
from collections.abc import Iterable, Sequence

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Model, Sync
from pscluster.common.protocol.modes import FRAGMENTS, MODES
from pscluster.common.protocol.view import Member, View
from pscluster.psserver.coordinator.event_text import count
from pscluster.psserver.coordinator.events import CoordinatorSettings
from pscluster.psserver.coordinator.roster import RosterEntry

SERVER_BYTES = 16 << 20
"""A server sums on one thread, and so many bytes of pushes take it about two milliseconds."""
SHARED_CHUNK_BYTES, LOOPBACK_CHUNK_BYTES = 1 << 20, 4 << 20
"""On one host, the cores set the pace. A notice names several chunks, but each that is sent wakes threads."""
CHUNKS_TO_PIPELINE = 8
"""With so many chunks on a server, a link carries replies for most of the time that it carries pushes."""


def chunk_values(
    layout: Layout, sync: Sync, servers: int, members: Sequence[Member], *, joiners: bool = False
) -> int:
    """Returns the length of a chunk. It stays for the whole job, whatever `auto` chooses later.

    A job that expects `joiners` from outside gets a network's chunks, even while it has one host.
    """
    unit = max(servers, 1) * (FRAGMENTS if sync.auto or MODES[sync.mode].overlaps else 2)
    largest, size = CODECS["none" if sync.auto else sync.codec].chunk_bytes, 4 * layout.size
    if len({member.host for member in members}) == 1 and not joiners:
        if any(member.domain for member in members):
            return layout.chunk_values(unit, SHARED_CHUNK_BYTES)
        largest = LOOPBACK_CHUNK_BYTES
    # Each message has a fixed cost, which outweighs the pipeline's gain below a quarter of the largest size.
    wanted = min(largest, max(largest / 4, size / (CHUNKS_TO_PIPELINE * max(servers, 1))))
    # The busiest link sets the pace, so all servers get as many chunks.
    return layout.chunk_values(unit * math.ceil(size / wanted / unit), largest)


def further_servers(settings: CoordinatorSettings, model: Model) -> Sequence[str]:
    """Returns the names of those in the launcher's reserve that this model keeps busy."""
    pushed, names = 4 * Layout(model.tensors).size * settings.workers, list[str]()
    for tier in settings.reserve:
        if pushed > SERVER_BYTES * (settings.servers + len(names)):
            names += tier
    return names


def spares_servers(view: View | None, entries: Iterable[RosterEntry]) -> bool:
    """Returns whether the gradients stay on the GPUs; or, before the first view, whether they look set to."""
    if view:
        return view.is_one_pool or not view.workers
    workers = [entry for entry in entries if entry.member.role == "worker"]
    able = all(entry.ready.pools if entry.ready else entry.member.device != "cpu" for entry in workers)
    return able and all(entry.member.shares_memory(workers[0].member) for entry in workers)


def in_words(model: Model, view: View) -> str:
    """Says what has been chosen for the job."""
    if view.solo:
        return "The worker runs the optimiser on its own, with no servers."
    pushed = 4e-6 * Layout(view.tensors or model.tensors).size * len(view.workers)
    if view.is_one_pool:
        text = f"The workers sum {pushed:,.1f} MB of gradients a step on the GPU, and run the optimiser."
        if view.in_force != view.sync:
            text += f" Nothing leaves it for {view.sync.codec} to pack, so steps are exact."
        return text
    servers = f"{count(len(view.servers), 'server')} for {pushed:,.1f} MB of gradients a step"
    chunks = f"chunks of {view.chunk_values // 256:,} KiB"
    site = "workers" if model.updates_on_workers else "servers"
    pooled = f" {len(view.pooled)} of them sum on the GPU within their host." if view.pooled else ""
    fewest, *_, most = sorted(2 * [member.socket_threads for member in view.members.values()])
    threads = f"{fewest} to " * (fewest < most) + count(most, "thread")
    return (
        f"The job has {servers}, in {chunks}. Each process moves its messages on {threads}. "
        f"The {site} run the optimiser.{pooled}"
    )
