"""Which servers hold which chunks: evenly, with copies on different hosts, and moving little."""

from collections import Counter
from collections.abc import Mapping, Sequence

MAX_SLOTS = 1024
"""Chunks are dealt into at most so many slots, which keeps a view small for any model."""

Placement = list[list[str]]
"""For each slot its owners' ids, the primary first."""


def repair(table: Sequence[Sequence[str]], hosts: Mapping[str, str]) -> Placement:
    """Drops the owners that are not in `hosts` (id -> host), which promotes their backups.

    Every slot must have an owner left. Nothing is copied, so steps can go on at once.
    """
    rows = [[owner for owner in row if owner in hosts] for row in table]
    _balance_primaries(rows)
    return rows


def arrange(table: Sequence[Sequence[str]], hosts: Mapping[str, str], replicas: int) -> Placement:
    """Restores the number of copies and evens out the load. A second call changes nothing more."""
    copies = min(replicas, len(hosts))
    spread = min(copies, len(set(hosts.values())))
    rows: Placement = []
    for row in table:
        kept = [owner for owner in row if owner in hosts][:copies]
        while _host_count(kept, hosts) + copies - len(kept) < spread:
            kept.remove(next(o for i, o in enumerate(kept) if hosts[o] in {hosts[p] for p in kept[:i]}))
        rows.append(kept)
    for level in range(1, copies + 1):
        _fill(rows, hosts, level)
    while _move_one(rows, hosts):
        pass
    _balance_primaries(rows)
    return rows


def _host_count(row: Sequence[str], hosts: Mapping[str, str]) -> int:
    return len({hosts[owner] for owner in row})


def _fits(server: str, others: Sequence[str], hosts: Mapping[str, str]) -> bool:
    """Returns whether the server may hold a copy. A host gets a second only when every host has one."""
    taken = {hosts[other] for other in others}
    return server not in others and (hosts[server] not in taken or taken.issuperset(hosts.values()))


def _fill(rows: Placement, hosts: Mapping[str, str], copies: int) -> None:
    load = Counter(owner for row in rows for owner in row)
    pairs = Counter((row[0], backup) for row in rows for backup in row[1:])
    for row in rows:
        if len(row) < copies:
            primary = row[0] if row else ""
            # Backups of one primary are spread, so that its death burdens all survivors alike.
            choices = [
                (load[s], pairs[primary, s], i, s) for i, s in enumerate(hosts) if _fits(s, row, hosts)
            ]
            server = min(choices)[-1]
            row.append(server)
            load[server] += 1
            pairs[primary, server] += 1


def _move_one(rows: Placement, hosts: Mapping[str, str]) -> bool:
    load = Counter(owner for row in rows for owner in row)
    by_load = sorted(hosts, key=lambda server: load[server])
    for light in by_load:
        for heavy in reversed(by_load):
            if load[heavy] - load[light] < 2:
                break
            for row in rows:
                if heavy in row and light not in row:
                    moved = [light if owner == heavy else owner for owner in row]
                    if _host_count(moved, hosts) >= _host_count(row, hosts):
                        row[:] = moved
                        return True
    return False


def _balance_primaries(rows: Placement) -> None:
    """Lets owners of a slot change roles, which copies nothing."""
    load = Counter(row[0] for row in rows)
    changed = True
    while changed:
        changed = False
        for row in rows:
            best = min(range(len(row)), key=[load[owner] for owner in row].__getitem__)
            if load[row[0]] - load[row[best]] >= 2:
                load[row[0]] -= 1
                load[row[best]] += 1
                row[0], row[best] = row[best], row[0]
                changed = True
