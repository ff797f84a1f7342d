"""What `ps-data` does: copies samples into an LMDB or a kvfile, and averages them."""

import io
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.common.spec.validate import validate
from pscluster.worker.data.fetch.files import existing, reading
from pscluster.worker.data.fetch.gather import cores
from pscluster.worker.data.formats.images import Images
from pscluster.worker.data.formats.pictures import SUFFIXES, is_decoded
from pscluster.worker.data.formats.sniff import kind_of
from pscluster.worker.data.formats.write import datum, singa_record
from pscluster.worker.data.inspect import check_finite
from pscluster.worker.data.prepare import plain_form
from pscluster.worker.data.samples.form import DATA, LABEL
from pscluster.worker.data.samples.table import ArrayField, Field, Known, SampleTable
from pscluster.worker.data.sources import read_source
from pscluster.worker.training.sample_order import BatchOrder

log = logging.getLogger(__name__)

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""It is called with the number of samples that are done, and the number of all."""

_CIFAR_SHAPE = (3, 32, 32)
_MAX_CIFAR_BYTES = 1 << 30
_RUN = 64
_WORTH_A_THREAD = 1 << 13  # values of a sample
_JPEG_QUALITY = 95  # OpenCV's, and so Caffe's
_SIGNATURES = {"jpg": b"\xff\xd8", "png": b"\x89PNG"}


class ReadOptions(NamedTuple):
    """The options that say how to read the sources."""

    labels: Path | None = None
    root: Path | None = None
    resize: list[int] | None = None
    color: str | None = None
    records: str | None = None


def open_samples(
    paths: Sequence[Path], how: ReadOptions, usual_color: str, *, encodes: bool = False
) -> SampleTable:
    """Raises InputError, which names an option where a job would have a key.

    Only for a caller that `encodes` does the order of raw records' channels mean anything.
    """
    given = {
        key: str(value) if isinstance(value, Path) else value for key, value in how._asdict().items() if value
    }
    for path in (*paths, *filter(None, (how.labels, how.root))):
        existing(path, folder=path != how.labels)
    if all(re.fullmatch(r"(data|test)_batch.*\.bin", path.name) for path in paths):
        if given:
            raise InputError(f"--{next(iter(given))} does not apply to CIFAR-10's batches; drop it")
        return _cifar(paths)
    if len(paths) > 1:
        raise InputError(
            "only CIFAR-10's batches can be given together; name one folder, list or file, and give a file "
            "of labels as --labels"
        )
    if paths[0].is_file() and paths[0].name.lower().endswith(SUFFIXES):
        raise InputError(f"{paths[0]} is one image; name a folder or a list of images")
    if (kind := kind_of(paths[0])) == "csv":
        raise InputError(
            f"{paths[0]} is not an idx, npy or HDF5 file, a list or folder of images, an LMDB or a kvfile"
        )
    raw = {"format": kind, "inputs" if kind in ("idx", "npy") else "path": str(paths[0]), **given}
    try:
        if kind in ("idx", "npy", "hdf5") and how.color:
            raise InputError("only image files are converted; drop it", key=("color",))
        source = validate(SourceSpec, ({"color": usual_color} if kind == "images" else {}) | raw)
        table = read_source(source, {key: Path(str(file)) for key, file in source.files.items()}, Known())
        if DATA not in table.fields:
            raise InputError(f"{paths[0]} has no data set named `data`")
        if how.color in ("rgb", "bgr") and not (encodes or is_decoded(table.fields[DATA])):
            raise InputError(
                f"{paths[0]} holds raw records, which are taken as they are; drop it", key=("color",)
            )
        if how.color == "rgb" and encodes and is_decoded(table.fields[DATA]):
            raise InputError(
                "image files have no order; drop it, and give the job `color: rgb`", key=("color",)
            )
        check_finite(
            SampleTable(table.fields, forms={name: plain_form(f) for name, f in table.fields.items()})
        )
    except InputError as error:
        option = next((part for part in error.key if part in given), None)
        problem = f"does not apply to {kind} data; drop it" if "another format" in str(error) else error
        raise InputError(f"--{option}: {problem}" if option else str(error)) from None
    shape = table.fields[DATA].shape
    if len(shape) == 3 and shape[2] in (3, 4) and shape[0] > 4:
        log.warning(
            "the samples of %s are taken to have %d channels; if they have %d, save "
            "array.transpose(0, 3, 1, 2)",
            paths[0],
            shape[0],
            shape[2],
        )
    return table


def _cifar(paths: Sequence[Path]) -> SampleTable:
    """Reads CIFAR-10's binary batches, in which a record is a label's byte and three planes."""
    size, parts = 1 + math.prod(_CIFAR_SHAPE), []
    for path in paths:
        with reading(path):
            if not 0 < (found := path.stat().st_size) <= _MAX_CIFAR_BYTES or found % size:
                raise InputError(
                    f"{path} has {found:,} bytes, which are not records of {size:,}; get it again"
                )
            parts.append(np.fromfile(path, np.uint8).reshape(-1, size))
    rows = np.concatenate(parts)
    images = rows[:, 1:].reshape(-1, *_CIFAR_SHAPE)
    return SampleTable({DATA: ArrayField(paths[0], images), LABEL: ArrayField(paths[0], rows[:, 0])})


def _each(field: Field, work: Callable[[int], T], seed: int | None, progress: Progress) -> Iterator[T]:
    """Yields the result of `work` for every row, in order or shuffled by `seed`."""
    order = BatchOrder(field.rows, _RUN, seed or 0, seed is not None)
    with ThreadPoolExecutor(cores()) as pool:
        for step in range(order.steps_per_epoch):
            rows = order.indices(step).tolist()
            yield from pool.map(work, rows) if field.size > _WORTH_A_THREAD else map(work, rows)
            progress(min((step + 1) * _RUN, field.rows), field.rows)


def entries(
    table: SampleTable, dialect: str, encode: str | None, seed: int | None, progress: Progress
) -> Iterator[tuple[bytes, bytes]]:
    """Yields keys and records, as Caffe's and SINGA's tools make them."""
    field, labels = table.fields[DATA], _labels(table)
    if dialect == "caffe" and len(field.shape) > 3:
        raise InputError(
            f"the samples of {field.path} have the shape {list(field.shape)}; a Datum has three axes"
        )
    if encode and (
        field.dtype != np.uint8 or len(field.shape) not in (2, 3) or (1, *field.shape)[-3] not in (1, 3)
    ):
        raise InputError(
            f"--encode needs images of 8 bits in 1 or 3 channels, and {field.path} has none; drop it"
        )

    def record(row: int) -> tuple[str, bytes]:
        name = f"_{field.name(row)}" if isinstance(field, Images) else ""
        if encode:
            return name, datum(_encoded(field, row, encode), labels[row])
        return name, (datum if dialect == "caffe" else singa_record)(field.sample(row), labels[row])

    digits = max(8, len(str(field.rows - 1)))
    for number, (name, value) in enumerate(_each(field, record, seed, progress)):
        yield f"{number:0{digits}}{name}".encode(errors="replace")[:256], value


def _labels(table: SampleTable) -> NDArray[Any]:
    if LABEL not in table.fields:
        return np.zeros(len(table), np.int32)
    field = table.fields[LABEL]
    if field.size != 1:
        raise InputError(f"{field.path} gives each sample {field.size} labels, and a record holds one")
    labels = field.take(np.arange(field.rows)).ravel().astype(np.float64)
    if (wrong := (labels != np.floor(labels)) | (np.abs(labels) >= 2**31)).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{field.place(row)}: a record's label is a whole number of 32 bits, not {labels[row]:g}"
        )
    return labels


def _encoded(field: Field, row: int, kind: str) -> bytes:
    from PIL import Image

    how = getattr(field, "how", None)
    if isinstance(field, Images) and not field.how.resize and field.index["shape"][row, 0] == field.shape[0]:
        with reading(path := Path(field.place(row))):
            if (content := path.read_bytes()).startswith(_SIGNATURES[kind]):
                return content  # Packing it again would only lose detail.
    sample = field.sample(row)
    planes = sample.reshape(-1, *sample.shape[-2:])[:: -1 if how and how.color == "bgr" else 1]
    image, file = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)), io.BytesIO()
    image.save(file, "JPEG" if kind == "jpg" else "PNG", quality=_JPEG_QUALITY)
    return file.getvalue()


def mean_of(field: Field, progress: Progress) -> NDArray[np.float64]:
    """Returns the mean sample, or the mean of each channel if the samples differ in size."""
    if not field.unlike:
        total = np.zeros(field.shape)
        for start, run in field.scan():
            total += run.sum(axis=0, dtype=np.float64).reshape(field.shape)
            progress(start + len(run), field.rows)
        return total / field.rows
    total, count = np.zeros(field.shape[0]), 0
    for sample in _each(field, field.sample, None, progress):
        total += sample.sum(axis=(1, 2), dtype=np.float64)
        count += sample[0].size
    return (total / count).reshape(-1, 1, 1)
