"""Caffe's data layers and inputs: a set of the job's `data` section, and the shapes that it gives the net."""

import contextlib
import os
import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.spec.data import INHERITED_KEYS, DataSpec, set_key
from pscluster.common.spec.document import dotted
from pscluster.common.spec.validate import validate
from pscluster.worker.compat.caffe.builder import BadLayer, Builder, Value, translates
from pscluster.worker.compat.caffe.reading import CaffeLayer
from pscluster.worker.data.samples.form import DATA, LABEL, TRAIN, Input
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.proto.text import Block, FileLine

_WELL_KNOWN = {"mnist": (1, 28, 28), "cifar": (3, 32, 32)}
_OLD_TRANSFORM = ("scale", "mean_file", "crop_size", "mirror")
_CLASS = Input((1,), integer=True)

Source = dict[str, Any]


def for_test(source: Source, train: Source) -> Source:
    """Returns a test set that inherits no key of the training set, as Caffe's data layers stand alone."""
    declined = {key: 1.0 if key == "scale" else None for key in train if key in INHERITED_KEYS}
    source = source | {key: value for key, value in declined.items() if key not in source}
    if extras := source.get("extra"):
        source["extra"] = {
            name: for_test(own, train.get("extra", {}).get(name, {})) for name, own in extras.items()
        }
    return source


def _take_batch(net: Builder, batch: int, place: FileLine) -> None:
    if batch < 1:
        raise BadLayer("the batch must be 1 or more", place)
    if net.batch not in (0, batch):
        raise BadLayer(f"its batch is {batch}, and an earlier input's is {net.batch}; make them equal", place)
    net.batch = batch
    net.source_places.setdefault(("batch",), place)


def _input_names(net: Builder, tops: Sequence[str], *, labelled: bool = False) -> list[str]:
    """Returns an input's name for each top.

    The net's first blob is `data`, unless another has that name. With `labelled`, the next is `label`.
    """
    if not tops:
        raise BadLayer("a data layer needs a top")
    rest, chosen = [top for top in tops if top not in (DATA, LABEL)], {}
    for name in (name for name in (DATA, LABEL) if name not in net.inputs):
        if name in tops:
            chosen[name] = name
        elif rest and not net.inputs and (name == DATA or labelled):
            chosen[rest.pop(0)] = name
    return [chosen.get(top) or net.free(re.sub(r"[.\s]", "_", top)) for top in tops]


def _give(net: Builder, names: Sequence[str], inputs: Sequence[Input | None]) -> list[Value]:
    net.inputs |= zip(names, inputs, strict=True)
    return [
        Value(name, () if own is _CLASS else own and own.shape)
        for name, own in zip(names, inputs, strict=True)
    ]


def _stated(
    net: Builder, place: FileLine, tops: Sequence[str], shapes: Sequence[Sequence[int]]
) -> list[Value]:
    """Adds inputs that have a shape and no files, which in Caffe a program would fill."""
    if len(shapes) not in (1, len(tops)):
        raise BadLayer("give one shape for each top, or one for all")
    names, inputs = _input_names(net, tops), []
    for name, shape in zip(names, list(shapes) * (len(tops) // len(shapes)), strict=True):
        if min(shape, default=0) < 1 or len(shape) > 9:
            raise BadLayer(
                f"the shape {describe(tuple(shape[:10]))} needs 1 to 9 sizes of 1 or more, the batch first"
            )
        _take_batch(net, shape[0], place)
        own = net.wish.shape if name == DATA and net.wish.shape else tuple(shape[1:])
        inputs.append(Input(own) if own else _CLASS)
    net.stated = True
    cure = "use a Data, ImageData or HDF5Data layer, or name the files with --set data.train={...}"
    net.unfed.append((place, f"nothing fills the input {tops[0]} in training; {cure}"))
    return _give(net, names, inputs)


def legacy_inputs(net: Builder, block: Block) -> list[Value]:
    dims = block.input_dim
    if bool(dims) == bool(block.input_shape) or (dims and len(dims) != 4 * len(block.input)):
        raise BadLayer("give each `input` one input_shape, or four input_dims")
    shapes = [shape.dim for shape in block.input_shape] or [
        dims[at : at + 4] for at in range(0, len(dims), 4)
    ]
    return _stated(net, block.place("input"), block.input, shapes)


@translates("Input", bottoms=0)
def _input(net: Builder, layer: CaffeLayer, _: list[Value]) -> list[Value]:
    return _stated(net, layer.place, layer.tops, [shape.dim for shape in layer.block.input_param.shape])


@translates("DummyData", bottoms=0)
def _dummy_data(net: Builder, layer: CaffeLayer, _: list[Value]) -> list[Value]:
    block, count = layer.block.dummy_data_param, len(layer.tops)
    block.ignore("data_filler")
    axes = (
        own * count if len(own) == 1 else own
        for own in (block.num, block.channels, block.height, block.width)
    )
    shapes = [shape.dim for shape in block.shape] or list(zip(*axes, strict=False))
    fillers = block.data_filler
    if net.inputs and not net.dummy and all(filler.type == "constant" for filler in fillers):
        return _constants(net, layer, shapes, [filler.value for filler in fillers] or [0.0])
    net.dummy = True
    return _stated(net, layer.place, layer.tops, shapes)


def _constants(
    net: Builder, layer: CaffeLayer, shapes: Sequence[Sequence[int]], values: list[float]
) -> list[Value]:
    """Translates a DummyData layer beside real inputs, as when a residual net pads its channels."""
    count, made = len(layer.tops), []
    if not {len(shapes), len(values)} <= {1, count} or not all(shapes):
        raise BadLayer("give one shape and one filler for each top, or one for all")
    any_input = Value(next(iter(net.inputs)), (1,))
    for top, shape, value in zip(layer.tops, [*shapes] * count, values * count, strict=False):
        _take_batch(net, shape[0], layer.place)
        own = net.add(
            layer, "constant", [any_input], name=top, shape=list(shape[1:]) or [1], value=value or None
        )
        made.append(own._replace(shape=tuple(shape[1:])))
    return made


@translates("MemoryData", bottoms=0)
def _memory_data(net: Builder, layer: CaffeLayer, _: list[Value]) -> list[Value]:
    block = layer.block.memory_data_param
    shapes = [[block.batch_size, block.channels, block.height, block.width], [block.batch_size]]
    return _stated(net, layer.place, layer.tops, shapes[: len(layer.tops)])


def _transform(net: Builder, layer: CaffeLayer, block: Block) -> tuple[Source, dict[str, FileLine]]:
    """Returns the keys that prepare the samples, and their places. Old files have some in the data block."""
    own = layer.block.transform_param
    holder = {key: block if block.has(key) else own for key in _OLD_TRANSFORM}
    scale, file, crop, mirror = (getattr(holder[key], key) for key in _OLD_TRANSFORM)
    values, places = (
        own.mean_value,
        {"crop": holder["crop_size"].place("crop_size"), "scale": holder["scale"].place("scale")},
    )
    if file and values:
        raise BadLayer("give a mean_file or mean_values, not both", own.place("mean_value"))
    places["mean"] = own.place("mean_value") if values else holder["mean_file"].place("mean_file")
    mean = net.draft.find(file, places["mean"]) if file else values[0] if len(values) == 1 else values or None
    source = {
        "mean": mean,
        "scale": None if scale == 1 else scale,
        "crop": crop or None,
        "mirror": mirror or None,
    }
    if crop and net.is_training(layer) != (net.phase == TRAIN):
        source["corner"] = "random" if net.is_training(layer) else "centre"
    return {key: value for key, value in source.items() if value is not None}, places


def _found_root(net: Builder, listing: str, root: str, place: FileLine) -> str:
    """Returns the folder that a list's names start from.

    By default it is the one that the list's path did.
    """
    if root:
        return net.draft.find(root, place)
    found = net.draft.find(listing, place)
    return (
        found.removesuffix(os.path.normpath(listing)) or "."
        if found != listing and ".." not in listing
        else "."
    )


@translates("Data", bottoms=0)
def _data(net: Builder, layer: CaffeLayer, _: list[Value]) -> list[Value]:
    block, colors = layer.block.data_param, layer.block.transform_param
    block.ignore("prefetch", "rand_skip")
    source: Source = {"format": "lmdb"}
    if colors.force_color and colors.force_gray:
        raise BadLayer("give force_color or force_gray, not both", colors.place("force_gray"))
    if colors.force_gray or colors.force_color or block.force_encoded_color:
        source["color"] = "gray" if colors.force_gray else "bgr"
    path = net.draft.find(block.source, block.place("source"))
    stored: Source = {"format": "lmdb", "path": path}
    name = DATA if net.source is None else "".join(layer.tops[:1])
    if "color" in source and not _glance(net, source | stored, name) and _glance(net, stored, name):
        text = "force_gray and force_color apply only to JPEG and PNG records, as in Caffe"
        net.draft.notice(text, colors.place())
        del source["color"]
    if block.backend != "LMDB" and not os.path.isfile(f"{path}/data.mdb"):
        problem = "LevelDB, the default backend, is not supported; make an LMDB with `ps-data lmdb`"
        net.unfed.append((block.place("backend"), f"layer {layer.name}: {problem}, and set `backend: LMDB`"))
    return _images(net, layer, block, source)


@translates("ImageData", bottoms=0)
def _image_data(net: Builder, layer: CaffeLayer, _: list[Value]) -> list[Value]:
    block = layer.block.image_data_param
    root = _found_root(net, block.source, block.root_folder, block.place("source"))
    source: Source = {"format": "images", "root": root, "color": "bgr" if block.is_color else "gray"}
    if bool(block.new_height) != bool(block.new_width):
        raise BadLayer("give both new_height and new_width, or neither", block.place())
    if block.new_height:
        source["resize"] = [block.new_height, block.new_width]
    if block.rand_skip and net.source is None:
        source["start"] = random.Random(net.seed).randrange(block.rand_skip)
    net.shuffle |= block.shuffle
    return _images(net, layer, block, source)


def _images(net: Builder, layer: CaffeLayer, block: Block, source: Source) -> list[Value]:
    """Translates a layer that gives an image, and perhaps its label."""
    if not 1 <= len(layer.tops) <= 2:
        raise BadLayer("it has the top for its data, and perhaps one for labels")
    transform, places = _transform(net, layer, block)
    source = _opened(net, block, source) | transform
    if net.source is None:
        names = [DATA, LABEL][: len(layer.tops)] if not net.inputs else _input_names(net, layer.tops)
    else:
        first = _input_names(net, layer.tops[:1])[0]
        names = [first, net.free(f"{first}_label")][: len(layer.tops)]
    _join(net, names[0], source, places | {"path": block.place("source"), "": layer.place})
    found = _glance(net, source, names[0]).get(DATA)
    if found and names[0] == DATA:
        net.seen = found.shape
    if names[0] == DATA and net.wish.shape:
        found = Input(_cropped(net.wish.shape, source))
    elif not (found or net.wish.training):
        found = _guess(net, source, block.place("source"))
    return _give(net, names, [found, _CLASS][: len(names)])


@translates("HDF5Data", bottoms=0)
def _hdf5_data(net: Builder, layer: CaffeLayer, _: list[Value]) -> list[Value]:
    block = layer.block.hdf5_data_param
    if layer.block.has("transform_param"):
        raise BadLayer("HDF5Data is not transformed; remove this block", layer.block.place("transform_param"))
    source = _opened(
        net, block, {"format": "hdf5", "root": _found_root(net, block.source, "", block.place("source"))}
    )
    names = _input_names(net, layer.tops, labelled=len(layer.tops) == 2)
    places = {"path": block.place("source"), "": layer.place}
    net.shuffle |= block.shuffle
    whole = source | {"datasets": dict(zip(names, layer.tops, strict=True))}
    if net.source is None:
        _join(net, DATA, whole, places)
    else:
        for name, top in zip(names, layer.tops, strict=True):
            _join(net, name, source | {"datasets": {DATA: top}}, places)
    found = _glance(net, whole, names[0])
    if net.wish.shape and DATA in names:
        found = found | {DATA: Input(net.wish.shape)}  # The loss tells the shape of absent labels.
    return _give(net, names, [found.get(name) for name in names])


def _opened(net: Builder, block: Block, source: Source) -> Source:
    if not block.source:
        raise BadLayer("it needs a source", block.place())
    _take_batch(net, block.batch_size, block.place("batch_size"))
    return {"format": source["format"], "path": net.draft.find(block.source, block.place("source"))} | source


def _join(net: Builder, name: str, source: Source, places: Mapping[str, FileLine]) -> None:
    key = () if net.source is None else ("extra", name)
    if net.source is None:
        net.source = dict(source)
    else:
        net.source.setdefault("extra", {})[name] = source
    net.source_places |= {(*key, inner) if inner else key: place for inner, place in places.items()}


def _glance(net: Builder, source: Source, name: str) -> dict[str, Input]:
    """Returns the inputs that a source's files give, from a quick look.

    The result is empty if the files are absent, or if an override may change what they give.
    """
    from pscluster.worker.data.one_set import glance

    own = dotted(("data", *set_key(net.phase)))
    if name not in (DATA, *source.get("datasets", ())):
        own += f".extra.{name}"
    for key, _, value in (text.partition("=") for text in net.wish.overrides):
        if key.strip() in (f"{own}.path", f"{own}.root"):
            source = source | {key.strip().rpartition(".")[2]: os.path.expanduser(value.strip())}
        elif re.fullmatch(r"data(\.\w+)?|data\..*\.(crop|shape|resize|color|format|datasets.*)", key.strip()):
            return {}
    bare = {key: value for key, value in source.items() if key not in ("mean", "start")}
    with contextlib.suppress(InputError):
        forms = glance(validate(DataSpec, {TRAIN: bare}), TRAIN).forms
        return {key: form.input for key, form in forms.items()}
    return {}


def _cropped(shape: Shape, source: Source) -> Shape:
    return (shape[0], source["crop"], source["crop"]) if "crop" in source else shape


def _guess(net: Builder, source: Source, place: FileLine) -> Input | None:
    """Guesses a sample's shape for a model whose data is absent."""
    from pscluster.worker.data.formats.means import read_mean

    mean, size = source.get("mean"), [source["crop"]] * 2 if "crop" in source else source.get("resize")
    with contextlib.suppress(InputError):
        if isinstance(mean, str) and os.path.isfile(mean) and (shape := read_mean(Path(mean)).shape[-3:])[2:]:
            return Input(_cropped(shape, source))
    channels = len(mean) if isinstance(mean, list) else {"gray": 1, "bgr": 3}.get(source.get("color", ""))
    if channels and size:
        return Input((channels, *size))
    usual = next(
        (own for word, own in _WELL_KNOWN.items() if word in Path(source["path"]).name.lower()), None
    )
    if guess := (usual[0] if usual else 3, *size) if size else usual:
        net.draft.notice(
            f"the data is not here, so a sample is taken to be {describe(guess)}; --shape sets it"
        )
    return Input(guess) if guess else None
