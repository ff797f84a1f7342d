"""A job's own folder on a host. What was sent there is sure to be removed, and what a script wrote is not.

    pscluster-work-HOST@TAG@RANDOM/job/         the members' working folder
                                   sent.json    the size and time of each file that the launcher sent
                                   .agent/      the agent's own files

Run as a program, it tidies the folder that its argument names.
"""

import contextlib
import fcntl
import glob
import json
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pscluster.deploy.supervise.orders import PIECE_BYTES, Collected, FilePiece, SentPiece

_OWN_FILES = ("../sent.json", "../replaced")
_AGENT = ".agent"
_ENDED = f"{_AGENT}/ended"
"""The job has ended while its launcher was away. The folder then stays, with the output that is unsent."""
_JANITOR = 'trap "" HUP INT TERM; read -r _; exec "$0" -P -m pscluster.deploy.supervise.workfolder "$1"'


def _files(root: Path, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files and links that were sent or written, by their paths from the working folder.

    A script may have written beside that folder too, as to `../models`. Python's caches are left out.
    """
    for folder, folders, files in os.walk(root, onerror=on_error):
        left_out = ("__pycache__", _AGENT) if folder == str(root) else ("__pycache__",)
        folders[:] = sorted(name for name in folders if name not in left_out)
        for path in (os.path.join(folder, name) for name in (*sorted(files), *folders)):
            with contextlib.suppress(FileNotFoundError):
                name, facts = os.path.relpath(path, root / "job"), os.lstat(path)
                if stat.S_IFMT(facts.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and name not in _OWN_FILES:
                    yield name, facts


def _written(root: Path, on_error: Callable[[OSError], None]) -> dict[str, os.stat_result]:
    """Returns the files that are new or changed since the members started."""
    try:
        sent = json.loads((root / "sent.json").read_bytes())
    except FileNotFoundError:  # No member has run here.
        return {}
    found = _files(root, on_error)
    return {name: facts for name, facts in found if sent.get(name) != [facts.st_size, facts.st_mtime_ns]}


def tidy(root: Path) -> None:
    """Removes all but what a script wrote."""
    unreadable: list[OSError] = []
    written = _written(root, unreadable.append)
    if not (root / _ENDED).exists():
        if not written and not unreadable:
            return shutil.rmtree(root, ignore_errors=True)
        shutil.rmtree(root / _AGENT, ignore_errors=True)
    for name, _ in _files(root, unreadable.append):
        if name not in written:
            (root / "job" / name).unlink(missing_ok=True)


def _stem() -> str:
    """Returns how this host's folders begin. Hosts may share a temporary folder without sharing its locks."""
    return f"pscluster-work-{socket.gethostname()}@"


def _roots(start: str) -> list[Path]:
    """Returns this user's work folders whose names begin so, the oldest first."""
    found = []
    for root in Path(tempfile.gettempdir()).glob(f"{glob.escape(start)}*"):
        with contextlib.suppress(OSError):
            if (facts := root.lstat()).st_uid == os.getuid():
                sent = root / "sent.json"
                found.append(((sent.stat() if sent.exists() else facts).st_mtime, root))
    return [root for _, root in sorted(found)]


def own_folders(tag: str) -> list[Path]:
    """Returns where the agents that a job has had on this host keep their own files, the newest first."""
    return [root / _AGENT for root in reversed(_roots(f"{_stem()}{tag}@"))]


class WorkFolder:
    """Owns a job's folder on a host. The agent calls it.

    The agent tidies the folder when it exits. If the agent is killed, a janitor process does, and after a
    power cut the next job does.
    """

    def __init__(self, tag: str) -> None:
        """A folder with the same `tag` is an earlier supervisor's, which is told that it is replaced."""
        start = f"{_stem()}{tag}@"
        self._earlier = _roots(start)
        for other in _roots(_stem()):
            with contextlib.suppress(OSError, ValueError):
                _tidy_if_abandoned(other, replaced=other in self._earlier)
        self._root = Path(tempfile.mkdtemp(prefix=start))
        self._janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, sys.executable, self._root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(self._root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.path = self._root / "job"
        self.path.mkdir()
        self.name = _name(self._root)
        self.own = self._root / _AGENT
        self.own.mkdir()
        self.job_has_ended = any((root / _ENDED).exists() for root in self._earlier)

    @property
    def names(self) -> list[str]:
        """The working folders that this job has on this host, the oldest first."""
        return [_name(root) for root in (*self._earlier, self._root) if root.exists()]

    @property
    def replaced(self) -> bool:
        return os.path.exists(self._root / "replaced")

    def add(self, piece: SentPiece) -> None:
        """Does nothing once the folder is sealed."""
        if (self._root / "sent.json").exists():
            return
        path = self.path / piece.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece.data)

    def seal(self) -> None:
        """Notes what has been sent, before the first member starts. Later calls do nothing."""
        if (self._root / "sent.json").exists():
            return
        sent = {
            name: [facts.st_size, facts.st_mtime_ns] for name, facts in _files(self._root, lambda _: None)
        }
        draft = self._root / "draft"
        draft.write_text(json.dumps(sent))
        draft.rename(self._root / "sent.json")

    def take_over_earlier(self) -> Iterator[Path]:
        """Yields the own folder of each earlier agent that saw the job end, and then tidies after it."""
        for root in self._earlier:
            with contextlib.suppress(FileNotFoundError):
                (root / _ENDED).unlink()
                yield root / _AGENT
                tidy(root)

    def collect(self) -> Iterator[FilePiece | Collected]:
        """Yields what this job's scripts wrote here, and in the folders of its earlier supervisors."""
        problems = {}
        for root in (*self._earlier, self._root):
            errors: list[OSError] = []
            for name, facts in _written(root, errors.append).items():
                try:
                    for data in _read(root / "job" / name, facts):
                        yield FilePiece(
                            _name(root), os.fsencode(re.sub(r"^\.\./", "parent/", name)), facts.st_mode, data
                        )
                except OSError as error:
                    errors.append(error)
            if errors:
                problems[_name(root)] = f"{errors[0].filename!a}: {errors[0].strerror}"
        yield Collected(problems)

    def clear(self, name: str) -> None:
        for root in (*self._earlier, self._root):
            if _name(root) == name:
                shutil.rmtree(root, ignore_errors=True)

    def leave(self, *, job_ended: bool = False) -> None:
        """`job_ended` says that the job has ended without its launcher."""
        with contextlib.suppress(OSError):
            if job_ended:
                (self._root / _ENDED).touch()
            tidy(self._root)
        self._janitor.kill()
        self._janitor.wait()


def _name(root: Path) -> str:
    """Returns the working folder's path, as a message can carry it."""
    return os.fsencode(root / "job").decode(errors="replace")


def _read(path: Path, facts: os.stat_result) -> Iterator[bytes]:
    """Yields at least once, for an empty file too."""
    if stat.S_ISLNK(facts.st_mode):
        yield os.readlink(os.fsencode(path))
        return
    with path.open("rb") as file:
        yield file.read(PIECE_BYTES)
        yield from iter(lambda: file.read(PIECE_BYTES), b"")


def _tidy_if_abandoned(root: Path, *, replaced: bool) -> None:
    """Tidies a folder that has lost its owner, or tells a living owner that it is `replaced`.

    `job` is made after the lock is taken, so a folder that has it and no lock has lost its owner.
    """
    if (root / "job").is_dir():
        descriptor = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            tidy(root)
        except BlockingIOError:
            if replaced:
                (root / "replaced").touch()
        finally:
            os.close(descriptor)


if __name__ == "__main__":
    tidy(Path(sys.argv[1]))
