"""A job's own folder on a host: what the launcher sends there, and how it is sure to be removed."""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from pscluster.common.node import WORK_FOLDER
from pscluster.common.spec.job import JobSpec
from pscluster.deploy.orders import Piece

SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".conf", ".prototxt")
MAX_SOURCE_BYTES = 1 << 20
MAX_SOURCES_BYTES = 16 << 20
MAX_SOURCES = 2000
MAX_LOOKED_AT = 20_000
MAX_WEIGHTS_BYTES = 1 << 30
_SENT = ".pscluster"
_PIECE_BYTES = 192 << 10
_FOREIGN_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def _is_source_folder(path: Path) -> bool:
    """Not an environment, and not a run's folder, whose ticket holds that job's secret."""
    if (
        path.name in _FOREIGN_FOLDERS
        or os.path.exists(path / "pyvenv.cfg")
        or os.path.isdir(path / "conda-meta")
    ):
        return False
    return not (os.path.exists(path / "job.yaml") and os.path.isdir(path / "logs"))


def _walk(root: Path) -> Iterator[os.DirEntry[str]]:
    """Nearest first. Links to folders are not followed."""
    folders = deque([root])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name.isprintable():
                    if entry.is_dir(follow_symlinks=False) and _is_source_folder(Path(entry.path)):
                        folders.append(Path(entry.path))
                    yield entry


def sources(job: Path, notices: list[str]) -> dict[str, bytes]:
    """The job's file and the source files below its folder, by relative path. A limit gives a notice."""
    files: dict[str, bytes] = {}
    total = 0
    for seen, entry in enumerate(_walk(job.parent)):
        if seen >= MAX_LOOKED_AT or len(files) >= MAX_SOURCES or total >= MAX_SOURCES_BYTES:
            notices.append(
                f"{job.parent} holds too much to send whole, so the hosts get its nearest {len(files):,} "
                "source files; if the job needs others, give it a folder of its own"
            )
            break
        wanted = entry.name.endswith(SOURCE_SUFFIXES) or entry.path == str(job)
        with contextlib.suppress(OSError):
            if wanted and entry.name != "ticket.json" and entry.is_file():
                if entry.stat().st_size <= MAX_SOURCE_BYTES:
                    data = files[os.path.relpath(entry.path, job.parent)] = Path(entry.path).read_bytes()
                    total += len(data)
                elif entry.name.endswith(".py"):
                    notices.append(f"{entry.path} is above {MAX_SOURCE_BYTES >> 20} MiB, so it is not sent")
    return files


def weights_by_key(spec: JobSpec) -> dict[str, str]:
    """The files of `model.weights`, by their keys for `JobSpec.with_paths`."""
    weights = spec.model.weights if spec.model else None
    if isinstance(weights, str):
        return {"model.weights": weights}
    return {f"model.weights.{index}": file for index, file in enumerate(weights or ())}


def sent_name(key: str, path: str) -> str:
    """Where the file of that key lies in a work folder. It keeps its name, which messages show."""
    return f"{_SENT}/{key}/{os.fsencode(os.path.basename(path)).decode(errors='replace')}"


def pieces(files: Mapping[str, bytes], weights: Mapping[str, str]) -> Iterator[Piece]:
    """`weights` has paths by key, and they are read as they are sent. Raises OSError."""
    for name, data in files.items():
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            yield Piece(name, data[start : start + _PIECE_BYTES])
    for key, path in weights.items():
        with open(path, "rb") as file:
            while data := file.read(_PIECE_BYTES):
                yield Piece(sent_name(key, path), data)


class WorkFolder:
    """Its owner removes it; if that is killed, a janitor process does; after a power cut, the next job."""

    def __init__(self, tag: str) -> None:
        """A folder with the same `tag` is an earlier supervisor's, which is told that it is replaced."""
        # Hosts may share a temporary folder without sharing its locks.
        stem = f"{WORK_FOLDER}{socket.gethostname()}@"
        for other in Path(tempfile.gettempdir()).glob(f"{WORK_FOLDER}*"):
            if other.name.startswith(stem):
                _tidy(other, replaced=other.name.startswith(f"{stem}{tag}@"))
        self._root = Path(tempfile.mkdtemp(prefix=f"{stem}{tag}@"))
        self._janitor = subprocess.Popen(
            ["sh", "-c", 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"', self._root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(self._root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.path = self._root / "job"
        self.path.mkdir()

    @property
    def replaced(self) -> bool:
        return os.path.exists(self._root / "replaced")

    def add(self, piece: Piece) -> None:
        path = self.path / piece.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece.data)

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        self._janitor.kill()
        self._janitor.wait()


def _tidy(root: Path, *, replaced: bool) -> None:
    """`job` is made after the lock is taken, so a folder that has it and no lock has lost its owner."""
    with contextlib.suppress(OSError):
        if root.lstat().st_uid == os.getuid() and (root / "job").is_dir():
            descriptor = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(root, ignore_errors=True)
            except BlockingIOError:
                if replaced:
                    (root / "replaced").touch()
            finally:
                os.close(descriptor)
