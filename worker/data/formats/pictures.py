"""Decodes images, and holds the base class of fields whose samples may differ in size."""

import contextlib
import functools
import os
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec, height_and_width
from pscluster.worker.data.fetch.gather import MAX_THREADS, in_parts
from pscluster.worker.data.fetch.pages import release
from pscluster.worker.data.formats.datum import ENCODED, FLOATS
from pscluster.worker.data.formats.resize import resize
from pscluster.worker.data.samples.form import DATA, LABEL
from pscluster.worker.data.samples.table import ArrayField, Field, Numbers

MAX_PIXELS = 1 << 26
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)

ROW = struct.Struct("<qIIiIII")
INDEX = np.dtype(
    [("offset", "<i8"), ("size", "<u4"), ("kind", "<u4"), ("label", "<i4"), ("shape", "<u4", (3,))]
)

# Pillow has other readers, of which one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_ORIENTATION = 0x0112
_RUN = 1 << 16


class Decoding(NamedTuple):
    color: str = "rgb"
    resize: tuple[int, int] | None = None
    antialias: bool = False

    @classmethod
    def of(cls, source: SourceSpec, color: str) -> "Decoding":
        size = height_and_width(source.resize) if source.resize else None
        return cls(source.color or color, size, bool(source.antialias))


@functools.cache
def _pillow() -> Any:
    from PIL import Image

    # Pillow remarks on metadata, and on sizes that are refused here.
    warnings.filterwarnings("ignore", module="PIL")
    return Image


@contextlib.contextmanager
def _opened(file: Any, place: str) -> Iterator[Any]:
    """Opens an image from a path or a file object. Whatever goes wrong inside is blamed on the image."""
    too_large = InputError(f"{place} has more than {MAX_PIXELS:,} pixels; shrink or remove it")
    try:
        with _pillow().open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):  # Their range is unknown.
                raise InputError(
                    f"{place} has signed or 32-bit pixels; save it with 8 or 16 bits, or as .npy"
                )
            yield image
    except InputError:
        raise
    except _pillow().DecompressionBombError:
        raise too_large from None
    except _pillow().UnidentifiedImageError:
        raise InputError(f"{place} is not an image of a known kind, such as JPEG or PNG; remove it") from None
    except Exception as error:  # Each of Pillow's readers fails in ways of its own.
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"cannot read {place}: {error.strerror}") from None
        raise InputError(f"{place} is truncated or damaged ({error}); get it again, or remove it") from None


def _orientation(image: Any) -> int:
    """Returns the EXIF orientation that is still to be applied. Pillow turns a TIFF by itself."""
    found = image.getexif().get(_ORIENTATION) if "exif" in image.info and image.format != "TIFF" else 1
    return found if found in range(1, 9) else 1


def _is_gray(image: Any) -> bool:
    return image.mode in ("1", "L", "LA", "I") or image.mode.startswith("I;16")


def measure(file: Any, place: str) -> tuple[int, int, int]:
    """Returns channels, height and width. Only an image that may be cut off is decoded. Raises InputError."""
    with _opened(file, place) as image:
        sides = (image.width, image.height) if _orientation(image) > 4 else (image.height, image.width)
        ending = _ENDINGS.get(image.format)
        if ending:
            image.fp.seek(-len(ending), os.SEEK_END)
        if not ending or image.fp.read(len(ending)) != ending:
            image.load()
        return (1 if _is_gray(image) else 3, *sides)


def decode(file: Any, place: str, how: Decoding) -> NDArray[np.uint8]:
    """Returns an image's pixels as [channels, height, width]. Raises InputError."""
    pillow = _pillow()
    with _opened(file, place) as image:
        if _orientation(image) > 1:
            from PIL.ImageOps import exif_transpose

            image = exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255.
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode != (mode := "L" if how.color == "gray" else "RGB"):
            image = image.convert(mode)
        if how.resize and how.antialias:
            image = image.resize(how.resize[::-1], pillow.Resampling.BILINEAR)
        pixels: NDArray[np.uint8] = np.atleast_3d(np.asarray(image))
    if how.resize and how.resize != pixels.shape[:2]:
        pixels = resize(pixels, *how.resize)
    pixels = pixels.transpose(2, 0, 1)
    return pixels[::-1] if how.color == "bgr" else pixels


class IndexedField(Field):
    """A field with an index of each sample's kind, label and stored shape. Subclasses define `sample`."""

    checked = True

    def __init__(
        self, path: Path, index: NDArray[Any], how: Decoding, *, converts: bool, any_shape: bool
    ) -> None:
        """If it `converts`, encoded images get `how.color`. With `any_shape`, only sizes must agree."""
        self.index, self.how, self.kinds = index, how, set[int]()
        self._converts = converts
        first = least = self._shapes(index[:1])[0]
        super().__init__(path, len(index), (), np.dtype(np.uint8))
        for start in range(0, len(index), _RUN):
            shapes = self._shapes(index[start : start + _RUN])
            self.kinds.update(np.unique(index["kind"][start : start + _RUN]).tolist())
            least = np.minimum(least, shapes.min(axis=0))
            odd = shapes.prod(axis=1) != first.prod() if any_shape else (shapes != first).any(axis=1)
            fatal = odd if any_shape else shapes[:, 0] != first[0]
            if odd.any() and (fatal.any() or not self.unlike):
                row = int((fatal if fatal.any() else odd).argmax())
                self.unlike = (
                    f"{self.place(start + row)} has the shape {shapes[row].tolist()}, and the first sample "
                    f"has {first.tolist()}"
                )
            if fatal.any():
                convertible = ENCODED in self.kinds and not any_shape
                cure = "set `color` to bgr or gray" if convertible else "make them alike"
                raise InputError(f"{self.unlike}; {cure}")
            release(index)
        self.shape = tuple((first if any_shape else least).tolist())
        self.dtype = np.dtype(np.float32 if FLOATS in self.kinds else np.uint8)

    def with_labels(self) -> dict[str, Field]:
        return {DATA: self, LABEL: ArrayField(self.path, self.index["label"], self.place, rows=self.rows)}

    def read(self, rows: Numbers, out: NDArray[Any]) -> None:
        def work(part: range) -> None:
            for at in part:
                out[at] = self.sample(int(rows[at])).reshape(out.shape[1:])

        in_parts(len(rows), work, MAX_THREADS if ENCODED in self.kinds else 1)

    def smallest(self, axis: int) -> int:
        runs = (
            (start, self._shapes(self.index[start : start + _RUN])) for start in range(0, self.rows, _RUN)
        )
        return min((int(run[:, axis].min()), start + int(run[:, axis].argmin())) for start, run in runs)[1]

    def _shapes(self, rows: NDArray[Any]) -> NDArray[np.int64]:
        shapes, encoded = rows["shape"].astype(np.int64), rows["kind"] == ENCODED
        if self._converts:
            shapes[encoded, 0] = 1 if self.how.color == "gray" else 3
        if self.how.resize:
            shapes[encoded, 1:] = self.how.resize
        return shapes


def is_decoded(field: Field) -> bool:
    return isinstance(field, IndexedField) and ENCODED in field.kinds
