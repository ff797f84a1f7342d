"""The job that an importer is putting together, with its faults and its notices."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.load import job_from
from pscluster.worker.compat.open import Format, OpenedJob, Wish
from pscluster.worker.proto.text import Block, FileLine

MAX_FAULTS = 100
"""At most this many faults are listed in one message."""


@dataclass
class Draft:
    """A job as the plain values of a job.yaml. Relative paths in it start from the working folder.

    After a fault the importer goes on with a harmless value, so that one run tells the user all of them.
    """

    path: Path
    wish: Wish
    raw: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, FileLine] = field(default_factory=dict)
    """The line that each key came from. An error at another key gets that of its nearest section."""
    notices: list[str] = field(default_factory=list)
    faults: list[tuple[FileLine, str]] = field(default_factory=list)

    def put(self, key: Key, value: Any, place: FileLine | None = None) -> None:
        section = self.raw
        for part in key[:-1]:
            section = section.setdefault(str(part), {})
        section[str(key[-1])] = value
        if place:
            self.mark(key, place)

    def mark(self, key: Key, place: FileLine) -> None:
        self.places[key] = place

    def notice(self, place: FileLine | None, text: str) -> None:
        if (line := f"{place}: {text}" if place else text) not in self.notices:
            self.notices.append(line)

    def refuse(self, place: FileLine, text: str) -> None:
        self.faults.append((place, text))

    def refuse_unknown(self, *blocks: Block, deep: bool = True) -> None:
        for block in blocks:
            self.faults += block.unknown(deep=deep)

    def check(self) -> None:
        """Raises one InputError with all the faults."""
        faults = sorted(dict.fromkeys(self.faults), key=lambda fault: fault[0])
        lines = [f"{place}: {text}" for place, text in faults]
        if len(lines) > 1:
            more = [f"and {len(lines) - MAX_FAULTS} more"] if len(lines) > MAX_FAULTS else []
            lines = [f"{len(lines)} things cannot be run as they are:", *lines[:MAX_FAULTS], *more]
        if lines:
            raise InputError("\n  ".join(lines))

    def opened(self, kind: Format, **fields: Any) -> OpenedJob:
        """Applies the overrides, and returns the job with these further `fields`. Raises InputError."""
        places = {key: place for key, place in self.places.items() if place.line}
        lines, files = {k: p.line for k, p in places.items()}, {k: p.file for k, p in places.items()}
        job = job_from(self.raw, self.path, lines, self.wish.overrides, files=files, folder=Path())
        return OpenedJob(job.spec, job.path, job.origins, kind, self.notices, **fields)

    def find(self, given: str, place: FileLine) -> str:
        """Returns where a path from a file leads.

        It starts from the launch folder, or else from a folder above the file.
        What is found nowhere stays as it is, since other hosts may have it.
        """
        if "\\" in given and not os.path.lexists(given):  # It was written on Windows.
            given = given.replace("\\", "/")
        if os.path.lexists(given) or os.path.isabs(given):
            return given
        for folder in Path(os.path.abspath(place.file)).parents:
            if os.path.lexists(folder / given):
                self.notice(None, f"paths that the working folder lacks are taken from {folder}")
                return str(folder / given)
        return given


class Made(NamedTuple):
    """One of the engine's layers as a job would list it, and the place in the file that it came from."""

    options: dict[str, Any]
    place: FileLine


def merge_phases(nets: Mapping[str, Sequence[Made]]) -> list[tuple[Made, list[str]]]:
    """Returns one list with each phase's layers in order. Equal layers come once, with all their phases."""
    merged: list[tuple[Made, list[str]]] = []
    for phase, layers in nets.items():
        earlier, merged, at = merged, [], 0
        named: dict[str, list[int]] = {}
        for index, (made, _) in enumerate(earlier):
            named.setdefault(made.options["name"], []).append(index)
        for made in layers:
            alike = (i for i in named.get(made.options["name"], ()) if earlier[i][0].options == made.options)
            if (found := next((index for index in alike if index >= at), None)) is None:
                merged.append((made, [phase]))
            else:
                earlier[found][1].append(phase)
                merged, at = merged + earlier[at : found + 1], found + 1
        merged += earlier[at:]
    return merged
