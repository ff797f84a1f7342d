"""Tells the format of samples that a command names without a job's keys."""

from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.worker.data.fetch.files import reading
from pscluster.worker.data.formats.listing import listed_lines
from pscluster.worker.data.formats.pictures import SUFFIXES

_STORES = {"data.mdb": "lmdb", "CURRENT": "lmdb", "shard.dat": "kvfile"}  # CURRENT: a LevelDB, to be refused


def kind_of(path: Path, expected: str | None = None) -> str:
    """Returns a file's format.

    A text file is CSV unless it lists files. `expected` is the format of the job's own data, which decides if
    it is CSV or text.
    """
    if path.is_dir():
        return next((kind for name, kind in _STORES.items() if (path / name).exists()), "images")
    if path.name.lower().endswith(SUFFIXES):
        return "images"
    by_name = SourceSpec.model_construct().format_of(str(path))
    kind = by_name or SourceSpec.model_construct(path=str(path)).kind
    if by_name not in (None, "csv") or kind != "csv":
        return by_name or kind
    if expected == "text" and not by_name:
        return expected
    if expected == "csv" or path.name.lower().endswith(".gz"):
        return "csv"
    try:
        line = next(listed_lines(path), (0, ""))[1].lower()
    except InputError:
        if by_name or _is_text(path):
            return "csv"
        raise InputError(
            f"the name of {path} does not tell its format; end it in .npy, .csv, .h5, .jpg, .png or the "
            "like, and convert an image of another kind, such as HEIC"
        ) from None
    words = [word.strip('"') for word in line.replace(",", " ").replace(";", " ").split()]
    if any(word.endswith((".h5", ".hdf5")) for word in words):
        return "hdf5"
    return "images" if any(word.endswith(SUFFIXES) for word in words) else "csv"


def _is_text(path: Path) -> bool:
    with reading(path), open(path, "rb") as file:
        return b"\0" not in file.read(512)
