"""Reads hosts files, as MPI, Horovod, DeepSpeed and PBS write them. Nothing is looked up or contacted."""

import dataclasses
import ipaddress
import re
import shlex
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.spec.cluster import MAX_MEMBERS
from pscluster.common.spec.text import read_text_file
from pscluster.common.spec.validate import suggest
from pscluster.deploy.placement.multi_host import HostEntry

MAX_BYTES = 1 << 20
_SHOWN_FAULTS = 10
_SSH_PORT = 22
_MOST_BARE_WORKERS = 256
"""A larger number without a key is more likely a port, whatever the host has."""
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}")
_KEYS = ("slots", "workers", "servers", "gpus", "python", "addr", "data", "port", "max_slots")
_SPELLINGS = {"slots": "workers", "cpu": "workers", "gpu": "gpus", "address": "addr"}
_CURLY_QUOTE = re.compile(r"(^|=)[\u2018-\u201f]")


def read_hosts(path: Path) -> list[HostEntry]:
    """Returns the hosts in the file's order. Raises InputError, with the file and line of each fault."""
    entries: dict[str, HostEntry] = {}
    faults = []
    cure = "; --hosts takes a file with one host a line"
    text = read_text_file(path, MAX_BYTES, "a hosts file", named=f"the hosts file {path}", cure=cure)
    for number, line in enumerate(text.split("\n"), 1):
        try:
            for entry in _parse(line, f"{path}:{number}"):
                key = entry.label.lower()
                entries[key] = _merge(entries[key], entry) if key in entries else entry
        except ValueError as error:
            faults.append(f"{path}:{number}: {error}")
    if len(faults) > _SHOWN_FAULTS:
        faults[_SHOWN_FAULTS:] = [f"and {len(faults) - _SHOWN_FAULTS} more bad lines"]
    if faults:
        raise InputError("\n".join(faults))
    if not entries:
        raise InputError(f"{path} names no host; write one a line, such as `node1` or `node2 gpus=0,1`")
    if len(entries) > MAX_MEMBERS:
        raise InputError(f"{path} names {len(entries):,} hosts, and a job takes at most {MAX_MEMBERS:,}")
    return list(entries.values())


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(re.sub(r"\s", " ", line.replace("\u200b", "")), posix=True)
    lexer.whitespace_split = True
    try:
        loose = list(lexer)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; close each quote, and end no line in a backslash") from None
    if curly := next(filter(_CURLY_QUOTE.search, loose), None):
        raise ValueError(f"{curly[:80]!r} has a curly quote; type a straight one, ' or \"")
    words: list[str] = []
    for word in loose:  # `slots = 4` and `gpus=0, 2` are each one word.
        if words and (words[-1].endswith(("=", ",")) or word.startswith(("=", ","))):
            if "=" in word[1:] and "=" in words[-1]:
                words.append(word)
            else:
                words[-1] += word
        else:
            words.append(word)
    return words


def _parse(line: str, place: str) -> list[HostEntry]:
    words = _words(line)
    if not words:
        return []
    hosts = [_host(word) for word in words[0].rstrip(",").split(",")]
    options: dict[str, Any] = {}
    for word in words[1:]:
        said = _bare_count(word, word) if word.isdigit() else dict([_option(word)])
        if any(said.keys() & earlier.keys() for earlier in (options, *hosts)):
            raise ValueError(f"{word!r} repeats what this line already says; keep one")
        options |= said
    most = options.pop("max_slots", MAX_MEMBERS)
    entries = [HostEntry(place=place, **host, **options) for host in hosts]
    for entry in entries:
        if (entry.workers or 0) > most:
            raise ValueError(
                f"{entry.workers} slots are more than max_slots={most}; lower one or raise the other"
            )
        if entry.workers is not None and entry.workers < len(entry.gpus or ()):
            raise ValueError("`gpus` lists more GPUs than there are workers; list fewer, or drop the count")
    return entries


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[0-9A-Fa-f:.]+(%[A-Za-z0-9_.-]+)?", text) is not None


def _host(word: str) -> dict[str, Any]:
    """Reads `[USER@]NAME[:WORKERS]`.

    The name becomes an argument of ssh, so one that could be an option or shell syntax is refused.
    """
    user, at, name = word.rpartition("@")
    count = None
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", name):
        name, count = bracketed.groups()
    elif name.count(":") == 1:
        name, count = name.split(":")
    if not (_is_address(name) or _NAME.fullmatch(name)) or (at and not _USER.fullmatch(user)):
        raise ValueError(
            f"{word[:80]!r} is not a host; write [USER@]NAME[:WORKERS], where a name is an IP address or has "
            "only letters, digits, `.`, `_` and `-`, and does not start with `-`"
        )
    host: dict[str, Any] = {"name": name, "user": user or None}
    return host if count is None else host | _bare_count(word, count)


def port_or_count(number: int) -> str:
    return f"{number} is ambiguous: it could be a port or a count; write `port={number}` or `slots={number}`"


def _bare_count(word: str, text: str) -> dict[str, int]:
    """Reads the number of `node1:4` or `node1 4`. MPI means workers by it, and many people mean a port."""
    number = _number(word, text, 0, 65535, "; this number counts workers, and ssh's port is written `port=N`")
    if number > MAX_MEMBERS:
        raise ValueError(f"{word[:80]!r}: this number counts workers; for ssh's port, write `port={number}`")
    if number > _MOST_BARE_WORKERS or number % 100 == _SSH_PORT:
        raise ValueError(f"{word[:80]!r}: {port_or_count(number)}")
    return {"workers": number, "doubtful": number if number > _SSH_PORT else 0}


def _number(word: str, text: str, least: int, most: int, cure: str = "") -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise ValueError(f"{word[:80]!r}: expected a whole number from {least} to {most}{cure}")
    return int(text)


def _option(word: str) -> tuple[str, object]:
    given, equals, value = word.partition("=")
    if not equals:
        raise ValueError(f"did not expect {word[:80]!r}; a line has one host, then options such as slots=2")
    key = given.lower().replace("-", "_")
    key = _SPELLINGS.get(key, key)
    if key not in _KEYS:
        raise ValueError(f"unknown option {given[:40]!r}; {suggest(key, _KEYS, 'options')}")
    if key in ("workers", "servers", "max_slots"):
        return key, _number(word, value.rstrip(","), 0, MAX_MEMBERS)
    if key == "port":
        return key, _number(word, value, 1, 65535)
    if key == "gpus":
        return key, _gpus(word, value)
    if key == "addr":
        value = value.removeprefix("[").removesuffix("]")
        if not (_is_address(value) or _NAME.fullmatch(value)):
            raise ValueError(f"{word[:80]!r}: expected an IP address, or a network card such as eth1")
    if not value or value.startswith("-"):
        raise ValueError(f"{word[:80]!r}: expected a path on that host")
    return key, value


def _gpus(word: str, value: str) -> tuple[int, ...]:
    if value.lower() in ("none", "[]"):
        return ()
    gpus: list[int] = []
    for part in value.removeprefix("[").removesuffix("]").rstrip(",").split(","):
        span = re.fullmatch(r" *([0-9]{1,3})(?:-([0-9]{1,3}))? *", part)
        if not span or int(span[2] or span[1]) < int(span[1]) or len(gpus) > MAX_MEMBERS:
            raise ValueError(
                f"{word[:80]!r}: expected GPU numbers such as gpus=0,2 or gpus=0-3, or gpus=none"
            )
        gpus += range(int(span[1]), int(span[2] or span[1]) + 1)
    return tuple(gpus)


def _merge(first: HostEntry, again: HostEntry) -> HostEntry:
    """Joins two lines for one host. Each adds one worker, unless it gives a count or GPUs."""
    counts = [len(e.gpus or ()) or 1 if e.workers is None else e.workers for e in (first, again)]
    merged: dict[str, Any] = {"workers": sum(counts), "doubtful": max(first.doubtful, again.doubtful)}
    if merged["workers"] > MAX_MEMBERS:
        raise ValueError(f"{again.name} now has more than {MAX_MEMBERS} workers; give it fewer")
    if first.gpus is not None and again.gpus is not None:
        merged["gpus"] = first.gpus + again.gpus
    if first.servers is not None and again.servers is not None:
        merged["servers"] = first.servers + again.servers
    for key in {"user", "python", "addr", "data", "gpus", "servers"} - merged.keys():
        old, new = getattr(first, key), getattr(again, key)
        if None not in (old, new) and old != new:
            raise ValueError(f"{again.name} has another {key} at {first.place}; give it one")
        merged[key] = new if old is None else old
    return dataclasses.replace(first, **merged)
