"""Text files that name other files, one a line."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.spec.text import evident_encoding
from pscluster.worker.data.files import reading

MAX_LINE = 8192


def listed_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, stripped, with their numbers."""
    with reading(path), open(path, "rb") as raw:
        encoding = evident_encoding(start := raw.read(512)) or "utf-8"
    if encoding == "utf-8" and b"\0" in start:
        raise InputError(f"{path} is not a list of files; check `format` and `path`")
    # Bytes that are not UTF-8 stay as they are, since the files' names have them too.
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    with reading(path), open(path, encoding=encoding, errors=errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE or "\0" in line:
                raise InputError(f"{path}:{number}: this is not a list of files; check `format` and `path`")
            line = line.replace("\ufeff", "").replace("\x1a", "").replace("\xa0", " ").strip()
            if line and line != "#" and not line.startswith("# "):
                yield number, line


def listed_file(name: str, root: Path, place: str) -> tuple[str, os.stat_result]:
    """The name as it is here, since a list from Windows has other slashes, and its file's status."""
    if len(name) > 2 and name[0] == name[-1] == '"':
        name = name[1:-1]
    # Whatever the locale, names on disk are most likely UTF-8; and a list that is not may be Windows-1252.
    raw = name.encode(errors="surrogateescape")
    names = (raw, raw.replace(b"\\", b"/"), raw.replace(b"\\", b"/").decode("cp1252", "replace").encode())
    for spelling in map(os.fsdecode, dict.fromkeys(names)):
        try:
            status = os.stat(os.path.join(root, spelling))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise InputError(f"{place}: cannot read {root / spelling}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{place}: {root / spelling} is not a file; correct the line")
        return spelling, status
    raise InputError(
        f"{place}: {root / name} does not exist; correct the line, or set `root` (--root) to the files' "
        "folder"
    )
