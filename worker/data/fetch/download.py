"""Fetches a file into the cache. Nothing enters the cache unless its checksum is right."""

import hashlib
import logging
import re
import shutil
import ssl
import time
from pathlib import Path
from typing import Any, BinaryIO

from pscluster.common.errors import InputError
from pscluster.common.spec.data import RemoteFile
from pscluster.worker.data.fetch.cache import cache_folder, make_once

log = logging.getLogger(__name__)

SILENCE_SECONDS = 20.0
# A mirror gets this long, and one more second for every MIN_RATE bytes that it delivers.
GRACE_SECONDS = 60.0
MIN_RATE = 10_000
_SPARE_BYTES = 64 << 20


class _MirrorFailed(Exception):
    """The fault is the mirror's and not the disk's, so the next mirror is worth trying."""


def fetch(remote: RemoteFile, *, download: bool = True) -> Path:
    """Returns the cached copy, downloaded if need be from the first mirror that works. Raises InputError."""
    algorithm = "sha256" if remote.sha256 else "md5"
    checksum = (remote.sha256 or remote.md5 or "").lower()
    name = re.sub(r"[^\w.-]+", "_", remote.name, flags=re.ASCII).lstrip(".")[-100:] or "file"
    target = cache_folder() / "downloads" / checksum / name
    if not download and not target.exists():
        raise InputError(f"{name} has not been downloaded yet")

    def write(file: BinaryIO) -> None:
        faults = []
        for url in remote.urls:
            log.info("downloading %s", url)
            file.seek(0)
            file.truncate()
            try:
                _Transfer(file, shutil.disk_usage(target.parent).free - _SPARE_BYTES).run(url)
            except _MirrorFailed as fault:
                faults.append(f"{url}: {fault}")
                continue
            digest = hashlib.new(algorithm, usedforsecurity=False)
            with open(file.name, "rb") as written:
                found = hashlib.file_digest(written, digest.copy).hexdigest()
            if found == checksum:
                return
            faults.append(f"{url}: its {algorithm} is {found}, and the job expects {checksum}")
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise InputError(
            f"cannot download {name}:{listed}\nIf you have the file, name its folder with --set "
            "data.folder=DIR"
        )

    try:
        make_once(target, write)
    except OSError as error:
        raise InputError(
            f"cannot save {name} in {target.parent}: {error.strerror or error}; "
            "set PSCLUSTER_CACHE to a writable folder with room for it"
        ) from None
    return target


class _Transfer:
    """One try of one mirror. pooch writes to it as to a file, and it stops what is too slow or too large."""

    def __init__(self, file: BinaryIO, room: int) -> None:
        self._file, self._room, self._started = file, room, time.monotonic()
        self._body: Any = None
        self.flush = file.flush

    def run(self, url: str) -> None:
        # These take long to import, and a file that is in the cache needs neither.
        import pooch
        import requests

        authorities = ssl.get_default_verify_paths()  # A site's own certificates are among the system's.
        download = pooch.HTTPDownloader(
            chunk_size=1 << 13,
            timeout=SILENCE_SECONDS,
            headers={"User-Agent": "pscluster", "Accept-Encoding": "identity"},
            verify=authorities.cafile or authorities.capath or True,
            hooks={"response": self._check_head},
        )
        try:
            download(url, self, None)
        except requests.HTTPError:
            raise _MirrorFailed(f"HTTP {self._body.status} {self._body.reason}") from None
        except requests.exceptions.ChunkedEncodingError:
            received, missing = self._body.tell(), self._body.length_remaining
            promised = f" of {received + missing:,}" if missing else ""
            raise _MirrorFailed(f"the connection closed after {received:,}{promised} bytes") from None
        except (requests.RequestException, ValueError) as error:
            cause: BaseException = error
            while cause.__context__:  # The innermost error has the plainest words.
                cause = cause.__context__
            raise _MirrorFailed(str(cause)) from None

    def _check_head(self, response: Any, **_: Any) -> None:
        # Some servers call a .gz file an encoding. The checksum is of the bytes as served, still packed.
        response.raw.headers.discard("Content-Encoding")
        self._body = response.raw
        self._check_room(self._body.length_remaining or 0)

    def write(self, block: bytes) -> None:
        received = self._file.tell() + len(block)
        self._check_room(received)
        if time.monotonic() - self._started > GRACE_SECONDS + received / MIN_RATE:
            raise _MirrorFailed(f"slower than {MIN_RATE // 1000} kB/s")
        self._file.write(block)

    def _check_room(self, size: int) -> None:
        if size > self._room:
            raise _MirrorFailed("the cache's disk has no room for it; set PSCLUSTER_CACHE to another")
