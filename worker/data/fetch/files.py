"""Finds the files that a job names on this host, and words the errors of reading them."""

import gzip
import io
import itertools
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.bundled import local_path
from pscluster.common.spec.data import DataSpec, RemoteFile, set_key
from pscluster.common.spec.text import NotText
from pscluster.common.spec.validate import nearest

GZIP_MAGIC = b"\x1f\x8b"
_BLOCK = 1 << 18
_CORRECT_IT = "correct the path, in the job or with --set"


@contextmanager
def blame(*key: str | int) -> Iterator[None]:
    """Puts `key` before the key of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error), key=(*key, *error.key)) from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path} is truncated or damaged, and cannot be unpacked; get it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except NotText as error:
        raise InputError(f"{path} {error}") from None


def unpacked_blocks(path: Path) -> Iterator[bytes]:
    """Yields the contents of a file, gzipped or not, a piece at a time. Raises InputError."""
    with reading(path), open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP_MAGIC else raw
        while block := file.read(_BLOCK):
            yield block


def whole_lines(path: Path, pieces: Iterable[str], longest: int, cure: str) -> Iterator[str]:
    """Cuts a file's text anew, so that every piece ends with "\\n". Raises InputError."""
    line, rest = 1, ""
    with reading(path):
        for piece in pieces:
            if len(rest) + len(piece.partition("\n")[0]) > longest:
                raise InputError(f"{path}: line {line} has more than {longest:,} characters; {cure}")
            lines, end, last = piece.rpartition("\n")
            if end:
                yield rest + lines + end
                line, rest = line + piece.count("\n"), ""
            rest += last
    if rest:
        yield rest + "\n"


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """Returns the lines of what `whole_lines` yields, each with its end."""
    return itertools.chain.from_iterable(map(io.StringIO, pieces))


def stamp(path: Path) -> tuple[int, ...]:
    """Returns numbers that change whenever the file does."""
    with reading(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def locate(data: DataSpec, phase: str | None = None, *, download: bool = True) -> dict[Key, Path]:
    """Returns the path of every file, or of one set's, by its key under `data`, such as ("train", "inputs").

    Downloads come last of all checks. Without `download`, one that is not in the cache is an error.
    """
    within = set_key(phase) if phase else ()
    named = {key: file for key, file in data.files.items() if key[: len(within)] == within}
    paths: dict[Key, Path] = {}
    remote = {key: file for key, file in named.items() if isinstance(file, RemoteFile)}
    for key, file in named.items():
        if isinstance(file, str):
            with blame("data", *key):
                paths[key] = existing(local_path(file), folder=_may_be_folder(data, key), cure=_CORRECT_IT)
    if data.folder and remote:
        with blame("data", "folder"):
            paths |= _copies(local_path(data.folder), remote)
    for key, file in remote.items():
        if key not in paths:
            from pscluster.worker.data.fetch.download import fetch

            with blame("data", *key):
                paths[key] = fetch(file, download=download)
    return paths


def _may_be_folder(data: DataSpec, key: Key) -> bool:
    source = data.sources[str(key[key[0] == "tests"])]
    if source.extra and len(key) > 3:
        source = source.extra[str(key[-2])]
    return key[-1] in ("root", "mean", "std") or (
        key[-1] == "path" and source.kind in ("lmdb", "kvfile", "images")
    )


def existing(path: Path, *, folder: bool = False, cure: str = "check the name") -> Path:
    """Returns `path` if it is a file or, with `folder`, a folder. Raises InputError."""
    with reading(path):
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            if not path.parent.is_dir():
                raise InputError(f"{path} does not exist, nor does its folder") from None
            close = nearest(path.name, os.listdir(path.parent)[:2000])
            hint = f"did you mean {close!r}?" if close else cure
            raise InputError(f"{path} does not exist; {hint}") from None
    if stat.S_ISDIR(mode) and not folder:
        raise InputError(f"{path} is a folder; name a file, or set `format` to images, lmdb or kvfile")
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InputError(f"{path} is a pipe or a device; name a file")
    return path


def _copies(folder: Path, remote: dict[Key, RemoteFile]) -> dict[Key, Path]:
    """Returns the user's own copies of downloads. They may be packed anew, so no checksum is compared."""
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder")
    copies: dict[Key, Path] = {}
    for key, file in remote.items():
        bare = file.name.removesuffix(".gz")
        # Some unpackers turn train-images-idx3-ubyte into train-images.idx3-ubyte.
        for name in (bare, f"{bare}.gz", bare.replace("-idx", ".idx")):
            if os.path.isfile(folder / name):
                copies.setdefault(key, folder / name)
    if not copies:
        names = ", ".join(file.name for file in remote.values())
        raise InputError(f"{folder} holds none of the job's files, gzipped or not: {names}")
    return copies
