"""The next view, as a function of the last one and of who is there now."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Model, Sync, TensorSpec
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Seat, View
from pscluster.psserver.coordinator import placement, sizing
from pscluster.psserver.coordinator.balance import apportion
from pscluster.psserver.coordinator.events import CoordinatorSettings
from pscluster.psserver.coordinator.roster import RosterEntry


def table_of(view: View) -> placement.Placement:
    return [view.owners(slot) for slot in range(len(view.placement))]


def held_by(view: View, holders: placement.Placement) -> View:
    """Returns the view with each chunk left where it is now, provided that every one is somewhere."""
    index = {seat.member.id: position for position, seat in enumerate(view.servers)}
    rows = tuple(tuple(index[holder] for holder in row) for row in holders)
    return replace(view, placement=rows) if rows and all(rows) else view


def shares_by_data(workers: Sequence[RosterEntry], batch: int) -> dict[str, int]:
    """Returns shares in proportion to each host's own data, and at least one sample for each worker."""
    on_host = Counter(entry.member.host for entry in workers)
    weights = [(entry.ready.samples if entry.ready else 1) / on_host[entry.member.host] for entry in workers]
    shares = apportion(weights, batch)
    for index, share in enumerate(shares):
        if not share and max(shares) > 1:
            shares[shares.index(max(shares))] -= 1
            shares[index] = 1
    return {entry.member.id: share for entry, share in zip(workers, shares, strict=True)}


def groups_of(workers: Sequence[RosterEntry], size: int) -> list[list[str]]:
    """Cuts the workers into groups, with those of one host together. The last group may be short."""
    hosts = list(dict.fromkeys(entry.member.host for entry in workers))
    ids = [entry.member.id for entry in sorted(workers, key=lambda entry: hosts.index(entry.member.host))]
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def shares_in_groups(workers: Sequence[RosterEntry], sync: Sync, batch: int) -> dict[str, int]:
    """Returns the shares for async mode, in which each group has a whole batch."""
    return {
        worker: share
        for group in groups_of(workers, min(sync.group_size, batch))
        for worker, share in zip(group, apportion([1] * len(group), batch), strict=True)
    }


def next_view(
    settings: CoordinatorSettings,
    model: Model,
    last: View | None,
    workers: Sequence[RosterEntry],
    servers: Sequence[RosterEntry],
    shares: Mapping[str, int],
    skipped: tuple[int, ...],
    *,
    repair_only: bool,
    thawed: tuple[TensorSpec, ...] = (),
    first: Sync | None = None,
) -> View:
    """Returns the next view. Workers without a share stay out, so that they cost the others nothing.

    A server that is leaving stays in, without chunks, for the new owners to copy from. The `first` view may
    have another mode or codec than the model's.
    """
    number = last.number + 1 if last else settings.first_view
    sync = last.sync if last else first or model.sync
    sharing = [entry for entry in workers if shares.get(entry.member.id)]
    alone = [entry for entry in workers if last and last.solo and last.seat(entry.member.id)]
    if settings.servers and not servers and not alone:  # Such a view only saves what its worker holds.
        alone = list(workers[:1])
    if not alone and (not settings.servers or (not last and settings.alone_if_faster and len(sharing) == 1)):
        alone = [max(workers, key=lambda entry: shares.get(entry.member.id, 0))]
    if alone:
        sharing, servers, shares = alone, alone, {alone[0].member.id: model.batch}

    in_groups = MODES[sync.mode].hands_out_batches
    size = min(sync.group_size, model.batch) if in_groups else max(len(sharing), 1)
    group = {worker: index for index, own in enumerate(groups_of(sharing, size)) for worker in own}

    def seat(entry: RosterEntry) -> Seat:
        before = last.seat(entry.member.id) if last else None
        samples = entry.ready.samples if entry.ready and settings.local_data else 0
        since, member = before.since if before else number, entry.member
        return Seat(member, since, shares.get(member.id, 0), samples, group.get(member.id, 0))

    staying = [entry for entry in servers if not entry.leaving] or servers
    hosts = {own.member.id: "" if own.member.host in settings.tied else own.member.host for own in staying}
    if last and last.tensors == thawed:
        chunk_values, table = last.chunk_values, table_of(last)
    else:
        layout = Layout(thawed or model.tensors)
        members = [entry.member for entry in (*workers, *servers)]
        joiners = bool(settings.cluster.listen)
        chunk_values = sizing.chunk_values(layout, sync, len(staying), members, joiners=joiners)
        slots = -(-layout.size // chunk_values)
        if model.tables:  # Each slot has one bucket, so that even slots make even shards.
            slots = len(staying) * -(
                -max(settings.buckets, len(staying) * settings.buckets // 8) // len(staying)
            )
        table = [[] for _ in range(min(slots, placement.MAX_SLOTS))]
    if repair_only and last and all(hosts.keys() & set(row) for row in table):
        table = placement.repair(table, hosts)
    else:
        is_spread = len({own.member.host for own in staying}) > 1
        is_precious = is_spread and not model.updates_on_workers  # A mean can be redone.
        replicas = settings.cluster.replicas or (2 if is_precious else 1)
        table = placement.arrange(table, hosts, replicas)
    index = {entry.member.id: position for position, entry in enumerate(servers)}
    rows = tuple(tuple(index[owner] for owner in row) for row in table)
    # The first worker is the chief. That is the one that has been there longest, and so has seen most.
    seats = tuple(sorted(map(seat, sharing), key=lambda own: own.since)), tuple(map(seat, servers))
    return View(number, *seats, rows, chunk_values, model.digest, skipped, sync=sync, tensors=thawed)
