"""A graph's tensors as the blobs of Caffe's layers, for reading and writing a .caffemodel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.common.stored.runfolder import write_whole
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.engine.graph.phases import Node, Structure
from pscluster.worker.proto import caffemodel
from pscluster.worker.proto.caffemodel import Blob

KEY = ("model", "weights")
_TYPES = {
    "conv": "Convolution",
    "deconv": "Deconvolution",
    "dense": "InnerProduct",
    "batch_norm": "BatchNorm",
    "scale": "Scale",
    "bias": "Bias",
    "prelu": "PReLU",
    "embedding": "Embed",
}


class BlobLayer(NamedTuple):
    """One of Caffe's layers that has blobs."""

    name: str
    type: str
    bottoms: Sequence[str]
    tensors: Sequence[int]
    shapes: Sequence[Shape]
    means: bool = False
    """Whether its tensors are running means. Caffe keeps sums, and their weight as a further blob."""

    @property
    def blob_shapes(self) -> list[Shape]:
        return [*self.shapes, (1,)] if self.means else list(self.shapes)


def holders(graph: Structure) -> list[BlobLayer]:
    """Returns the layers that have blobs: the training net's in order, then those that only a test has."""
    found: dict[str, BlobLayer] = {}
    for phase in graph.phases.values():
        for node in phase.nodes:
            for holder in _holders_of(node):
                found.setdefault(holder.name, holder)
    return list(found.values())


def _holders_of(node: Node) -> Iterator[BlobLayer]:
    if not node.tensors:
        return
    layer, options = node.layer, node.layer.options
    single = getattr(options, "shared", False) or getattr(options, "axes", None) == 0
    shapes = [() if single else tensor.spec.shape for tensor in layer.tensors]
    kind, affine = _TYPES.get(options.type, options.type), 0
    if kind == "BatchNorm":
        affine = sum(tensor.role in ("weight", "bias") for tensor in layer.tensors)
    means = kind == "BatchNorm" and options.running == "means"
    yield BlobLayer(layer.name, kind, node.inputs, node.tensors[affine:], shapes[affine:], means)
    if affine:
        yield BlobLayer(f"{layer.name}_scale", "Scale", [layer.name], node.tensors[:affine], shapes[:affine])


def match_caffemodel(path: str, graph: Structure) -> dict[str, Callable[[], Floats]]:
    """Returns a reader for each tensor that the file has. Raises InputError, or `Malformed`."""
    if caffemodel.is_state(path):
        cure = "name the .caffemodel beside it, or go on from it with ps-launch --snapshot"
        raise InputError(f"{path} is a solver's state, which holds no weights; {cure}", key=KEY)
    own = {holder.name: holder for holder in holders(graph)}
    saved = caffemodel.read_weights(path, own)
    if not saved:
        names = ", ".join(list(own)[:10]) or "none"
        problem = (
            f"{path} is not a file of weights, or has none of the model's layers that need some ({names})"
        )
        raise InputError(f"{problem}; Caffe's files match by layer name", key=KEY)
    readers: dict[str, Callable[[], Floats]] = {}
    misfits, sparse = [], caffemodel.is_hdf5(path)
    for name in (name for name in own if name in saved):
        holder, blobs = own[name], saved[name]
        shapes = holder.blob_shapes
        if sparse:  # There a shared blob is stored only with its first layer.
            blobs = [*blobs, *[None] * (len(shapes) - len(blobs))]
        tied = [graph.tensors[index].name in readers for index in holder.tensors]
        if holder.means:
            tied.append(False)
        if len(blobs) != len(shapes) or not all(
            blob.fits(shape) if blob else earlier
            for blob, shape, earlier in zip(blobs, shapes, tied, strict=True)
        ):
            there = ", ".join(describe(blob.shape) for blob in blobs if blob) or "no blobs"
            misfits.append(f"{name} has {there} there, and {', '.join(map(describe, shapes))} in the model")
            continue
        for index, blob in zip(holder.tensors, blobs, strict=False):
            if blob:
                tensor = graph.tensors[index]
                readers[tensor.name] = partial(_read, blob, tensor.shape, blobs[-1] if holder.means else None)
    if misfits:
        cure = "make the layer match, or rename it so that it starts afresh"
        raise InputError(f"{path} does not fit: {'; '.join(misfits[:20])}; {cure}", key=KEY)
    return readers


def _read(blob: Blob, shape: Shape, weight: Blob | None) -> Floats:
    values = blob.read().reshape(shape)
    if weight:
        values *= 1 / total if (total := float(weight.read()[0])) else 0
    return values


def write_caffemodel(
    path: Path, graph: Structure, values: Mapping[str, Floats] | Sequence[Floats], name: str = ""
) -> None:
    """Writes `values`, the graph's tensors by name or in order. A path that ends in .h5 gets HDF5.

    The file appears whole, or not at all. Raises OSError.
    """

    def layers() -> Iterator[caffemodel.Saved]:
        for holder in holders(graph):
            arrays = (
                values[graph.tensors[i].name] if isinstance(values, Mapping) else values[i]
                for i in holder.tensors
            )
            blobs = [np.reshape(array, shape) for array, shape in zip(arrays, holder.shapes, strict=True)]
            if holder.means:
                blobs.append(np.ones(1, np.float32))
            yield caffemodel.Saved(holder.name, holder.type, holder.bottoms, blobs)

    write_whole(path, lambda part: caffemodel.write_weights(part, name, layers(), hdf5=path.suffix == ".h5"))
