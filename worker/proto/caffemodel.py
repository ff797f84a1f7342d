"""Caffe's stored files, in protobuf and in HDF5: a net's weights, and a solver's state.

Readers check that each blob's values fill its shape. They raise `Malformed`.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pscluster.common.errors import encodable
from pscluster.common.model.tensors import Floats
from pscluster.worker.proto.binary import MAX_BYTES, Malformed, decode, read_message, text_of
from pscluster.worker.proto.schema import CAFFE

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
MAX_DESCRIPTION = 1 << 20
"""A binary net or solver may have this many bytes, apart from its weights."""
MAX_STORED_LAYERS = 100_000
_LEGACY = ("num", "channels", "height", "width")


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


class SolverState(NamedTuple):
    iteration: int
    weights: str
    history: Sequence[Blob]


def is_hdf5(path: Path | str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(HDF5_MARK)) == HDF5_MARK
    return False


def read_blob(raw: Any) -> Blob:
    """Checks a RawBlob against its shape."""
    legacy = any(map(raw.HasField, _LEGACY))
    shape = (raw.num, raw.channels, raw.height, raw.width) if legacy else tuple(raw.shape.dim[:33])
    data, dtype = b"".join(raw.double_data), "<f8"
    if not data:
        data, dtype = b"".join(raw.data), "<f4"
    if len(data) % np.dtype(dtype).itemsize:
        raise Malformed("is damaged: a blob ends in the middle of a number")
    values = np.frombuffer(data, dtype)
    if len(values) < math.prod(shape):  # The format allows values one by one, though Caffe packs them.
        unpacked = decode(CAFFE.Blob, raw.SerializeToString())
        values = np.array(unpacked.double_data or unpacked.data)
    if len(values) != math.prod(shape) or min(shape, default=0) < 0:
        raise Malformed(f"is damaged: a blob of the shape {list(shape)} has {len(values):,} values")
    return Blob(shape, legacy, lambda: values.astype(np.float32))


def _layers(net: Any) -> list[Any]:
    """Returns the messages in a RawNet that have a layer's name and blobs, of whichever generation."""
    if len(net.layer) + len(net.layers) > MAX_STORED_LAYERS:
        raise Malformed(f"has more than {MAX_STORED_LAYERS:,} layers, which is over the limit")
    return [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]


def read_description(path: Path | str) -> Any:
    """Returns a binary solver, or a binary net without its blobs, as a message."""
    kind, raw = CAFFE.Solver, read_message(CAFFE.SolverMarks, path)
    if not raw.ListFields():
        kind, raw = CAFFE.Net, read_message(CAFFE.RawNet, path)
        for layer in _layers(raw):
            layer.ClearField("blobs")
    data = raw.SerializeToString()  # This includes the fields that the raw message does not know.
    if len(data) > MAX_DESCRIPTION:
        raise Malformed(f"has over {MAX_DESCRIPTION >> 20} MiB that are not weights, which is the limit")
    return decode(kind, data)


def read_weights(path: Path | str, names: Iterable[str]) -> dict[str, list[Blob | None]]:
    """Returns the blobs of those layers that the file has.

    In HDF5, a blob that an earlier layer owns is None.
    """
    wanted = set(names)
    if is_hdf5(path):
        with _hdf5(path) as file:
            data = _member(file, "data")
            groups = {name: group for name in wanted if (group := _member(data, name)) is not None}
            return {name: _hdf5_blobs(path, group) for name, group in groups.items()}
    found: dict[str, list[Blob | None]] = {}
    for layer in _layers(read_message(CAFFE.RawNet, path)):
        name = text_of(layer.name)
        if name in wanted and (layer.blobs or name not in found):
            found[name] = list(map(read_blob, layer.blobs[:100]))
    return found


def read_state(path: Path | str) -> SolverState:
    if is_hdf5(path):
        with _hdf5(path) as file:
            step, name, history = (_member(file, key) for key in ("iter", "learned_net", "history"))
            if step is None or history is None or step.size != 1 or (name is not None and name.nbytes > 4096):
                raise Malformed("is not a solver's state")
            weights = b"" if name is None else np.ravel(name[()])[0]
            blobs = [blob for blob in _hdf5_blobs(path, history) if blob]
            return SolverState(int(np.ravel(step[()])[0]), bytes(weights).decode(errors="replace"), blobs)
    state = read_message(CAFFE.SolverState, path)
    if not state.HasField("iter"):  # In a net or a solver, the field of this number is a string.
        raise Malformed("is not a solver's state")
    return SolverState(state.iter, text_of(state.learned_net), list(map(read_blob, state.history)))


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
    except Exception as error:  # h5py turns the library's errors into most of Python's.
        raise Malformed(f"is truncated, or is not laid out as Caffe's HDF5 files are ({error})") from None


def _member(group: Any, name: str) -> Any:
    """Returns a member, or None unless it lies in the file itself.

    Links and external data could name any file.
    """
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
    """Returns a RawBlob. OpenCV cannot read a shape with no axes, so that is written as legacy 1x1x1x1."""
    shape = {"shape": {"dim": values.shape}} if values.shape else dict.fromkeys(_LEGACY, 1)
    return CAFFE.RawBlob(**shape, data=[values.astype("<f4", copy=False).tobytes()])


def _write_parts(path: Path, parts: Iterable[Any]) -> None:
    """Writes messages in a row, which are read back as one. So only one part is in memory at a time."""
    with path.open("wb") as file:
        for part in parts:
            file.write(part.SerializeToString())
            if file.tell() > MAX_BYTES:
                raise OSError(0, "protobuf cannot hold 2 GiB or more; use HDF5")


def write_weights(path: Path, name: str, layers: Iterable[Saved], *, hdf5: bool) -> None:
    """Writes a .caffemodel, in protobuf or HDF5. Raises OSError."""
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
    """Writes a .solverstate.

    `steps_down` is how often a `step` or `multistep` rate has been lowered. Raises OSError.
    """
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
        name = encodable(weights)
        yield CAFFE.SolverState(iter=iteration, learned_net=name, current_step=steps_down)
        yield from (CAFFE.SolverState(history=[_raw(values)]) for values in history)

    _write_parts(path, parts())
