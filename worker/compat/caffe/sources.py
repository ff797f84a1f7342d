"""Caffe's data layers and inputs: a set of the job's `data` section, and the shapes that it gives the net."""

import contextlib
import itertools
import os
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.spec.data import INHERITED_KEYS, DataSpec, set_key
from pscluster.common.spec.document import dotted
from pscluster.common.spec.validate import validate
from pscluster.worker.compat.caffe.builder import BadLayer, Builder, Value, translates, unless
from pscluster.worker.compat.caffe.reading import CaffeLayer
from pscluster.worker.data.samples.form import DATA, LABEL, TRAIN, Input
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.proto.text import Block, FileLine

_WELL_KNOWN = {"mnist": (1, 28, 28), "cifar": (3, 32, 32)}
_OLD_TRANSFORM = ("scale", "mean_file", "crop_size", "mirror")
_CLASS = Input((1,), integer=True)

Source = dict[str, Any]
Places = dict[str, FileLine]


def for_test(source: Source, train: Source) -> Source:
    """Returns a test set that inherits no key of the training set, as Caffe's data layers stand alone."""
    declined = {key: 1.0 if key == "scale" else None for key in train if key in INHERITED_KEYS}
    source = source | {key: value for key, value in declined.items() if key not in source}
    if extras := source.get("extra"):
        source["extra"] = {
            name: for_test(own, train.get("extra", {}).get(name, {})) for name, own in extras.items()
        }
    return source


@dataclass
class DataLayers:
    """Translates one net's data layers for `CaffeNet`, and owns what they say of its inputs and its files."""

    net: Builder
    seed: int
    shuffle: bool = False
    source: Source = field(default_factory=dict)
    places: dict[tuple[str, ...], FileLine] = field(default_factory=dict)
    inputs: dict[str, Input | None] = field(default_factory=dict)
    unfed: list[tuple[FileLine, str]] = field(default_factory=list)
    """The reasons why its data cannot be trained on. They do not count if an override names other files."""
    seen: Shape | None = None
    """The shape of `data`, if it comes from the first record of an image set that is here."""
    stated: bool = False
    """Whether it has an input that only a program could fill."""
    _dummy: bool = False
    """Whether a DummyData layer stands for an input."""

    def legacy_inputs(self, block: Block) -> list[Value]:
        dims = block.input_dim
        if bool(dims) == bool(block.input_shape) or (dims and len(dims) != 4 * len(block.input)):
            raise BadLayer("give each `input` one input_shape, or four input_dims")
        fours = [dims[at : at + 4] for at in range(0, len(dims), 4)]
        return self._state(block.place("input"), block.input, fours or [own.dim for own in block.input_shape])

    @translates("Input", "input_param", bottoms=0)
    def _input(self, layer: CaffeLayer, block: Block, _: list[Value]) -> list[Value]:
        return self._state(layer.place, layer.tops, [shape.dim for shape in block.shape])

    @translates("MemoryData", "memory_data_param", bottoms=0)
    def _memory_data(self, layer: CaffeLayer, block: Block, _: list[Value]) -> list[Value]:
        shapes = [[block.batch_size, block.channels, block.height, block.width], [block.batch_size]]
        return self._state(layer.place, layer.tops, shapes[: len(layer.tops)])

    @translates("DummyData", "dummy_data_param", bottoms=0)
    def _dummy_data(self, layer: CaffeLayer, block: Block, _: list[Value]) -> list[Value]:
        """Beside real inputs it gives constants, as when a residual net pads its channels."""
        block.ignore("data_filler")
        count, legacy = len(layer.tops), (block.num, block.channels, block.height, block.width)
        axes = (own * count if len(own) == 1 else own for own in legacy)
        shapes = [shape.dim for shape in block.shape] or list(zip(*axes, strict=False))
        if not self.inputs or self._dummy or any(filler.type != "constant" for filler in block.data_filler):
            self._dummy = True
            return self._state(layer.place, layer.tops, shapes)
        values = [filler.value for filler in block.data_filler] or [0.0]
        if not {len(shapes), len(values)} <= {1, count} or not all(shapes):
            raise BadLayer("give one shape and one filler for each top, or one for all")
        any_input, made = Value(next(iter(self.inputs)), (1,)), []
        for top, (batch, *shape), value in zip(layer.tops, shapes * count, values * count, strict=False):
            self.net.take_batch(batch, layer.place)
            own = self.net.add(
                layer, "constant", [any_input], name=top, shape=shape or [1], value=value or None
            )
            made.append(own._replace(shape=tuple(shape)))
        return made

    @translates("Data", "data_param", bottoms=0)
    def _data(self, layer: CaffeLayer, block: Block, _: list[Value]) -> list[Value]:
        net, colors = self.net, layer.block.transform_param
        block.ignore("prefetch", "rand_skip")
        if colors.force_color and colors.force_gray:
            raise BadLayer("give force_color or force_gray, not both", colors.place("force_gray"))
        source = _source(net, "lmdb", block)
        if colors.force_gray or colors.force_color or block.force_encoded_color:
            colored = source | {"color": "gray" if colors.force_gray else "bgr"}
            name = "".join(layer.tops[:1]) if self.source else DATA
            if _glance(net, colored, name) or not _glance(net, source, name):
                source = colored
            else:
                text = "force_gray and force_color apply only to JPEG and PNG records, as in Caffe"
                net.draft.notice(colors.place(), text)
        if block.backend != "LMDB" and not os.path.isfile(f"{source['path']}/data.mdb"):
            problem = f"layer {layer.name}: LevelDB, the default backend, is not supported"
            cure = "make an LMDB with `ps-data lmdb`, and set `backend: LMDB`"
            self.unfed.append((block.place("backend"), f"{problem}; {cure}"))
        return self._images(layer, block, source)

    @translates("ImageData", "image_data_param", bottoms=0)
    def _image_data(self, layer: CaffeLayer, block: Block, _: list[Value]) -> list[Value]:
        source = _source(self.net, "images", block) | {"color": "bgr" if block.is_color else "gray"}
        if bool(block.new_height) != bool(block.new_width):
            raise BadLayer("give both new_height and new_width, or neither", block.place())
        if block.new_height:
            source["resize"] = [block.new_height, block.new_width]
        if block.rand_skip and not self.source:
            source["start"] = random.Random(self.seed).randrange(block.rand_skip)
        self.shuffle |= block.shuffle
        return self._images(layer, block, source)

    @translates("HDF5Data", "hdf5_data_param", bottoms=0)
    def _hdf5_data(self, layer: CaffeLayer, block: Block, _: list[Value]) -> list[Value]:
        if layer.block.has("transform_param"):
            place = layer.block.place("transform_param")
            raise BadLayer("HDF5Data is not transformed; remove this block", place)
        source = _source(self.net, "hdf5", block)
        names = self._names(layer.tops, labelled=len(layer.tops) == 2)
        self.shuffle |= block.shuffle
        whole = source | {"datasets": dict(zip(names, layer.tops, strict=True))}
        if self.source:
            for name, top in zip(names, layer.tops, strict=True):
                self._join(layer, block, name, source | {"datasets": {DATA: top}}, {})
        else:
            self._join(layer, block, DATA, whole, {})
        found = _glance(self.net, whole, names[0])
        if (shape := self.net.draft.wish.shape) and DATA in names:
            found[DATA] = Input(shape)  # The loss tells the shape of absent labels.
        return self._give(names, [found.get(name) for name in names])

    def _images(self, layer: CaffeLayer, block: Block, source: Source) -> list[Value]:
        """Translates a layer that gives an image, and perhaps its label."""
        net, wish, count = self.net, self.net.draft.wish, len(layer.tops)
        if not 1 <= count <= 2:
            raise BadLayer("it has the top for its data, and perhaps one for labels")
        transform, places = _transform(net, layer, block)
        source = source | transform
        if self.source:
            (first,) = self._names(layer.tops[:1])
            names = [first, net.free(f"{first}_label")][:count]
        else:
            names = self._names(layer.tops) if self.inputs else [DATA, LABEL][:count]
        self._join(layer, block, names[0], source, places)
        found = _glance(net, source, names[0]).get(DATA)
        if found and names[0] == DATA:
            self.seen = found.shape
        if names[0] == DATA and wish.shape:
            found = Input(_cropped(wish.shape, source))
        elif not (found or wish.training):
            found = _guess(net, source)
        return self._give(names, [found, _CLASS][:count])

    def _state(self, place: FileLine, tops: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[Value]:
        """Adds inputs that have a shape and no files, which in Caffe a program would fill."""
        if len(shapes) not in (1, len(tops)):
            raise BadLayer("give one shape for each top, or one for all")
        names, inputs, wished = self._names(tops), [], self.net.draft.wish.shape
        for name, shape in zip(names, itertools.cycle(shapes)):
            if min(shape, default=0) < 1 or len(shape) > 9:
                shown = describe(tuple(shape[:10]))
                raise BadLayer(f"the shape {shown} needs 1 to 9 sizes of 1 or more, the batch first")
            self.net.take_batch(shape[0], place)
            own = wished if name == DATA and wished else tuple(shape[1:])
            inputs.append(Input(own) if own else _CLASS)
        self.stated = True
        cure = "use a Data, ImageData or HDF5Data layer, or name the files with --set data.train={...}"
        self.unfed.append((place, f"nothing fills the input {tops[0]} in training; {cure}"))
        return self._give(names, inputs)

    def _names(self, tops: Sequence[str], *, labelled: bool = False) -> list[str]:
        """Returns an input's name for each top.

        The net's first blob is `data`, unless another has that name. With `labelled`, the next is `label`.
        """
        if not tops:
            raise BadLayer("a data layer needs a top")
        rest, chosen = [top for top in tops if top not in (DATA, LABEL)], {}
        for name in (name for name in (DATA, LABEL) if name not in self.inputs):
            if name in tops:
                chosen[name] = name
            elif rest and not self.inputs and (name == DATA or labelled):
                chosen[rest.pop(0)] = name
        return [chosen.get(top) or self.net.free(re.sub(r"[.\s]", "_", top)) for top in tops]

    def _give(self, names: Sequence[str], inputs: Sequence[Input | None]) -> list[Value]:
        pairs = list(zip(names, inputs, strict=True))
        self.inputs.update(pairs)
        return [Value(name, () if own is _CLASS else own and own.shape) for name, own in pairs]

    def _join(self, layer: CaffeLayer, block: Block, name: str, source: Source, places: Places) -> None:
        """Makes the first source the set's own, and each later one an `extra` of that name."""
        key = ("extra", name) if self.source else ()
        if self.source:
            self.source.setdefault("extra", {})[name] = source
        else:
            self.source = dict(source)
        self.places |= {key: layer.place, (*key, "path"): block.place("source")}
        self.places |= {(*key, inner): place for inner, place in places.items()}


def _source(net: Builder, kind: str, block: Block) -> Source:
    """Returns the keys that name a layer's files. A list's names start where its own path did, by default."""
    given, place = block.source, block.place("source")
    if not given:
        raise BadLayer("it needs a source", block.place())
    net.take_batch(block.batch_size, block.place("batch_size"))
    path = net.draft.find(given, place)
    source = {"format": kind, "path": path}
    if root := block.get("root_folder"):
        source["root"] = net.draft.find(root, place)
    elif kind != "lmdb":
        above = path.removesuffix(os.path.normpath(given)) if path != given and ".." not in given else ""
        source["root"] = above or "."
    return source


def _transform(net: Builder, layer: CaffeLayer, block: Block) -> tuple[Source, Places]:
    """Returns the keys that prepare the samples, and their places. Old files have some in the data block."""
    own = layer.block.transform_param
    holder = {key: block if block.has(key) else own for key in _OLD_TRANSFORM}
    scale, file, crop, mirror = (getattr(holder[key], key) for key in _OLD_TRANSFORM)
    if (values := own.mean_value) and file:
        raise BadLayer("give a mean_file or mean_values, not both", own.place("mean_value"))
    places = {"crop": holder["crop_size"].place("crop_size"), "scale": holder["scale"].place("scale")}
    places["mean"] = own.place("mean_value") if values else holder["mean_file"].place("mean_file")
    mean = net.draft.find(file, places["mean"]) if file else values[0] if len(values) == 1 else values or None
    source = {"mean": mean, "scale": unless(scale, 1), "crop": crop or None, "mirror": mirror or None}
    if crop and net.is_training(layer) != (net.phase == TRAIN):
        source["corner"] = "random" if net.is_training(layer) else "centre"
    return {key: value for key, value in source.items() if value is not None}, places


def _glance(net: Builder, source: Source, name: str) -> dict[str, Input]:
    """Returns the inputs that a source's files give, from a quick look.

    The result is empty if the files are absent, or if an override may change what they give.
    """
    from pscluster.worker.data.one_set import glance

    own = dotted(("data", *set_key(net.phase)))
    if name not in (DATA, *source.get("datasets", ())):
        own += f".extra.{name}"
    for key, _, value in (text.partition("=") for text in net.draft.wish.overrides):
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


def _guess(net: Builder, source: Source) -> Input | None:
    """Guesses a sample's shape for a model whose data is absent."""
    from pscluster.worker.data.formats.means import read_mean

    mean, size = source.get("mean"), [source["crop"]] * 2 if "crop" in source else source.get("resize")
    with contextlib.suppress(InputError):
        if isinstance(mean, str) and os.path.isfile(mean) and (shape := read_mean(Path(mean)).shape[-3:])[2:]:
            return Input(_cropped(shape, source))
    channels = len(mean) if isinstance(mean, list) else {"gray": 1, "bgr": 3}.get(source.get("color", ""))
    if channels and size:
        return Input((channels, *size))
    name = Path(source["path"]).name.lower()
    usual = next((own for word, own in _WELL_KNOWN.items() if word in name), None)
    if guess := (usual[0] if usual else 3, *size) if size else usual:
        text = f"the data is not here, so a sample is taken to be {describe(guess)}; --shape sets it"
        net.draft.notice(None, text)
    return Input(guess) if guess else None
