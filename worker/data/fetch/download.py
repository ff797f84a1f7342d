"""Fetches a file into the cache. Nothing enters the cache unless its checksum is right."""

import hashlib
import http.client
import logging
import re
import shutil
import string
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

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
    pass


def fetch(remote: RemoteFile, *, download: bool = True) -> Path:
    """The cached copy, downloaded if need be from the first mirror that works. Raises InputError."""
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
                found = _copy(url, file, algorithm, shutil.disk_usage(target.parent).free - _SPARE_BYTES)
            except _MirrorFailed as fault:
                faults.append(f"{url}: {fault}")
                continue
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


def _opener() -> urllib.request.OpenerDirector:
    """Speaks HTTP and HTTPS only, also after a redirect."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.UnknownHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPRedirectHandler,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.HTTPErrorProcessor,
    ):
        opener.add_handler(handler())
    opener.addheaders = [("User-Agent", "pscluster")]
    return opener


def _copy(url: str, file: BinaryIO, algorithm: str, room: int) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for block in _blocks(url, room):
        digest.update(block)
        file.write(block)
    return digest.hexdigest()


def _blocks(url: str, room: int) -> Iterator[bytes]:
    """The body. Faults of the mirror raise _MirrorFailed, which keeps them apart from those of the disk."""
    started, received = time.monotonic(), 0
    try:
        with _opener().open(quote(url, safe=string.punctuation), timeout=SILENCE_SECONDS) as response:
            promised = response.length or 0
            while block := response.read1(1 << 20):
                received += len(block)
                if max(received, promised) > room:
                    raise _MirrorFailed("the cache's disk has no room for it; set PSCLUSTER_CACHE to another")
                if time.monotonic() - started > GRACE_SECONDS + received / MIN_RATE:
                    raise _MirrorFailed(f"slower than {MIN_RATE // 1000} kB/s")
                yield block
    except urllib.error.HTTPError as error:
        error.close()
        raise _MirrorFailed(f"HTTP {error.code} {error.reason}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _MirrorFailed(str(getattr(error, "reason", error)) or type(error).__name__) from None
    if received < promised:
        raise _MirrorFailed(f"the connection closed after {received:,} of {promised:,} bytes")
