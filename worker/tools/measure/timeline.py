"""Puts the members' spans on one time axis, in the format of chrome://tracing and Perfetto."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from pscluster.common.trace import PREFIX, Report, Span


@dataclass(frozen=True)
class TracedMember:
    host: str
    spans: list[Span] = field(default_factory=list)
    complete: bool = False


def read_members(logs: Path) -> dict[str, TracedMember]:
    """Returns the members that have begun to trace, by name. A half-written line is passed over."""
    members: dict[str, TracedMember] = {}
    for path in sorted(logs.glob("*.log")):
        for line in path.read_bytes().splitlines():
            if report := line.partition(PREFIX.encode())[2]:
                with contextlib.suppress(msgspec.DecodeError):
                    host, spans, last = msgspec.structs.astuple(msgspec.json.decode(report, type=Report))
                    before = members.get(path.stem, TracedMember(host))
                    members[path.stem] = TracedMember(before.host, [*before.spans, *spans], last)
    return members


End = tuple[str, Span]
"""A member's name, and its span."""


def _messages(members: Mapping[str, TracedMember]) -> list[tuple[End, End]]:
    """Returns the sending and the taking of each message that can be told from all others."""
    ends: dict[str, list[End]] = defaultdict(list)
    for name, member in members.items():
        for span in member.spans:
            if span.message:
                ends[span.message].append((name, span))
    pairs = (sorted(own, key=lambda end: not end[1].sent) for own in ends.values() if len(own) == 2)
    return [(sent, taken) for sent, taken in pairs if sent[1].sent and not taken[1].sent]


def clock_offsets(members: Mapping[str, TracedMember]) -> dict[str, tuple[float, float]]:
    """Returns how far each host's clock is ahead of the first one's, and the most that this is wrong by.

    No message arrives before it is sent, so the quickest in each direction bound the offset from both sides.
    A host that exchanged no messages with the others is absent.
    """
    quickest: dict[tuple[str, str], float] = defaultdict(lambda: math.inf)
    for (sender, sent), (taker, taken) in _messages(members):
        way = members[sender].host, members[taker].host
        quickest[way] = min(quickest[way], taken.start - sent.start)
    hosts = list(dict.fromkeys(member.host for member in members.values()))
    offsets = {hosts[0]: (0.0, 0.0)}
    while True:
        ways = [
            (doubt + (there + back) / 2, host, offset + (there - back) / 2)
            for known, (offset, doubt) in offsets.items()
            for host in hosts
            if host not in offsets
            and math.isfinite((there := quickest[known, host]) + (back := quickest[host, known]))
        ]
        if not ways:
            return offsets
        doubt, host, offset = min(ways)
        offsets[host] = offset, doubt


def chrome_trace(members: Mapping[str, TracedMember]) -> dict[str, Any]:
    """Returns a trace with a process for each member, which must have a span, and an arrow a message."""
    offsets = clock_offsets(members)
    starts = {name: min(span.start for span in member.spans) for name, member in members.items()}
    zero = min(starts[name] - offsets[m.host][0] for name, m in members.items() if m.host in offsets)
    numbers = {name: number for number, name in enumerate(sorted(members, key=_order), 1)}
    threads: dict[tuple[str, str], int] = {}
    events: list[dict[str, Any]] = []

    def place(name: str, span: Span) -> dict[str, Any]:
        host = members[name].host
        origin = zero + offsets[host][0] if host in offsets else starts[name]
        thread = threads.setdefault((name, span.thread), len(members) + 1 + len(threads))
        return {"pid": numbers[name], "tid": thread, "ts": round((span.start - origin) * 1e6, 3)}

    for name, member in members.items():
        for span in sorted(member.spans, key=lambda span: (span.start, -span.end)):
            facts = {"step": span.step} | ({"bytes": span.nbytes} if span.nbytes else {})
            duration = round((span.end - span.start) * 1e6, 3)
            events.append({"name": span.name, "ph": "X", **place(name, span), "dur": duration, "args": facts})
    for number, (sent, taken) in enumerate(_messages(members)):
        arrow = {"name": "message", "cat": "message", "id": number}
        events += [{**arrow, "ph": "s", **place(*sent)}, {**arrow, "ph": "f", "bp": "e", **place(*taken)}]
    for name, pid in numbers.items():
        title = {"name": f"{name} on {members[name].host}"}
        events.append({"name": "process_name", "ph": "M", "pid": pid, "args": title})
        events.append({"name": "process_sort_index", "ph": "M", "pid": pid, "args": {"sort_index": pid}})
    for (name, thread), tid in threads.items():
        title = {"name": "main" if thread == "MainThread" else thread}
        events.append({"name": "thread_name", "ph": "M", "pid": numbers[name], "tid": tid, "args": title})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _order(name: str) -> tuple[bool, int, str]:
    return not name.startswith("worker"), len(name), name
