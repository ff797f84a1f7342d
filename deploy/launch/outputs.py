"""Brings what a script wrote below its working folder on other hosts into the run's `outputs`."""

import contextlib
import filecmp
import math
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from pscluster.common.stored.runfolder import RunFolder, set_aside
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch.transcript import append_log
from pscluster.deploy.supervise.orders import Clear, Collect, Collected, Entered, FilePiece

SILENCE_SECONDS = 15.0
"""A host that sends nothing for so long keeps its files."""


@dataclass
class _Load:
    """The files of one work folder. They wait under a hidden name until all have come."""

    staging: Path
    name: bytes = b""
    file: BinaryIO | None = None
    links: dict[Path, bytes] = field(default_factory=dict)
    """The links and their destinations. They are made last, so that no file is written through one."""
    problem: str = ""

    def add(self, piece: FilePiece) -> None:
        relative = Path(os.fsdecode(piece.name))
        if relative.is_absolute() or ".." in relative.parts:
            raise OSError(0, "a name leads out of the folder")
        path = self.staging / relative
        if piece.name != self.name:
            self.close()
            self.name = piece.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(piece.mode):
                self.links[path] = piece.data
                return
            self.file = open(os.open(path, os.O_WRONLY | os.O_CREAT, piece.mode & 0o777 | 0o600), "wb")  # noqa: SIM115
        if self.file:
            self.file.write(piece.data)

    def close(self) -> None:
        file, self.file = self.file, None
        if file:
            with file:
                file.flush()
                os.fsync(file.fileno())

    def put_in(self, target: Path) -> None:
        self.close()
        for path, destination in self.links.items():
            path.symlink_to(os.fsdecode(destination))
        _merge(self.staging, target)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _merge(source: Path, target: Path) -> None:
    """Moves files into `target`. A different file of the same name, as from before a resume, is renamed."""
    if _is_folder(source):
        if os.path.lexists(target) and not _is_folder(target):
            set_aside(target)
        target.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            _merge(child, target / child.name)
    elif not (source.is_file() and target.is_file() and filecmp.cmp(source, target, shallow=False)):
        if os.path.lexists(target):
            set_aside(target)
        source.rename(target)


class _HostOutputs:
    """Receives one host's files, and owns them until they are stored.

    `JobOutputs` calls it, and `take` runs in the thread of the host's link.
    """

    def __init__(self, host: SupervisorLink, folder: RunFolder) -> None:
        self.host, self._folder = host, folder
        self._places: list[str] = []
        """The work folders that the host's supervisors have made. A new one follows each lost supervisor."""
        self._loads: dict[str, _Load] = {}
        self._answer: Collected | None = None
        self._heard_at = -math.inf

    def take(self, news: Entered | FilePiece | Collected) -> None:
        self._heard_at = time.monotonic()
        if isinstance(news, Entered):
            self._places.append(news.folder)
            append_log(
                self._folder, f"host-{self.host.name}", f"the script's working folder is {news.folder}"
            )
        elif isinstance(news, Collected):
            self._answer = news
        elif news.folder in self._places:
            load = self._loads.setdefault(news.folder, _Load(Path()))
            try:
                if not load.name and not load.problem:
                    load.staging = Path(tempfile.mkdtemp(prefix=".outputs-", dir=self._folder.path))
                if not load.problem:
                    load.add(news)
            except OSError as error:
                load.problem = error.strerror or str(error)

    def ask(self, reconnect: Callable[[SupervisorLink], None]) -> None:
        if self._places:
            reconnect(self.host)
            self.host.order(Collect())
            self._heard_at = time.monotonic()

    def give_up(self) -> None:
        self._heard_at = -math.inf

    @property
    def under_way(self) -> bool:
        return not self._answer and time.monotonic() - self._heard_at < SILENCE_SECONDS

    def store(self, top: Path, *, chief: bool) -> list[str]:
        """Puts the files in place, and only then has the host remove them. Returns notices."""
        name, notices = self.host.name, []
        problems = (
            self._answer.problems if self._answer else dict.fromkeys(self._places, "it does not answer")
        )
        places = [place for place in self._places if place in self._loads]
        for number, place in enumerate(places, 1):
            load, newest = self._loads[place], number == len(places)
            own = name.replace("/", "_") + ("" if newest else f"-earlier-{number}")
            target = top if chief and newest else top / own
            try:
                if self._answer and not load.problem:
                    load.put_in(target)
                    notices.append(f"the files that the script wrote on {name} are in {target}")
                    if place not in problems:
                        self.host.order(Clear(place))
            except OSError as error:
                load.problem = error.strerror or str(error)
            if load.problem:
                problems[place] = load.problem
            if load.staging.name:
                with contextlib.suppress(OSError):
                    load.close()
                shutil.rmtree(load.staging, ignore_errors=True)
        return notices + [
            f"what the script wrote on {name} was not all brought back ({why}); it stays there in {place}"
            for place, why in problems.items()
        ]


class JobOutputs:
    """Collects the script's files from every host that has a worker. The monitor calls it."""

    def __init__(self, links: Sequence[SupervisorLink], folder: RunFolder) -> None:
        self._folder = folder
        self._hosts = {
            link: _HostOutputs(link, folder)
            for link in links
            if any(config.role == "worker" for config in link.members)
        }

    def take(self, link: SupervisorLink, news: Entered | FilePiece | Collected) -> None:
        if link in self._hosts:
            self._hosts[link].take(news)

    def ask(self, reconnect: Callable[[SupervisorLink], None]) -> None:
        """Asks the hosts for their files. `reconnect` must give a host a supervisor if it has none."""
        for outputs in self._hosts.values():
            outputs.ask(reconnect)

    def give_up(self, link: SupervisorLink) -> None:
        if link in self._hosts:
            self._hosts[link].give_up()

    def awaited(self) -> list[str]:
        """Returns the names of the hosts that are still sending."""
        return [link.name for link, outputs in self._hosts.items() if outputs.under_way]

    def store(self, job_id: str, chief: str) -> Iterator[str]:
        """Puts the files in place, with those of the `chief` worker's host at the top. Yields notices."""
        top = self._folder.outputs
        if top.exists() and (self._folder.read_result() or {"state": "failed"})["state"] == "failed":
            top /= f"failed-{job_id}"  # The files of the run before this resume stay as they are.
        host_of = {config.name: link for link in self._hosts for config in link.members}
        for link, outputs in self._hosts.items():
            yield from outputs.store(top, chief=link is host_of.get(chief, next(iter(self._hosts))))
