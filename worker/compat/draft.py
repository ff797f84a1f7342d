"""What an importer is asked for, and what it gives back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pscluster.common.errors import Key
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.load import Origins
from pscluster.worker.data.samples.form import Input
from pscluster.worker.proto.text import Place


class Wish(NamedTuple):
    training: bool = True
    """Otherwise only the model is wanted, and what keeps the job from being trained is no fault."""
    overrides: Sequence[str] = ()
    """Only to be looked at; they are applied to the draft afterwards."""
    level: int | None = None
    stages: Sequence[str] = ()
    shape: tuple[int, ...] | None = None
    """Of one sample of `data`, where the files do not tell it."""


class Tops(NamedTuple):
    """A row of Caffe's "Memory required for data"."""

    layer: str
    shapes: list[tuple[int, ...]]
    """With the batch as the first axis. A loss has no axes."""
    nbytes: int
    total: int


@dataclass
class Draft:
    """A job as the plain values of a job.yaml. Relative paths in it start from the working folder."""

    raw: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, Place] = field(default_factory=dict)
    """Where keys come from. One that is not here is blamed on the nearest section that is."""
    notices: list[str] = field(default_factory=list)
    inputs: dict[str, dict[str, Input]] = field(default_factory=dict)
    """Each phase's, labels included, if they are known without the data."""
    batches: dict[str, int] = field(default_factory=dict)
    """The samples of one pass, for each phase."""
    tops: Callable[[str, int | None], list[Tops]] | None = None
    without_gpu: str = ""
    """A notice for the case that no worker gets a GPU."""
    settle: Callable[[JobSpec, Origins], JobSpec] | None = None
    """The last word, once the overrides are in. It may add notices."""

    def put(self, key: Key, value: Any, place: Place | None = None) -> None:
        section = self.raw
        for part in key[:-1]:
            section = section.setdefault(str(part), {})
        section[str(key[-1])] = value
        if place:
            self.places[key] = place

    def notice(self, text: str, place: Place | None = None) -> None:
        if (line := f"{place}: {text}" if place else text) not in self.notices:
            self.notices.append(line)

    def find(self, given: str, place: Place) -> str:
        """A path from a file, which starts from the launch folder; or failing that, from one above the file.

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
