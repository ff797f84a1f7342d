"""Copying a run's folder over a connection, to its deputy's host and back.

The receiver says what it holds, and the sender answers with the pieces of what is missing. A file or a
checkpoint gets its name only when all of it is on the disk, so the copy is a sound run at every moment.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from pscluster.common.stored.checkpoint_format import PARTIAL, frozen_path, list_checkpoints
from pscluster.common.stored.checkpoint_writer import sync_file
from pscluster.common.stored.runfolder import RunFolder, sync_folder
from pscluster.common.stored.table_files import TABLES
from pscluster.deploy.supervise.orders import PIECE_BYTES, Appended, RunPiece, Whole

Piece = Appended | RunPiece | Whole
STANDBY = "coordinator-standby"
"""The name of the coordinator that the deputy runs."""


def _described(folder: RunFolder) -> list[Path]:
    return [folder.marker, folder.job, folder.data]


def _growing(folder: RunFolder) -> list[Path]:
    return [folder.events, folder.metrics]


def _saved(folder: RunFolder, most: int | None = None) -> list[Path]:
    """Returns the frozen tensors, and then the newest checkpoints, which need them."""
    frozen = folder.checkpoints.glob(frozen_path(folder.checkpoints, "*").name)
    return [*frozen, *(path for _, path in list_checkpoints(folder.checkpoints)[:most])]


def _name(folder: RunFolder, path: Path) -> str:
    return str(path.relative_to(folder.path))


def holdings(folder: RunFolder) -> dict[str, int]:
    """Returns the size of each part of the run that need not be sent again, by name."""
    held = {}
    for path in (*_described(folder), *_growing(folder), *_saved(folder)):
        with contextlib.suppress(FileNotFoundError):
            held[_name(folder, path)] = path.stat().st_size
    return held


def _whole(folder: RunFolder, path: Path) -> Iterator[Piece]:
    """Yields a file or a folder. One that is removed meanwhile, as an old checkpoint is, gets no `Whole`."""
    with contextlib.suppress(FileNotFoundError):
        files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        for index, source in enumerate(files):
            with source.open("rb") as file:
                name = _name(folder, source)
                yield RunPiece(name, file.read(PIECE_BYTES), first=index == 0)
                while data := file.read(PIECE_BYTES):
                    yield RunPiece(name, data)
        if files and path.exists():
            yield Whole(_name(folder, path))


def for_deputy(folder: RunFolder, held: Mapping[str, int]) -> Iterator[Piece]:
    """Yields what a coordinator would need to take over from a copy that has `held`. Raises OSError."""
    for path in _growing(folder):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            offset = file.seek(held.get(path.name, 0))
            while data := file.read(PIECE_BYTES):
                yield Appended(path.name, offset, data)
                offset += len(data)
    for path in (*_described(folder), *_saved(folder, 1)):
        if _name(folder, path) not in held:
            yield from _whole(folder, path)


def for_home(folder: RunFolder, held: Mapping[str, int], *, last: bool) -> Iterator[Piece]:
    """Yields the checkpoints that the launcher lacks. The `last` time, it adds the rest, the result last."""
    paths = [path for path in _saved(folder) if _name(folder, path) not in held]
    if last:
        paths += [folder.path / TABLES, folder.model, *_growing(folder), folder.tensorboard]
        paths += [folder.logs / f"{STANDBY}.log", folder.last_status, folder.result]
    for path in paths:
        yield from _whole(folder, path)


class Receiver:
    """Writes pieces into a run's folder, and owns those that wait for their `Whole`. One thread calls it."""

    def __init__(self, folder: RunFolder, keep: int | None) -> None:
        """It keeps the newest `keep` checkpoints, or with None only the one that came last."""
        self._folder, self._keep = folder, keep
        self.problem = ""
        """Why a piece could not be stored. Nothing more is written until `finish`."""

    @property
    def _staging(self) -> Path:
        return self._folder.path / ".incoming"

    def take(self, piece: Piece) -> None:
        if self.problem:
            return
        try:
            if os.path.isabs(piece.name) or ".." in Path(piece.name).parts:
                raise OSError(0, "a name leads out of the folder")
            if isinstance(piece, Appended):
                with open(
                    os.open(self._folder.path / piece.name, os.O_WRONLY | os.O_CREAT, 0o666), "wb"
                ) as f:
                    f.seek(piece.offset)
                    f.write(piece.data)
            elif isinstance(piece, RunPiece):
                self._stage(piece)
            else:
                self._put_in_place(piece.name)
        except OSError as error:
            self.problem = error.strerror or str(error)

    def finish(self) -> str:
        """Drops what is not whole. Returns the problem of the pieces since the last call, if they had one."""
        shutil.rmtree(self._staging, ignore_errors=True)
        problem, self.problem = self.problem, ""
        return problem

    def _stage(self, piece: RunPiece) -> None:
        if piece.first:
            shutil.rmtree(self._staging, ignore_errors=True)
        path = self._staging / piece.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece.data)

    def _put_in_place(self, name: str) -> None:
        source, target = self._staging / name, self._folder.path / name
        for path in (*source.rglob("*"), source):
            (sync_folder if path.is_dir() else sync_file)(path)
        target.parent.mkdir(exist_ok=True)
        if target.is_dir():
            self._remove(target)
        source.replace(target)
        sync_folder(target.parent)
        checkpoints = [path for _, path in list_checkpoints(self._folder.checkpoints)]
        if target in checkpoints:
            for old in checkpoints[self._keep or 0 :]:
                if self._keep or old != target:
                    self._remove(old)

    def _remove(self, path: Path) -> None:
        """Hides a folder first, so that a crash leaves no part of it under its own name."""
        shutil.rmtree(path.rename(self._staging / f"{PARTIAL}{path.name}"), ignore_errors=True)
