"""The files that a worker lends to others: its state at some versions, and its frozen tensors."""

from collections.abc import Mapping
from typing import Protocol

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import BLOCK_BYTES, FROZEN
from pscluster.common.protocol.messages import COORDINATOR, Send


class File(Protocol):
    """The network thread reads it, so its content must not change."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes | None:
        """Returns None if the content has been lost."""


class JoinedFile:
    """A `File` that consists of these parts, one after the other. It does not copy them."""

    def __init__(self, *parts: bytes | memoryview) -> None:
        self._parts, self.size = parts, sum(map(len, parts))

    def read(self, offset: int, count: int) -> bytes:
        found = []
        for part in self._parts:
            found.append(part[max(offset, 0) : max(offset + count, 0)])
            offset -= len(part)
        return b"".join(found)


class Shelf:
    """Owns one view's files, and the reads that have come before their version. `Worker` calls it.

    The computing thread only puts files here, so they can be read while it goes on with its steps.
    """

    def __init__(self, frozen: File | None) -> None:
        self._frozen = frozen
        self._for_disk: dict[int, Mapping[str, File]] = {}
        self._for_peers: dict[int, Mapping[str, File]] = {}
        self._early: list[m.Read] = []

    def put(self, step: int, files: Mapping[str, File], *, for_disk: bool, for_peers: bool) -> list[Send]:
        if for_disk:
            self._for_disk[step] = files
        if for_peers:
            self._for_peers[step] = files
        early, self._early = self._early, []
        return [send for read in early for send in self.read(read)]

    def read(self, read: m.Read) -> list[Send]:
        kept = self._for_disk if read.reader == COORDINATOR else self._for_peers
        if read.file == FROZEN:
            file = self._frozen
        elif read.step in kept:
            file = kept[read.step].get(read.file)
        else:
            self._early.append(read)
            return []
        data = file.read(read.offset, BLOCK_BYTES) if file else None
        size = file.size if file and data is not None else 0
        return [Send(COORDINATOR, m.Block(read.view, read, size, data or b""))]

    def release(self, step: int) -> None:
        self._for_disk.pop(step, None)

    def passed(self, step: int) -> None:
        """A step from version `step` shows that every worker has had the versions before it."""
        if self._for_peers and step > max(self._for_peers):
            self._for_peers = {}
