"""Reads and writes SINGA's checkpoint files."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.worker.proto.binary import Malformed, decode, read_message, text_of
from pscluster.worker.proto.schema import SINGA

_PREFIX = "0#"
"""A stored name begins with this, which stands for the first copy of an unrolled layer."""


def is_checkpoint(path: Path | str) -> bool:
    with contextlib.suppress(Malformed):
        return bool(read_message(SINGA.Checkpoint, path).blob)
    return False


def read_checkpoint(path: Path | str) -> dict[str, Floats]:
    """Returns read-only tensors, by plain name and in SINGA's shapes. Raises Malformed."""
    saved = read_message(SINGA.Checkpoint, path)
    names = list(map(text_of, saved.name))
    if not names:
        raise Malformed("holds no parameters, or is not a SINGA checkpoint")
    if len(names) != len(saved.blob):
        raise Malformed(f"is truncated: it names {len(names)} parameters and holds {len(saved.blob)}")
    pairs = zip(names, saved.blob, strict=True)
    return {name.removeprefix(_PREFIX): _read_blob(name, blob) for name, blob in pairs}


def _read_blob(name: str, blob: Any) -> Floats:
    shape, data = tuple(blob.shape), b"".join(blob.data)
    if not data:  # The floats may be stored one by one, and not packed.
        data = np.array(decode(SINGA.Blob, blob.SerializeToString()).data, "<f4").tobytes()
    if not 0 < len(shape) <= 8 or min(shape) < 1 or 4 * math.prod(shape) != len(data):
        raise Malformed(f"is damaged: the values of {name[:100]!r} do not fill its shape")
    return np.frombuffer(data, "<f4").reshape(shape)


def checkpoint_parts(tensors: Iterable[tuple[str, Floats]], step: int) -> Iterator[bytes]:
    """Yields a checkpoint's bytes a tensor at a time. protobuf reads messages in a row as one."""
    for name, values in tensors:
        shape = values.shape if values.ndim < 3 else (len(values), values[0].size)  # Filters are rows.
        blob = SINGA.RawBlob(shape=shape, data=[values.astype("<f4", copy=False).tobytes()])
        yield SINGA.Checkpoint(version=[step], name=[_PREFIX + name], blob=[blob]).SerializeToString()
