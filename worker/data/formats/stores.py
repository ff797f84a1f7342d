"""Walks an LMDB or a kvfile, and finds where each value lies.

The LMDB library maps its file and trusts every page, so a truncated or damaged one would kill the process.
This reads the same pages with bounds, and never touches the lock file.
"""

import logging
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.worker.data.fetch.gather import File

log = logging.getLogger(__name__)

MAX_VALUE_BYTES = 256 << 20
MAX_KEY_BYTES = 1 << 16

StoredValue = tuple[int, int, bytes]
"""A value's offset and size, and as much of its start as has been read anyway."""

_MAGIC, _DATA_VERSION = 0xBEEFC0DE, 1
_HEADER = struct.Struct("<QxxHHxx")  # page number, flags, end of the nodes' places
# The magic number, version and page size; the main tree's depth, entries and root; the transaction.
_META = struct.Struct("<16xII16xI44x6xH24xQQ8xQ")
_NODE = struct.Struct("<IHH")  # the value's size or the child's page, flags, the key's size
_BRANCH, _LEAF, _OVERFLOWS = 1, 2, 1
_MAX_DEPTH = 32
_PEEK_BYTES = 4096


def store_file(path: Path, kind: str) -> Path:
    """Returns the file that holds the records of the LMDB or kvfile `path`."""
    if not path.is_dir():
        return path
    file = path / ("data.mdb" if kind == "lmdb" else "shard.dat")
    if file.is_file():
        return file
    if os.path.exists(path / "CURRENT") and any(path.glob("MANIFEST-*")):
        raise InputError(
            f"{path} is a LevelDB, which is not supported; make an LMDB from the same images or idx files "
            "with `ps-data lmdb`, and in Caffe's files write `backend: LMDB`"
        )
    raise InputError(f"{path} has no {file.name}; make the data set with `ps-data {kind}`")


class Lmdb:
    """Walks the records of an LMDB's unnamed database, in the order of their keys."""

    def __init__(self, file: File) -> None:
        self._file = file
        first = self._meta(0)
        self._page_size = first[0]
        if not 512 <= self._page_size <= 1 << 16:
            raise self._damaged(0)
        _, self._depth, self.count, self._root, _ = max(
            first, self._meta(first[0]), key=lambda meta: meta[-1]
        )
        if self._depth > _MAX_DEPTH:
            raise self._damaged(0)

    def __iter__(self) -> Iterator[StoredValue]:
        if not self.count:
            return
        found = 0
        for number, page in self._leaves(self._root, self._depth):
            entries = list(self._entries(number, page))
            # The count bounds the walk, however the pages point at one another.
            if (found := found + len(entries)) > min(self.count, self._file.size // _NODE.size):
                raise self._damaged(number)
            yield from entries
        if found != self.count:
            raise self._damaged(self._root)

    def _meta(self, offset: int) -> tuple[int, ...]:
        start = self._file.read(offset, min(32, self._file.size))
        if struct.pack("<I", _MAGIC) not in start:
            fault = "is not an LMDB" if start else "is empty"
            raise InputError(f"{self._file.path} {fault}; check `format`, or get it again")
        magic, version, *rest = _META.unpack(self._file.read(offset, _META.size))
        if (magic, version) != (_MAGIC, _DATA_VERSION):
            raise InputError(
                f"{self._file.path} was not written by LMDB 0.9 on a 64-bit machine; copy it with the "
                "mdb_dump of its own version and the mdb_load of 0.9"
            )
        return tuple(rest)

    def _damaged(self, page: int) -> InputError:
        return InputError(f"{self._file.path} is damaged at page {page:,}; get it again")

    def _nodes(self, number: int, page: bytes, kind: int) -> Iterator[tuple[int, int, int]]:
        """Yields each node's number and flags, and where its key ends."""
        own, flags, end = _HEADER.unpack_from(page)
        if own != number or flags & (_BRANCH | _LEAF) != kind or not _HEADER.size + 2 <= end <= len(page):
            raise self._damaged(number)
        for place in struct.unpack_from(f"<{(end - _HEADER.size) // 2}H", page, _HEADER.size):
            if not end <= place <= len(page) - _NODE.size:
                raise self._damaged(number)
            value, flags, key_size = _NODE.unpack_from(page, place)
            yield value, flags, place + _NODE.size + key_size

    def _leaves(self, number: int, depth: int) -> Iterator[tuple[int, bytes]]:
        page = self._file.read(number * self._page_size, self._page_size)
        if depth <= 1:
            yield number, page
            return
        for low, high, _ in self._nodes(number, page, _BRANCH):
            yield from self._leaves(low | high << 32, depth - 1)

    def _entries(self, number: int, page: bytes) -> Iterator[StoredValue]:
        for size, flags, at in self._nodes(number, page, _LEAF):
            if flags & ~_OVERFLOWS:
                raise InputError(
                    f"{self._file.path}, page {number:,}: it holds named databases or repeated keys; put "
                    "each record under a key of its own in the unnamed database"
                )
            if at + (8 if flags else size) > len(page):
                raise self._damaged(number)
            if not flags:
                yield number * self._page_size + at, size, page[at : at + size]
                continue
            offset = int.from_bytes(page[at : at + 8], "little") * self._page_size + _HEADER.size
            if offset + size > self._file.size:
                raise self._file.truncated(offset + size)
            # A record's shape is at its start and its label at its end.
            self._file.expect(offset, 1)
            self._file.expect(offset + max(size, 1) - 1, 1)
            yield offset, size, b""


def kvfile_entries(file: File) -> Iterator[StoredValue]:
    """Yields a kvfile's entries.

    As in SINGA, a last entry that is cut off is left out. A length that no writer gives is taken for damage.
    """
    at = 0
    while at < file.size:
        head = file.read(at, min(_PEEK_BYTES, file.size - at))
        key_size, size = int.from_bytes(head[:8], "little"), 0
        if key_size <= MAX_KEY_BYTES and at + key_size + 16 <= file.size:
            stated = head[8 + key_size : 16 + key_size]
            size = int.from_bytes(stated if len(stated) == 8 else file.read(at + 8 + key_size, 8), "little")
        if key_size > MAX_KEY_BYTES or size > MAX_VALUE_BYTES:
            fault = f"is damaged at byte {at:,}" if at else "is not a kvfile"
            part, claimed = ("value", size) if size else ("key", key_size)
            raise InputError(
                f"{file.path} {fault}: a {part} claims {claimed:,} bytes; check `format`, or get it again"
            )
        start = at + 16 + key_size
        if start + size > file.size:
            if at:
                log.warning("%s: the last entry, from byte %d, is cut off and left out", file.path, at)
            return
        yield start, size, head[start - at : start - at + size]
        at = start + size
