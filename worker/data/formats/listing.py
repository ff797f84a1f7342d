"""Text files that name other files, one a line."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.spec.text import SAVE_AS_UTF8, decode_blocks, is_utf8
from pscluster.worker.data.fetch.files import lines_of, unpacked_blocks, whole_lines

MAX_LINE = 8192
_NO_LIST = "if it is not a list of files, check `format` and `path`"


def listed_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are neither blank nor comments, stripped, with their numbers."""
    # A file's name is bytes, which need not be UTF-8. They reach the file system as the list has them.
    text = decode_blocks(
        unpacked_blocks(path), cure=f"{SAVE_AS_UTF8} or, {_NO_LIST}", errors="surrogateescape"
    )
    for number, line in enumerate(lines_of(whole_lines(path, text, MAX_LINE, _NO_LIST)), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{path}: line {number} has more than {MAX_LINE:,} characters; {_NO_LIST}")
        line = line.replace("\xa0", " ").strip()
        if line and line != "#" and not line.startswith("# "):
            yield number, line


def listed_file(name: str, root: Path, place: str) -> tuple[str, os.stat_result]:
    """Returns a listed name as this host spells it, and its file's status.

    A list may have Windows's slashes.
    """
    if len(name) > 2 and name[0] == name[-1] == '"':
        name = name[1:-1]
    # Whatever the locale, names on disk are most likely UTF-8.
    raw = name.encode(errors="surrogateescape")
    for spelling in map(os.fsdecode, dict.fromkeys((raw, raw.replace(b"\\", b"/")))):
        try:
            status = os.stat(os.path.join(root, spelling))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise InputError(f"{place}: cannot read {root / spelling}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{place}: {root / spelling} is not a file; correct the line")
        return spelling, status
    if not is_utf8(name):
        raise InputError(
            f"{place}: the line is not UTF-8 text, and no file has this name; save the list as UTF-8"
        )
    raise InputError(
        f"{place}: {root / name} does not exist; correct the line, or set `root` (--root) to the files' "
        "folder"
    )
