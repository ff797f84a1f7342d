"""Opens samples to make predictions for, prepared as a job's test set is."""

import functools
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.data import READING_KEYS, DataSpec, SourceSpec
from pscluster.common.spec.document import plain_scalar
from pscluster.common.spec.validate import suggest, validate
from pscluster.worker.data.dataset import Dataset
from pscluster.worker.data.fetch.files import existing, locate
from pscluster.worker.data.formats.csv.columns import as_list
from pscluster.worker.data.formats.csv.layout import CsvLayout
from pscluster.worker.data.formats.csv.table import read_csv
from pscluster.worker.data.formats.images import Images, Listed, images_below, images_in_list
from pscluster.worker.data.formats.means import read_mean
from pscluster.worker.data.formats.pictures import SUFFIXES, Decoding, is_decoded
from pscluster.worker.data.formats.sniff import kind_of
from pscluster.worker.data.inspect import DataInfo, check_finite
from pscluster.worker.data.one_set import class_names, training_info
from pscluster.worker.data.prepare import same_layout
from pscluster.worker.data.samples.form import DATA, TEST, TRAIN, Input
from pscluster.worker.data.samples.label_checks import check_indexes
from pscluster.worker.data.samples.table import ArrayField, Known, SampleTable
from pscluster.worker.data.sources import prepared, read_source

log = logging.getLogger(__name__)

_PREPARATION = ("shape", "mean", "std", "scale", "crop", "corner", "color")
_AS_IN_THE_JOB = {
    "csv": ("label", "columns", "ignore", "categorical", "indexed"),
    "hdf5": ("datasets",),
    "lmdb": ("records", "resize", "antialias"),
    "kvfile": ("records", "resize", "antialias"),
    "text": ("window", "encoding"),
}
# A reader's message names a key of the job as its cure. Here an option stands in for that key.
_READING_KEY = re.compile(rf'`({"|".join(READING_KEYS)})(?:: "?([^`"]+)"?)?`')


class Unlabelled(NamedTuple):
    data: Dataset
    names: list[str]
    """The path of each image. It is empty for other samples."""
    decoded: bool
    """Whether they are image files, to which alone a choice of colours applies."""


def open_inputs(
    paths: Sequence[Path],
    wanted: Mapping[str, Input],
    data: DataSpec | None = None,
    info: DataInfo | None = None,
    *,
    mean: str | Path | float | list[float] | None = None,
    scale: float | None = None,
    color: str | None = None,
    root: Path | None = None,
    indexes: Mapping[str, int] | None = None,
    read: Sequence[str] = (),
) -> Unlabelled:
    """Opens one file of samples, or any number of images, folders of them and lists. Raises InputError.

    `wanted` has the inputs that the net reads. `mean`, `scale` and `color` replace those of `data`. A list's
    names start at `root`. `indexes` has the rows among which a layer looks an input up. `read` has a
    KEY=VALUE for each of READING_KEYS that the file needs.
    """
    info = training_info(data, info) if data else info
    given = {"mean": str(mean) if isinstance(mean, Path) else mean, "scale": scale, "color": color}
    like = _test_source(data).model_copy(update={k: v for k, v in given.items() if v is not None})
    if info and info.mean and (mean is not None or scale is not None):
        raise InputError("the job standardises its inputs, so a mean or a scale does not apply; drop it")
    if like.kind == "text" and (mean is not None or scale is not None):
        raise InputError("a text's characters reach the net as their numbers; drop the mean and the scale")
    try:
        return _open(paths, wanted, like, data, info, root, indexes or {}, read)
    except InputError as error:
        about = [part for part in error.key if part in (*_PREPARATION, "resize")]
        message = _READING_KEY.sub(lambda key: f"`--read {key[1]}={key[2] or '...'}`", str(error))
        raise InputError(f"{about[-1]}: {message}" if about else message) from None


def _reading(read: Sequence[str], kind: str, path: Path) -> dict[str, Any]:
    """Returns the keys that --read gives, checked as those of a job are."""
    allowed = {"csv": READING_KEYS, "text": ("encoding",)}.get(kind)
    given = {}
    for text in read:
        key, equals, value = text.partition("=")
        if not allowed:
            raise InputError(f"--read is for CSV and text, and {path} is neither; drop it")
        if not equals or key not in allowed:
            raise InputError(f"--read {text}: write KEY=VALUE; {suggest(key, allowed, 'keys')}")
        raw = {"format": kind, "path": "input", "window": 1 if kind == "text" else None}
        try:
            given[key] = getattr(validate(SourceSpec, raw | {key: plain_scalar(value)}), key)
        except InputError as error:
            raise InputError(f"--read {text}: {error}") from None
    return given


def _test_source(data: DataSpec | None) -> SourceSpec:
    if data is None:
        return SourceSpec.model_construct(format="npy")
    source = data.test or next(iter((data.tests or {}).values()), data.train)
    return source.model_copy(update={"corner": None if source.corner == "random" else source.corner})


def _open(
    paths: Sequence[Path],
    wanted: Mapping[str, Input],
    like: SourceSpec,
    data: DataSpec | None,
    info: DataInfo | None,
    root: Path | None,
    indexes: Mapping[str, int],
    read: Sequence[str],
) -> Unlabelled:
    kinds = [kind_of(existing(path, folder=True), like.kind) for path in paths]
    if len(paths) > 1 and set(kinds) != {"images"}:
        raise InputError(
            "only images can be given as several files; join the others, or predict each in turn"
        )
    kind, path = kinds[0], paths[0]
    if root and not (kind == "images" and any(map(_is_list, paths))):
        raise InputError("--root is for a list of images, and no input is one; drop it")
    keys = _PREPARATION + (_AS_IN_THE_JOB.get(kind, ()) if kind == like.kind else ())
    source = SourceSpec.model_construct(**{key: getattr(like, key) for key in keys}).model_copy(
        update={"format": kind, **_reading(read, kind, path)}
    )
    means = DataSpec.model_construct(train=source, folder=data.folder if data else None)
    files = {str(key[-1]): file for key, file in locate(means, TRAIN).items()}
    shape, known = wanted[DATA].shape if DATA in wanted else (), info.known if info else Known()
    mean_shape = read_mean(files["mean"]).shape[-3:] if "mean" in files else ()
    names = []
    if source.color and len(shape) == 3 and shape[0] != 3:  # An order of colours says nothing about this net.
        source = source.model_copy(update={"color": "gray" if shape[0] == 1 else None})
    if kind == "images":
        how = _decoding(like, shape, mean_shape, info)
        images = Images(path, Path(), lambda _: _images(paths, root), how, cached=False)
        table, names = SampleTable({DATA: images}), [images.name(row) for row in range(images.rows)]
    elif kind == "csv":
        uncropped = _stored_shape(info) if source.crop else ()
        size = math.prod(source.shape or uncropped or shape) if shape else 0
        table = read_csv(path, source, known, functools.partial(_without_labels, path, known, size))
        if DATA in table.fields and shape and (found := table.fields[DATA].size) != size:
            raise InputError(
                f"{path} gives {found:,} columns of inputs, and the model takes {size:,}; give it "
                "the columns of the training set, with or without the label"
            )
    else:
        key = "inputs" if kind in ("idx", "npy") else "path"
        if kind == "text" and data:
            known = Known(class_names(data, info))
        table = read_source(source.model_copy(update={key: str(path)}), {key: path}, known)
    if lacking := [name for name in wanted if name not in table.fields]:
        raise InputError(f"the model reads `{lacking[0]}`, and {path} gives only {', '.join(table.fields)}")
    table = SampleTable({name: table.fields[name] for name in wanted})
    if shape:
        source = _fitted(source, table, shape, mean_shape)
    table = prepared(table, source, files, (), training=False)
    for name, form in table.forms.items():
        if not same_layout(form.input.shape, wanted[name].shape):
            raise InputError(
                f"the samples of {path} have the shape {list(form.input.shape)}, and the model takes "
                f"{list(wanted[name].shape)}; the first axis counts samples, and images have their channels "
                "first"
            )
    check_finite(table)
    for name, rows in indexes.items():
        check_indexes(table, name, rows, trained=True)
    return Unlabelled(Dataset(table, source, info), names, any(map(is_decoded, table.fields.values())))


def _is_list(path: Path) -> bool:
    return not (path.is_dir() or path.name.lower().endswith(SUFFIXES))


def _images(paths: Sequence[Path], root: Path | None) -> Iterator[Listed]:
    for path in paths:
        if _is_list(path):
            base = root or path.parent
            yield from (one._replace(name=str(base / one.name)) for one in images_in_list(path, base))
        elif path.is_dir():
            yield from images_below(Path(), str(path))
        else:
            yield Listed(str(path), None, path.stat())


def _stored_shape(info: DataInfo | None) -> tuple[int, ...]:
    table = info.tables.get(TEST, info.tables[TRAIN]) if info else None
    return table.sample_shape if table and not table.varied else ()


def _decoding(
    like: SourceSpec, shape: tuple[int, ...], mean_shape: tuple[int, ...], info: DataInfo | None
) -> Decoding:
    """Gives images the size that the job's test images had before their crop, if that is known."""
    uncropped = info and info.tables.get(TEST, info.tables[TRAIN]).varied
    shapes = (tuple(like.shape or ()), _stored_shape(info), mean_shape, shape)
    stored = next(((1, *own)[-3:] for own in shapes if len(own) in (2, 3) and math.prod(own[-2:]) > 1), ())
    if not stored or stored[0] not in (1, 3):
        raise InputError(
            f"the model takes samples of the shape {list(shape)}, which are not images; use .npy"
        )
    how = Decoding.of(like, "gray" if stored[0] == 1 else "bgr" if like.kind == "lmdb" else "rgb")
    how = how._replace(color="gray") if stored[0] == 1 else how
    if how.resize or uncropped or (like.kind == "images" and like.crop and not info and len(mean_shape) < 2):
        return how
    return how._replace(resize=(stored[1], stored[2]))


def _fitted(
    source: SourceSpec, table: SampleTable, shape: tuple[int, ...], mean_shape: tuple[int, ...]
) -> SourceSpec:
    """Takes a lone sample as a set of one, and gives flat samples their shape. It may change `table`."""
    field = table.fields[DATA]
    # A net that comes without its data's keys, and with a larger mean, was trained on crops.
    larger = len(shape) == len(mean_shape) == 3 and min(mean_shape[1:]) > 1 and mean_shape[1:] != shape[1:]
    if larger and not source.crop:
        source = source.model_copy(update={"crop": list(shape[1:])})
    stored = tuple(source.shape or (shape if not source.crop else mean_shape if len(mean_shape) == 3 else ()))
    if stored and isinstance(field, ArrayField) and _is_one_sample(field.values.shape, stored):
        field = table.fields[DATA] = ArrayField(field.path, field.values[None])
    fits = stored and not field.unlike and same_layout(field.shape, stored)
    return source.model_copy(update={"shape": list(stored)}) if fits else source


def _is_one_sample(array: tuple[int, ...], sample: tuple[int, ...]) -> bool:
    """Returns whether an array is a single sample without a batch axis.

    Two rows of 32 values are not one sample of 64, but two samples that lack half of their values.
    """
    sides = [[side for side in shape if side > 1] for shape in (array, sample)]
    return array[0] > 1 and (
        array == (math.prod(sample),) or (sides[0] == sides[1] and array[-1] == sample[-1])
    )


def _without_labels(path: Path, known: Known, size: int, source: SourceSpec, layout: CsvLayout) -> SourceSpec:
    """Returns the job's choice of columns, for a file whose label columns may be there, empty or absent."""
    width, labels = len(layout.positions), as_list(source.label)
    groups = {key: getattr(source, key) or {} for key in ("categorical", "indexed")}
    grouped = sum(len(as_list(columns)) for group in groups.values() for columns in group.values())
    by_name = bool(layout.header and known.columns)
    full = known.width or (
        width if source.columns else size + grouped + len(labels) + len(as_list(source.ignore))
    )
    named = any(isinstance(c, str) for c in (*labels, *as_list(source.columns), *as_list(source.ignore)))
    numbered_alike = not named and bool(labels) and width == full - len(labels)
    if width == size and not (grouped or by_name or numbered_alike or (not named and width == known.width)):
        if source.columns:
            order = ", ".join(map(str, as_list(source.columns)))
            log.warning("the columns of %s are taken to be, in this order: %s", path, order)
        return source.model_copy(update=dict.fromkeys(("label", "columns", "ignore")))
    if named and not layout.header and not grouped:
        names = ", ".join(known.columns[:20]) + (", ..." if len(known.columns) > 20 else "")
        raise InputError(
            f"{path} has {width:,} columns and no header; add the training set's header, or keep only the "
            f"model's {size:,} inputs{': ' if names else ''}{names}"
        )
    gone = [c % full for c in labels if isinstance(c, int)] if width == full - len(labels) else []
    header = {name.casefold() for name in layout.header or ()}

    def moved(columns: Any) -> list[int | str]:
        return [
            c % full - sum(g < c % full for g in gone) if gone and isinstance(c, int) else c
            for c in as_list(columns)
        ]

    unused = moved(source.ignore) + [c for c in labels if not (gone and isinstance(c, int))]
    update: dict[str, Any] = {
        "label": None,
        "columns": list(known.columns) if by_name else moved(source.columns) or None,
        "ignore": [c for c in unused if isinstance(c, int) or c.casefold() in header],
    }
    update |= {key: {name: moved(own) for name, own in group.items()} for key, group in groups.items()}
    return source.model_copy(update=update)
