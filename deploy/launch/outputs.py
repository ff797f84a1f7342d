"""Brings what a script wrote below its working folder on other hosts into the run's `outputs`."""

import contextlib
import filecmp
import math
import os
import secrets
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from pscluster.common.stored.runfolder import RunFolder, set_aside
from pscluster.deploy.hosts.supervisor_link import Deliver, SupervisorLink
from pscluster.deploy.launch.follower import append_log
from pscluster.deploy.supervise.orders import Clear, Collect, Collected, Entered, FilePiece

SILENCE_SECONDS = 15.0
"""A host that sends nothing for so long keeps its files."""


class _Load:
    """The files of one work folder. They wait under a hidden name in the run's folder until all have come."""

    def __init__(self, folder: RunFolder) -> None:
        self._staging = folder.path / f".outputs-{secrets.token_hex(4)}"
        self._name = b""
        self._file: BinaryIO | None = None
        self._links: dict[Path, bytes] = {}
        """The links and their destinations. They are made last, so that no file is written through one."""
        self.problem = ""
        """Why the files cannot be stored. After the first problem, nothing more is written."""

    def add(self, piece: FilePiece) -> None:
        if not self.problem:
            with self._noting_problem():
                self._write(piece)

    def put_in(self, target: Path) -> None:
        if not self.problem:
            with self._noting_problem():
                self._close()
                for path, destination in self._links.items():
                    path.symlink_to(os.fsdecode(destination))
                _merge(self._staging, target)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        shutil.rmtree(self._staging, ignore_errors=True)

    @contextlib.contextmanager
    def _noting_problem(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problem = error.strerror or str(error)

    def _write(self, piece: FilePiece) -> None:
        relative = Path(os.fsdecode(piece.name))
        if relative.is_absolute() or ".." in relative.parts:
            raise OSError(0, "a name leads out of the folder")
        path = self._staging / relative
        if piece.name != self._name:
            self._close()
            self._name = piece.name
            self._staging.mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(piece.mode):
                self._links[path] = piece.data
                return
            self._file = open(os.open(path, os.O_WRONLY | os.O_CREAT, piece.mode & 0o777 | 0o600), "wb")  # noqa: SIM115
        if self._file:
            self._file.write(piece.data)

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            with file:
                file.flush()
                os.fsync(file.fileno())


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


class HostOutputs:
    """Receives one host's files, and owns them until they are stored.

    The monitor calls it, and `take` runs in the thread of the host's link.
    """

    def __init__(self, host: SupervisorLink, folder: RunFolder) -> None:
        self.host, self._folder = host, folder
        self._places: list[str] = []
        """The work folders that the host's supervisors have made. A new one follows each lost supervisor."""
        self._loads: dict[str, _Load] = defaultdict(lambda: _Load(folder))
        self._answer: Collected | None = None
        self._heard_at = -math.inf
        self._unseen = False

    def take(self, news: Entered | FilePiece | Collected) -> None:
        self._heard_at = time.monotonic()
        if isinstance(news, Entered):
            if news.folder not in self._places:
                self._places.append(news.folder)
                text = f"the script's working folder is {news.folder}"
                append_log(self._folder, f"host-{self.host.name}", text)
        elif isinstance(news, Collected):
            self._answer = news
        elif news.folder in self._places:
            self._loads[news.folder].add(news)

    def ask(self, deliver: Deliver, *, unseen: bool) -> None:
        """Asks the host for its files. If it has no supervisor, it gets a new one.

        `unseen` says that the job has run without this launcher, which may not know all its folders.
        """
        if self._places or unseen:
            self._unseen = unseen
            self.host.reconnect(deliver)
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
        known = self._places or (["its temporary folder"] if self._unseen else [])
        problems = self._answer.problems if self._answer else dict.fromkeys(known, "it does not answer")
        places = [place for place in self._places if place in self._loads]
        for number, place in enumerate(places, 1):
            load, newest = self._loads[place], number == len(places)
            own = name.replace("/", "_") + ("" if newest else f"-earlier-{number}")
            target = top if chief and newest else top / own
            if self._answer:
                load.put_in(target)
            if load.problem:
                problems[place] = load.problem
            elif self._answer:
                notices.append(f"the files that the script wrote on {name} are in {target}")
                if place not in problems:
                    self.host.order(Clear(place))
            load.discard()
        return notices + [
            f"what the script wrote on {name} was not all brought back ({why}); it stays there in {place}"
            for place, why in problems.items()
        ]


def store_outputs(
    hosts: Mapping[SupervisorLink, HostOutputs], folder: RunFolder, job_id: str, chief: str
) -> Iterator[str]:
    """Puts the files in place, with those of the `chief` worker's host at the top. Yields notices."""
    top = folder.outputs
    if top.exists() and (folder.read_result() or {"state": "failed"})["state"] == "failed":
        top /= f"failed-{job_id}"  # The files of the run before this resume stay as they are.
    host_of = {config.name: link for link in hosts for config in link.members}
    for link, outputs in hosts.items():
        yield from outputs.store(top, chief=link is host_of.get(chief, next(iter(hosts))))
