"""The model's frozen tensors. They stay on the worker, in their own type, and are in no step."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.protocol.download import FROZEN
from pscluster.common.stored.tensorfile import CHECKSUM_ROOM
from pscluster.worker.torch.state.files import TensorBytes, digests, plain_parts, read_tensors, spec_of
from pscluster.worker.torch.state.tensors import ModelTensor, clean


def named_parts(model: nn.Module, left_out: Collection[str] = ()) -> dict[str, Tensor]:
    """Returns the model's `state_dict` as plain tensors, which share its memory wherever they can."""
    entries = ((clean(name), value) for name, value in model.state_dict().items())
    return dict(part for name, value in entries if name not in left_out for part in plain_parts(name, value))


def load_parts(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copies those of the tensors into the model that it has."""
    parts = named_parts(model)
    names = [name for name in tensors if name in parts]
    with torch.no_grad():
        for name in names:
            parts[name].copy_(tensors[name])
    again = named_parts(model)
    for name in names:
        if again[name].data_ptr() != parts[name].data_ptr() and digests([again[name]]) != digests(
            [tensors[name]]
        ):
            raise InputError(
                f"{name} is not what the job has trained with, and its layer does not let it be set; "
                "load the same base model on every worker"
            )


class FrozenTensors(TensorBytes):
    """Owns the digests that the frozen tensors had at the start. It is also the file that has them.

    The network thread reads that file from the live tensors. A script may edit some of them within its loop,
    as it would a teacher network, and those are then part of every checkpoint, which overrules this file.
    """

    def __init__(self, model: nn.Module, travelling: Collection[ModelTensor]) -> None:
        self._model = model
        self._left_out = {name for own in travelling for name in (own.name, *own.aliases)}
        super().__init__(named_parts(model, self._left_out), sha256=CHECKSUM_ROOM)
        self.specs = tuple(spec_of(*pair) for pair in self._tensors.items())
        self._last = self._hash(self._tensors)
        self._first: Mapping[str, int | None] = self._last
        self.digest = hashlib.sha256(repr(self._last).encode()).hexdigest()[:16] if self.specs else ""
        self._outside_loop = False
        self._versions = [own._version for own in self._tensors.values()]

    def edited(self) -> dict[str, Tensor]:
        """Returns those that have been written to since the last call. It reads no values."""
        before, self._versions = self._versions, [own._version for own in self._tensors.values()]
        if before == self._versions:
            return {}
        triples = zip(self._tensors.items(), before, self._versions, strict=True)
        return dict(pair for pair, old, new in triples if old != new)

    def changed(self, *, look: bool = True) -> dict[str, Tensor]:
        """Returns those whose values are not the first ones. Without a `look`, it goes by the last."""
        if not (self.specs and (look or self._last != self._first)):
            return {}
        now = named_parts(self._model, self._left_out)
        if now.keys() != self._first.keys():
            name = min(now.keys() ^ self._first.keys())
            raise InputError(
                f"the model has {'gained' if name in now else 'lost'} the tensor {name} since join(); "
                "build the whole model first, and freeze what should train later"
            )
        self._last = self._hash(now) if look else self._last
        return {name: now[name] for name, digest in self._last.items() if digest != self._first[name]}

    def adopt(self, file: bytearray, digest: str) -> None:
        """Takes the job's values in place of the script's own.

        Servers hold some frozen tensors themselves, so the file of a run that began with them lacks those.
        They count as changed from now on, and so stay in the checkpoints.
        """
        stored = read_tensors(FROZEN, file)
        load_parts(self._model, {name: own for name, own in stored.items() if name in self._first})
        now = named_parts(self._model, self._left_out)
        super().__init__({name: own for name, own in now.items() if name in stored}, sha256=CHECKSUM_ROOM)
        self._last = self._hash(now)
        self._first = {name: own if name in stored else None for name, own in self._last.items()}
        self.digest, self._versions = digest, [own._version for own in self._tensors.values()]

    def note_place(self, *, outside_loop: bool) -> None:
        """What a script does to its model outside a loop, such as merging an adapter, must not be stored."""
        self._outside_loop = outside_loop

    def _tensor(self, name: str) -> Tensor | None:
        live = self._tensors[name]
        # On a stream of its own, the copy does not wait for the kernels of the script's step.
        with torch.cuda.stream(torch.cuda.Stream(live.device)) if live.is_cuda else contextlib.nullcontext():
            tensor = live.to("cpu", copy=self._outside_loop)
        return None if self._outside_loop and digests([tensor]) != [self._last[name]] else tensor

    @staticmethod
    def _hash(tensors: Mapping[str, Tensor]) -> dict[str, int]:
        return dict(zip(tensors, digests(tensors.values()), strict=True))
