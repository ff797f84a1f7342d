"""Memory shared between the members on one host.

A segment is an anonymous file (`memfd`) that peers open through `/proc`. It has no name that could be
left behind, so it goes when the last process that maps it ends, however that happens; and the size of
`/dev/shm` does not limit it.
"""

import ctypes
import hashlib
import mmap
import os
from pathlib import Path

import numpy as np

from pscluster.common.model.plan import page_values
from pscluster.common.model.tensors import Floats
from pscluster.common.protocol.view import Member

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 0x1
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def memory_domain(host: str) -> str:
    """Returns a word that is equal for processes that can share memory. Raises OSError if this one cannot."""
    if not hasattr(_libc, "memfd_create"):
        raise OSError("this system has no memfd")
    os.listdir("/proc/self/fd")
    if os.getppid() and os.stat(f"/proc/{os.getppid()}").st_uid == os.getuid():
        os.listdir(f"/proc/{os.getppid()}/fd")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]  # Teams talk over loopback.
    facts = (host, boot, spaces, os.getuid(), os.getgid())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class SharedSegment:
    """Owns the memory that this member shares with others. Pages cost nothing until they are written."""

    def __init__(self, member_id: str) -> None:
        # A Python that was built against an old glibc, as conda's are, has no `os.memfd_create`.
        self._descriptor = _libc.memfd_create(os.fsencode(f"pscluster-{member_id}"), _MFD_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._mapping: mmap.mmap | None = None
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def allocate(self, values: int) -> Floats:
        os.ftruncate(self._descriptor, page_values(values) * 4)
        self._mapping = mmap.mmap(self._descriptor, 0)
        return np.frombuffer(self._mapping, np.float32)

    def release(self, start: int, values: int) -> None:
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_REMOVE, start * 4, page_values(values) * 4)


def open_segment(member: Member) -> int:
    """Opens a peer's shared memory. Raises OSError if the peer is gone, even if its pid was reused."""
    if not os.readlink(member.segment).startswith(f"/memfd:pscluster-{member.id} "):
        raise OSError(f"{member.name} no longer has its shared memory")
    return os.open(member.segment, os.O_RDWR | os.O_CLOEXEC)


def map_segment(member: Member) -> Floats:
    """Maps all of a peer's shared memory, for reading only."""
    descriptor = open_segment(member)
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.float32)
    finally:
        os.close(descriptor)


class Patchwork:
    """One contiguous array whose pages are private, except where a peer's segment is laid over them."""

    def __init__(self, values: int) -> None:
        memory = mmap.mmap(-1, page_values(values) * 4, mmap.MAP_PRIVATE)
        self.values: Floats = np.frombuffer(memory, np.float32)

    def overlay(self, start: int, values: int, descriptor: int, base: int) -> None:
        """Maps a span of a peer's memory over the same span here.

        The peer's array starts at its value `base`.
        """
        source = (mmap.MAP_SHARED | _MAP_FIXED, descriptor, (base + start) * 4)
        address = self.values.ctypes.data + start * 4
        if _libc.mmap(address, page_values(values) * 4, mmap.PROT_READ | mmap.PROT_WRITE, *source) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def keep_freed_memory() -> None:
    """Makes glibc reuse the buffers of received frames. Fresh pages cost more than the copy into them."""
    if hasattr(_libc, "mallopt"):
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        _libc.mallopt(mmap_threshold, 32 << 20)
        _libc.mallopt(trim_threshold, 1 << 30)
        _libc.mallopt(top_pad, 64 << 20)


def return_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
