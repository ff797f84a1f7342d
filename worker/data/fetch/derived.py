"""Files in the cache that are worked out from a data file: its unpacked contents, or its index."""

import contextlib
import hashlib
import json
import mmap
import os
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.worker.data.fetch.cache import cache_folder, make_once

_VERSION = 1
"""The version of the indexes' layouts. It is part of their names, so that no release reads another's."""


def derived(
    kind: str, path: Path, options: object, state: object, write: Callable[[IO[bytes]], None]
) -> IO[bytes]:
    """Opens what `write` makes of `path`, which is made once for each host.

    A new `state` replaces the file of the last one.
    """
    folder = cache_folder() / kind / _digest((os.path.realpath(path), options))
    target = folder / _digest(state)
    # A read-only home is common in containers. Each process then makes a private copy.
    with contextlib.suppress(OSError):
        make_once(target, write)
        for outdated in folder.glob("[!.]*"):
            if outdated != target:
                outdated.unlink(missing_ok=True)
        return open(target, "rb")
    try:
        with tempfile.TemporaryFile() as private:
            write(private)
            private.flush()
            return open(os.dup(private.fileno()), "rb")
    except OSError as error:
        raise InputError(
            f"cannot unpack or index {path}: {error.strerror}; set PSCLUSTER_CACHE to a folder with room"
        ) from None


def index_file(
    path: Path, options: object, state: object, write: Callable[[IO[bytes]], Any], *, keep: bool = True
) -> tuple[IO[bytes], Any]:
    """Returns a file that begins with what `write` wrote, and what `write` returned, which must suit JSON."""

    def write_both(file: IO[bytes]) -> None:
        summary = json.dumps(write(file)).encode()
        file.seek(0, os.SEEK_END)
        file.write(summary + struct.pack("<Q", len(summary)))

    if keep:
        file = derived("indexes", path, options, (_VERSION, state), write_both)
    else:
        write_both(file := tempfile.TemporaryFile())  # noqa: SIM115
    file.seek(-8, os.SEEK_END)
    (size,) = struct.unpack("<Q", file.read())
    file.seek(-8 - size, os.SEEK_END)
    return file, json.loads(file.read(size))


def mapped(file: IO[bytes]) -> NDArray[np.uint8]:
    """Returns a file's bytes as a mapped array, and closes the file."""
    with file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
