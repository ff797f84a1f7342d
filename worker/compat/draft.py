"""What an importer is asked for, and what it gives back."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pscluster.common.errors import Key
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.load import Origins
from pscluster.worker.data.samples.form import Input
from pscluster.worker.proto.text import FileLine


class Wish(NamedTuple):
    """What the caller wants of an importer."""

    training: bool = True
    """If False, only the model is wanted, and what keeps the job from being trained is no fault."""
    overrides: Sequence[str] = ()
    """The importer only looks at these. They are applied to the draft afterwards."""
    level: int | None = None
    stages: Sequence[str] = ()
    shape: tuple[int, ...] | None = None
    """The shape of one sample of `data`, for files that do not tell it."""


class Tops(NamedTuple):
    """A row of Caffe's "Memory required for data"."""

    layer: str
    shapes: list[tuple[int, ...]]
    """Each top's shape, with the batch as the first axis. A loss has no axes."""
    nbytes: int
    total: int


@dataclass
class Draft:
    """A job as the plain values of a job.yaml. Relative paths in it start from the working folder."""

    raw: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, FileLine] = field(default_factory=dict)
    """The file and line that each key came from.

    An error at another key gets those of its nearest section.
    """
    notices: list[str] = field(default_factory=list)
    inputs: dict[str, dict[str, Input]] = field(default_factory=dict)
    """Each phase's inputs, labels included, if they are known without the data."""
    batches: dict[str, int] = field(default_factory=dict)
    """The samples of one pass, for each phase."""
    tops: Callable[[str, int | None], list[Tops]] | None = None
    without_gpu: str = ""
    """A notice for the case that no worker gets a GPU."""
    settle: Callable[[JobSpec, Origins], JobSpec] | None = None
    """Adapts the job once the overrides have been applied. It may add notices."""

    def put(self, key: Key, value: Any, place: FileLine | None = None) -> None:
        section = self.raw
        for part in key[:-1]:
            section = section.setdefault(str(part), {})
        section[str(key[-1])] = value
        if place:
            self.places[key] = place

    def notice(self, text: str, place: FileLine | None = None) -> None:
        if (line := f"{place}: {text}" if place else text) not in self.notices:
            self.notices.append(line)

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
                self.notice(f"paths that the working folder lacks are taken from {folder}")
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
        at, places = 0, {made.options["name"]: [] for made, _ in merged}  # type: ignore[var-annotated]
        for index, (made, _) in enumerate(merged):
            places[made.options["name"]].append(index)
        earlier, merged = merged, []
        for made in layers:
            alike = (i for i in places.get(made.options["name"], ()) if earlier[i][0].options == made.options)
            if (found := next((index for index in alike if index >= at), None)) is None:
                merged.append((made, [phase]))
            else:
                earlier[found][1].append(phase)
                merged, at = merged + earlier[at : found + 1], found + 1
        merged += earlier[at:]
    return merged
