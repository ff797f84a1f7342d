"""Caffe's stored files, in protobuf and in HDF5: a net's weights, and a solver's state.

Readers check every length and read no values until they are asked for. They raise `Malformed`.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from pscluster.common.model.tensors import Floats
from pscluster.worker.proto.binary import MAX_BYTES, MAX_FIELDS, SIZED, Field, Malformed, fields, mapped
from pscluster.worker.proto.caffe import CAFFE

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
MAX_DESCRIPTION = 1 << 20
"""Bytes of a binary net or solver, without the weights."""
MAX_BLOBS = 50_000
LAYER, OLD_LAYER = 100, 2
_NAME_AND_BLOBS = {LAYER: (1, 7), OLD_LAYER: (4, 6)}
_OLDEST, _OLDEST_NAME_AND_BLOBS = 1, (1, 50)
_VALUES = {5: "<f4", 8: "<f8"}
_LEGACY = ("num", "channels", "height", "width")
_SHAPE_FIELDS = (1, 2, 3, 4, 7)
_HDF5_ERRORS = (OSError, KeyError, TypeError, ValueError, RuntimeError, IndexError)


class Blob(NamedTuple):
    shape: tuple[int, ...]
    legacy: bool
    """Whether the shape may have been filled up to four axes with leading ones."""
    read: Callable[[], Floats]
    """Gives the values as a new vector."""

    def fits(self, shape: Sequence[int]) -> bool:
        padded = (*[1] * (4 - len(shape)), *shape)
        single = math.prod(shape) == math.prod(self.shape) == 1
        return single or self.shape == tuple(shape) or (self.legacy and self.shape == padded)


class Saved(NamedTuple):
    """A layer to write."""

    name: str
    type: str
    bottoms: Sequence[str]
    blobs: Sequence[Floats]


class State(NamedTuple):
    iteration: int
    weights: str
    history: Sequence[Blob]


def is_hdf5(path: Path | str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(HDF5_MARK)) == HDF5_MARK
    return False


def decoded(message: Any, parts: Iterable[memoryview | bytes]) -> Any:
    """A small message, from its fields."""
    parts = list(parts)
    if sum(map(len, parts)) > MAX_DESCRIPTION:
        raise Malformed(f"has over {MAX_DESCRIPTION >> 20} MiB that are not weights, which is the limit")
    try:
        return message.FromString(b"".join(parts))
    except (DecodeError, UnicodeError):
        raise Malformed("is damaged, or is of another format") from None


def read_blob(data: memoryview) -> Blob:
    own, unpacked = [], False
    for field in fields(data, most=1000):
        if unpacked := field.number in _VALUES and field.kind != SIZED:
            break
        own.append(field)
    pieces: list[Any]
    if unpacked:  # One by one, which the format allows and Caffe never writes.
        try:
            head = CAFFE.Blob.FromString(bytes(data))
        except DecodeError:
            raise Malformed("is damaged, or is of another format") from None
        pieces = [np.array(head.double_data or head.data)]
    else:
        head = decoded(CAFFE.Blob, (field.whole for field in own if field.number in _SHAPE_FIELDS))
        number = max((field.number for field in own if field.number in _VALUES and field.body), default=5)
        pieces = [_values(field) for field in own if field.number == number]
    legacy = any(map(head.HasField, _LEGACY))
    shape = (head.num, head.channels, head.height, head.width) if legacy else tuple(head.shape.dim[:33])
    if (count := sum(map(len, pieces))) != math.prod(shape) or min(shape, default=0) < 0:
        raise Malformed(f"is damaged: a blob of the shape {list(shape)} has {count:,} values")
    return Blob(shape, legacy, lambda: np.concatenate([*pieces, []], dtype=np.float32))


def _values(field: Field) -> Any:
    if len(field.body) % np.dtype(_VALUES[field.number]).itemsize:
        raise Malformed("is damaged: a blob ends in the middle of a number")
    return np.frombuffer(field.body, _VALUES[field.number])


def _layers(data: memoryview) -> Iterator[tuple[Field, list[Field], tuple[int, int]]]:
    """Each layer's field, the fields within, and the numbers of its name and blobs among those."""
    left = 10 * MAX_FIELDS
    for field in fields(data):
        if field.number in _NAME_AND_BLOBS and field.kind == SIZED:
            own, numbers = list(fields(field.body)), _NAME_AND_BLOBS[field.number]
            oldest = [f for f in own if (field.number, f.number, f.kind) == (OLD_LAYER, _OLDEST, SIZED)]
            if oldest:
                own, numbers = list(fields(oldest[-1].body)), _OLDEST_NAME_AND_BLOBS
            if (left := left - len(own)) < 0:
                raise Malformed(f"has layers of over {10 * MAX_FIELDS:,} fields in all, which is the limit")
            yield field, own, numbers


def read_description(data: memoryview) -> Any:
    """A binary net without its blobs, as a message."""
    net = decoded(CAFFE.Net, (f.whole for f in fields(data) if f.number not in _NAME_AND_BLOBS))
    size = 0
    for field, own, numbers in _layers(data):
        parts = [inner.whole for inner in own if inner.number != numbers[1]]
        if (size := size + 16 + sum(map(len, parts))) > MAX_DESCRIPTION:
            raise Malformed(f"has over {MAX_DESCRIPTION >> 20} MiB that are not weights, which is the limit")
        if field.number == LAYER:
            net.layer.append(decoded(CAFFE.Layer, parts))
        elif numbers == _OLDEST_NAME_AND_BLOBS:
            net.layers.add().layer.CopyFrom(decoded(CAFFE.OldestLayer, parts))
        else:
            net.layers.append(decoded(CAFFE.OldLayer, parts))
    return net


def read_weights(path: Path | str, names: Iterable[str]) -> dict[str, list[Blob | None]]:
    """The blobs of those layers that the file has. HDF5 lacks a blob that an earlier layer owns."""
    wanted = set(names)
    if is_hdf5(path):
        with _hdf5(path) as file:
            data = _member(file, "data")
            groups = {name: group for name in wanted if (group := _member(data, name)) is not None}
            return {name: _hdf5_blobs(path, group) for name, group in groups.items()}
    found: dict[str, list[memoryview]] = {}
    for _, own, (name_number, blobs_number) in _layers(mapped(path)):
        given = [field.body for field in own if (field.number, field.kind) == (name_number, SIZED)]
        name = bytes(given[-1][:1000]).decode(errors="replace") if given else ""
        blobs = [field.body for field in own if (field.number, field.kind) == (blobs_number, SIZED)]
        if name in wanted and (blobs or name not in found):
            found[name] = blobs[:100]
    return {name: list(map(read_blob, blobs)) for name, blobs in found.items()}


def read_state(path: Path | str) -> State:
    if is_hdf5(path):
        with _hdf5(path) as file:
            step, name, history = (_member(file, key) for key in ("iter", "learned_net", "history"))
            if step is None or history is None or step.size != 1 or (name is not None and name.nbytes > 4096):
                raise Malformed("is not a solver's state")
            weights = b"" if name is None else np.ravel(name[()])[0]
            blobs = [blob for blob in _hdf5_blobs(path, history) if blob]
            return State(int(np.ravel(step[()])[0]), bytes(weights).decode(errors="replace"), blobs)
    own = list(fields(mapped(path), most=MAX_BLOBS))
    if any(field.number > 4 for field in own) or not any(f.number == 1 and f.kind != SIZED for f in own):
        raise Malformed("is not a solver's state")
    head = decoded(CAFFE.SolverState, (field.whole for field in own if field.number != 3))
    history = [read_blob(field.body) for field in own if (field.number, field.kind) == (3, SIZED)]
    name = head.learned_net
    return State(head.iter, name.decode(errors="replace") if isinstance(name, bytes) else name, history)


def is_state(path: Path | str) -> bool:
    with contextlib.suppress(Malformed):
        return bool(read_state(path).history)
    return False


@contextlib.contextmanager
def _hdf5(path: Path | str) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except Malformed:
        raise
    except (*_HDF5_ERRORS, AttributeError) as error:
        raise Malformed(f"is truncated, or is not laid out as Caffe's HDF5 files are ({error})") from None


def _member(group: Any, name: str) -> Any:
    """Only what lies in the file itself: HDF5's links and external data could name any other file."""
    import h5py

    for part in name.split("/"):
        if not isinstance(group.get(part or ".", getlink=True), h5py.HardLink):
            return None
        group = group[part]
    return None if isinstance(group, h5py.Dataset) and (group.external or group.is_virtual) else group


def _hdf5_blobs(path: Path | str, group: Any) -> list[Blob | None]:
    def blob(found: Any) -> Blob:
        if found.dtype.kind != "f":
            raise Malformed(f"has {found.name} as {found.dtype}, and not as floats")
        name = found.name

        def read() -> Floats:
            with _hdf5(path) as file:
                return np.array(file[name][()], np.float32).reshape(-1)

        return Blob(tuple(found.shape), True, read)

    numbers = [int(name) for name in group if name.isdecimal() and len(name) < 6]
    members = (_member(group, str(number)) for number in range(max(numbers, default=-1) + 1))
    return [None if found is None else blob(found) for found in members]


def _raw(values: Floats) -> Any:
    """OpenCV cannot read a shape with no axes. Caffe takes the legacy 1x1x1x1 for one."""
    shape = {"shape": {"dim": values.shape}} if values.shape else dict.fromkeys(_LEGACY, 1)
    return CAFFE.RawBlob(**shape, data=values.astype("<f4", copy=False).tobytes())


def _write_parts(path: Path, parts: Iterable[Any]) -> None:
    """Messages that follow each other are read as one, so only one part is in memory at a time."""
    with path.open("wb") as file:
        for part in parts:
            file.write(part.SerializeToString())
            if file.tell() > MAX_BYTES:
                raise OSError(0, "protobuf cannot hold 2 GiB or more; use HDF5")


def write_weights(path: Path, name: str, layers: Iterable[Saved], *, hdf5: bool) -> None:
    """Raises OSError."""
    if hdf5:
        import h5py

        with h5py.File(path, "w", locking=False) as file:
            for layer in layers:
                group = file.require_group("data").require_group(layer.name.strip("/"))
                group.update({str(index): values for index, values in enumerate(layer.blobs)})
        return

    def parts() -> Iterator[Any]:
        yield CAFFE.RawNet(name=name)
        for layer in layers:
            net = CAFFE.RawNet()
            own = net.layer.add(name=layer.name, type=layer.type, bottom=layer.bottoms, top=[layer.name])
            own.blobs.extend(map(_raw, layer.blobs))
            yield net

    _write_parts(path, parts())


def write_state(
    path: Path, iteration: int, weights: str, steps_down: int, history: Iterable[Floats], *, hdf5: bool
) -> None:
    """`steps_down` is how often a `step` or `multistep` rate has been lowered. Raises OSError."""
    if hdf5:
        import h5py

        with h5py.File(path, "w", locking=False) as file:
            file["iter"], file["current_step"] = np.array([[iteration], [steps_down]], np.int32)
            file["learned_net"] = np.bytes_(weights.encode(errors="replace") + b"\0")
            group = file.create_group("history")
            for index, values in enumerate(history):
                group[str(index)] = values
        return

    def parts() -> Iterator[Any]:
        name = weights.encode(errors="replace").decode()
        yield CAFFE.SolverState(iter=iteration, learned_net=name, current_step=steps_down)
        yield from (CAFFE.SolverState(history=[_raw(values)]) for values in history)

    _write_parts(path, parts())
