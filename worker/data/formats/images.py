"""A folder or a list of image files as a table."""

import hashlib
import itertools
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import MAX_CLASSES, SourceSpec
from pscluster.common.spec.validate import suggest
from pscluster.worker.data.fetch.cache import index_file, mapped
from pscluster.worker.data.fetch.files import reading, stamp
from pscluster.worker.data.formats.datum import ENCODED
from pscluster.worker.data.formats.listing import listed_file, listed_lines
from pscluster.worker.data.formats.pictures import (
    INDEX,
    ROW,
    SUFFIXES,
    Decoding,
    IndexedField,
    decode,
    measure,
)
from pscluster.worker.data.samples.classes import clean
from pscluster.worker.data.samples.form import DATA
from pscluster.worker.data.samples.table import Known, SampleTable

log = logging.getLogger(__name__)

_LINE = re.compile(r"(.*?\S)(?:\s*[,;]\s*|\s+)([-+]?[0-9]{1,9})(?:\.0*)?")
_PROBE_BYTES = 1 << 14
_MAX_DEPTH = 32
_SLOW_TO_INDEX = 50_000


class Listed(NamedTuple):
    name: str
    """The name is relative to the set's root, or absolute."""
    label: int | None
    status: os.stat_result


def _visible(folder: Path) -> Iterator[tuple[str, bool]]:
    """Yields the names that are not hidden, and whether each is a folder."""
    with reading(folder), os.scandir(folder) as entries:
        yield from ((e.name, e.is_dir()) for e in entries if not e.name.startswith((".", "__MACOSX")))


def images_below(
    root: Path, name: str = "", label: int | None = None, ordered: bool = True
) -> Iterator[Listed]:
    """Yields the images in a folder and its subfolders.

    Only if they are `ordered` are a folder's names all held in memory.
    """
    if name.count("/") > _MAX_DEPTH:
        raise InputError(f"{root / name} is more than {_MAX_DEPTH} folders deep; look for a link that loops")
    for entry, is_folder in sorted(_visible(root / name)) if ordered else _visible(root / name):
        own = os.path.join(name, entry)
        if is_folder:
            yield from images_below(root, own, label, ordered)
        elif entry.lower().endswith(SUFFIXES):
            yield Listed(own, label, listed_file(own, root, str(root))[1])


def images_in_list(path: Path, root: Path) -> Iterator[Listed]:
    labelled = None
    for number, line in listed_lines(path):
        match, place = _LINE.fullmatch(line), f"{path}:{number}"
        labelled = bool(match) if labelled is None else labelled
        if labelled and not match:
            raise InputError(f"{place}: expected a file's name and a whole number, as on the first line")
        name, status = listed_file(match[1] if match and labelled else line, root, place)
        yield Listed(name, int(match[2]) if match and labelled else None, status)


def _class_folders(folder: Path, known: Sequence[str]) -> tuple[dict[str, int], tuple[str, ...]]:
    names = sorted(name for name, is_folder in _visible(folder) if is_folder)
    loose = (name for name, is_dir in _visible(folder) if not is_dir and name.lower().endswith(SUFFIXES))
    if names and (stray := min(loose, default=None)):
        raise InputError(f"{folder / stray} has no class; move it into one of the subfolders")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{folder} has more than {MAX_CLASSES:,} subfolders; each should be a class")
    own = {name: _class_name(folder / name) for name in names}
    classes = tuple(map(clean, known)) or tuple(dict.fromkeys(own.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    for name in names:
        if own[name] not in numbers:
            hint = suggest(own[name], classes, "classes")
            raise InputError(f"{folder / name} is not one of the training set's classes; {hint}")
    return {name: numbers[own[name]] for name in names}, classes


def _class_name(folder: Path) -> str:
    try:
        return clean(os.fsencode(folder.name).decode())
    except UnicodeDecodeError:
        raise InputError(f"{folder} names a class, and its name is not UTF-8; rename the folder") from None


def _write_index(root: Path, images: Iterator[Listed], out: IO[bytes]) -> dict[str, Any]:
    """Writes a row for each image, and then the names that the rows point to."""
    count, labelled = 0, False
    with tempfile.TemporaryFile() as names:
        for name, label, _ in images:
            encoded, path = os.fsencode(name), os.path.join(root, name)
            out.write(ROW.pack(names.tell(), len(encoded), ENCODED, label or 0, *measure(path, path)))
            names.write(encoded)
            count, labelled = count + 1, label is not None
        names.seek(0)
        shutil.copyfileobj(names, out)
    return {"rows": count, "labelled": labelled}


class Images(IndexedField):
    """The images of a folder or a list. They are measured once, and decoded at each read."""

    def __init__(
        self,
        path: Path,
        root: Path,
        listing: Callable[[bool], Iterator[Listed]],
        how: Decoding,
        *,
        cached: bool,
        most: int | None = None,
    ) -> None:
        """`listing` is told whether the order matters. Only the first `most` images can be read."""
        state = count = 0
        for name, label, status in listing(False):
            facts = ascii((name, label, status.st_size, status.st_mtime_ns)).encode()
            state += int.from_bytes(hashlib.blake2b(facts, digest_size=16).digest())
            count += 1
        if not count:
            raise InputError(f"{path} holds no images; their names end in .jpg, .png or the like")

        def write(out: IO[bytes]) -> dict[str, Any]:
            if (most or count) > _SLOW_TO_INDEX:
                log.info("checking the %d images of %s", count, path)
            return _write_index(root, itertools.islice(listing(True), most), out)

        file, summary = index_file(path, ("images", str(root)), (state, stamp(path)), write, keep=cached)
        body, size = mapped(file), summary["rows"] * INDEX.itemsize
        self._root, self._names, self.labelled = root, body[size:], summary["labelled"]
        super().__init__(path, body[:size].view(INDEX), how, converts=True, any_shape=False)
        self.rows = count

    def name(self, row: int) -> str:
        offset, size, *_ = self.index[row].item()
        return os.fsdecode(self._names[offset : offset + size].tobytes())

    def place(self, row: int) -> str:
        return os.path.join(self._root, self.name(row))

    def sample(self, row: int) -> NDArray[Any]:
        return decode(self.place(row), self.place(row), self.how)

    def _probe(self, row: int) -> int:
        """Sums up bytes and not pixels, since two hosts' JPEG libraries may round differently."""
        with reading(Path(self.place(row))), open(self.place(row), "rb") as file:
            return zlib.crc32(file.read(_PROBE_BYTES))


def read_images(
    path: Path, root: Path | None, source: SourceSpec, classes: tuple[str, ...], *, glance: bool = False
) -> SampleTable:
    is_folder, folders = path.is_dir(), dict[str, int]()
    if is_folder:
        if root is not None:
            raise InputError(f"this is for a list of files, and {path} is a folder; remove it", key=("root",))
        folders, classes = _class_folders(path, classes)
    base = path if is_folder else root or path.parent

    def listing(ordered: bool) -> Iterator[Listed]:
        if not is_folder:
            return images_in_list(path, base)
        parts = (images_below(path, name, label, ordered) for name, label in folders.items())
        return itertools.chain.from_iterable(parts) if folders else images_below(path, ordered=ordered)

    how = Decoding.of(source, "rgb")
    images = Images(path, base, listing, how, cached=not glance, most=1 if glance else None)
    return SampleTable(images.with_labels() if images.labelled else {DATA: images}, Known(classes))
