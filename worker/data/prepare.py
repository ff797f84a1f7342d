"""Turns a set's keys into the Form in which the engine gets each of its inputs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec, height_and_width
from pscluster.worker.data.fetch.files import blame
from pscluster.worker.data.samples.form import Form
from pscluster.worker.data.samples.table import Field

PREPARING_KEYS = ("shape", "mean", "std", "scale", "standardize", "crop", "mirror")


def preparing_keys(source: SourceSpec) -> list[str]:
    return [key for key in PREPARING_KEYS if getattr(source, key) != SourceSpec.model_fields[key].default]


def plain_form(field: Field, shape: tuple[int, ...] | None = None) -> Form:
    """Returns the form of a label or a further input, which reaches the net as it is."""
    return Form(shape or field.shape, np.int64 if field.dtype.kind in "iub" else np.float32)


def data_form(field: Field, source: SourceSpec, paths: Mapping[str, Path], *, training: bool) -> Form:
    """Returns the form of `data`. If the samples differ in size, it has the crop's shape and corner."""
    shape, crop = _shape(field, source), height_and_width(source.crop) if source.crop else None
    if crop:
        _check_crop(field, shape, crop)
    elif field.unlike:
        cure = "set `resize` or `crop`" if source.kind == "images" else "set `crop`, or make them alike"
        raise InputError(f"{field.unlike}; {cure}")
    mean, std = (_values(key, getattr(source, key), paths, field, shape) for key in ("mean", "std"))
    if std is not None and not std.all():
        raise InputError(
            f"value {int(np.abs(std).argmin())} is 0, and the inputs are divided by it; make it 1",
            key=("std",),
        )
    gain = None if std is None and source.scale == 1 else source.scale / (np.ones(1) if std is None else std)
    keys = len(shape) == 1 and field.dtype.kind in "iu" and set(preparing_keys(source)) <= {"shape"}
    form = Form(
        (shape[0], *crop) if crop and field.unlike else shape,
        np.uint8 if field.dtype == np.uint8 else np.int64 if keys else np.float32,
        crop=None if field.unlike else crop,
        corner=source.corner or ("random" if training and crop else "centre"),
        mirror=bool(source.mirror),
    )
    return with_arithmetic(form, mean, gain)


def with_arithmetic(form: Form, mean: NDArray[Any] | None, gain: NDArray[Any] | None) -> Form:
    def narrow(key: str, values: NDArray[Any] | None) -> NDArray[np.float32] | None:
        if values is None:
            return None
        if np.abs(values).max() > np.finfo(np.float32).max:
            raise InputError("this makes the inputs too large for float32; correct it", key=(key,))
        flat = values.astype(np.float32).ravel()
        # Devices know of channels only in images.
        return flat if flat.size == 1 or len(form.stored) == 3 else form.spread(flat).ravel().copy()

    return replace(form, mean=narrow("mean", mean), gain=narrow("scale", gain))


def for_testing(form: Form) -> Form:
    """Returns a training set's form without its randomness."""
    return replace(form, mirror=False, corner="centre" if form.corner == "random" else form.corner)


def same_layout(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Tells whether two shapes order their values alike.

    Equal sizes are not enough, since an image's channels could be last. A flat sample suits any shape.
    """
    sides = [[side for side in shape if side > 1] for shape in (one, other)]
    return math.prod(one) == math.prod(other) and (sides[0] == sides[1] or min(map(len, sides)) <= 1)


def _shape(field: Field, source: SourceSpec) -> tuple[int, ...]:
    if source.shape and field.unlike:
        raise InputError(f"{field.unlike}; remove this key, or set `resize`", key=("shape",))
    if source.shape and math.prod(source.shape) != field.size:
        raise InputError(
            f"the shape {source.shape} holds {math.prod(source.shape)} values, and a sample of "
            f"{field.path} has {field.size}; give the shape of one sample",
            key=("shape",),
        )
    shape = tuple(source.shape or field.shape)
    if not (source.crop or source.mirror):
        return shape
    if len(shape) not in (2, 3):
        raise InputError(
            f"this is for images, and the samples of {field.path} have the shape {list(shape)}; give them a "
            "`shape` of channels, height and width",
            key=("crop" if source.crop else "mirror",),
        )
    return (1, *shape)[-3:]


def _check_crop(field: Field, shape: tuple[int, ...], crop: tuple[int, int]) -> None:
    for axis, word in ((1, "high"), (2, "wide")):
        if crop[axis - 1] > shape[axis]:
            what = field.place(field.smallest(axis)) if field.unlike else f"a sample of {field.path}"
            raise InputError(
                f"the crop is {crop[axis - 1]} {word}, and {what} is only {shape[axis]}; make the crop "
                "smaller, or the images larger",
                key=("crop",),
            )


def _values(
    key: str, given: object, paths: Mapping[str, Path], field: Field, shape: tuple[int, ...]
) -> NDArray[np.float64] | None:
    """Returns one value, one for each channel, or one for each of a sample's values."""
    if given is None:
        return None
    if key in paths:
        from pscluster.worker.data.formats.means import read_mean

        with blame(key):
            values = read_mean(paths[key]).astype(np.float64)
        what = f"{paths[key]} has the shape {list(values.shape)}"
    else:
        values = np.array(given, np.float64, ndmin=1)
        what = f"there are {values.size} values"
    if values.size in (1, shape[0]):
        return values.ravel()
    if field.unlike:
        raise InputError(
            f"{what}, and {field.unlike}; give one number for each channel, or set `resize`", key=(key,)
        )
    if not same_layout(values.shape, shape):
        raise InputError(
            f"{what}, and a sample of {field.path} has the shape {list(shape)}; give one value, {shape[0]} "
            "(one for each channel), or one for each value of a sample",
            key=(key,),
        )
    return values.ravel()
