"""Turns the cells of categorical columns into int64 keys, and keys into dense indexes."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pscluster.worker.data.samples.classes import clean

MAX_INDEXED = 1_000_000

# A table that had a gap in a column of whole numbers is saved with 7.0 for 7.
_WHOLE = re.compile(r"([-+]?[0-9]{1,19})(?:[.,]0{0,2})?")
_GROUPED = {
    decimal: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}(?:[{mark} '][0-9]{{3}})+")
    for decimal, mark in ((".", ","), (",", "."))
}


def key_of(cell: str, place: int | None, decimal: str = ".") -> int:
    """Returns a cell's key.

    `place` is the column's position among several that share an input. Stored tables depend on this function,
    so its results must never change.
    """
    text = clean(cell)
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(r"[^-+0-9]", "", text)
    if whole := _WHOLE.fullmatch(text):
        if place is None and -(2**63) <= int(whole[1]) < 2**63:
            return int(whole[1])
        text = str(int(whole[1]))
    digest = hashlib.blake2b(f"{place or 0} {text}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def keys_of(rows: Sequence[Sequence[str]], columns: Sequence[int], decimal: str) -> NDArray[np.int64]:
    keys = np.empty((len(rows), len(columns)), np.int64)
    for place, column in enumerate(columns):
        cells = [row[column] for row in rows]
        known = {cell: key_of(cell, place if len(columns) > 1 else None, decimal) for cell in set(cells)}
        keys[:, place] = [known[cell] for cell in cells]
    return keys


def indexes_of(keys: NDArray[np.int64], known: bytes) -> NDArray[np.int64]:
    """Returns each key's place among the sorted `known`, counted from 1, or 0 if it is not there."""
    ordered = np.frombuffer(known, "<i8")
    places = np.minimum(ordered.searchsorted(keys), len(ordered) - 1)
    return np.where(ordered[places] == keys, places + 1, 0)
