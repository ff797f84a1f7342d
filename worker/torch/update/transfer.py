"""Copies tensors between a model's device and the flat arrays on the host, on the current stream."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

import torch
from torch import Tensor

from pscluster.common.model.plan import stretches
from pscluster.common.model.tensors import Floats
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.layout import ModelLayout, copy_all

SMALL_VALUES = 1 << 17
SMALL_MODEL_VALUES = 1 << 25

Pairs = tuple[list[Tensor], list[Tensor]]


def by_kind(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Pairs]:
    """PyTorch copies a list with one kernel only if all its pairs are alike."""
    kinds: dict[object, Pairs] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        own = kinds[
            target.dtype, source.dtype, target.is_cuda, target.is_contiguous(), source.is_contiguous()
        ]
        own[0].append(target)
        own[1].append(source)
    return list(kinds.values())


def copy_by_kind(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for pairs in by_kind(targets, sources):
        copy_all(*pairs, wait=False)


class Transfer:
    """A large tensor crosses directly. Small ones, and those that need transposing, are gathered in the
    dock, which is a staging array on the GPU, and cross with their neighbours: hundreds of little copies
    take longer than all the large ones.

    A small model's dock is `roomy`: it has a place for every tensor, at its offset. A new version can land
    there while backward still reads the old one, since a chunk's reply follows its gradient's leaving.
    """

    def __init__(self, layout: ModelLayout, *, may_be_roomy: bool, first: int = 0) -> None:
        """The tensors before the one numbered `first` never cross, so they get no place in the dock."""
        self._layout, self._offsets = layout, layout.flat.offsets
        self.roomy = may_be_roomy and layout.device.type == "cuda" and self._offsets[-1] <= SMALL_MODEL_VALUES
        self._places: dict[int, int] = {}
        tensors, end = [real(tensor) for tensor in layout.live(range(layout.exact.start))], 0
        self.roomy = self.roomy and all(tensor.is_cuda for tensor in tensors)
        docks_all = layout.on_workers and self._offsets[-1] <= SMALL_MODEL_VALUES  # As of an adapter.
        for index, tensor in enumerate(tensors[first:], first):
            if tensor.is_cuda and (docks_all or tensor.numel() < SMALL_VALUES or not tensor.is_contiguous()):
                self._places[index] = self._offsets[index] if self.roomy else end
                end += self._offsets[index + 1] - self._offsets[index]
        self.undocked = [
            i for i, own in enumerate(tensors[first:], first) if own.is_cuda and i not in self._places
        ]
        """The tensors that cross the bus directly."""
        size = layout.flat.size if self.roomy else end
        self._dock = torch.zeros(size, dtype=torch.float32, device=layout.device)
        self._docked = {
            index: self._dock[at : at + tensors[index].numel()].view(tensors[index].shape)
            for index, at in (
                enumerate(self._offsets[: len(tensors)]) if self.roomy else self._places.items()
            )
        }
        self._parameters: tuple[Set[int], list[Pairs]] | None = None
        self._hosts: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._landed: dict[int, Tensor] = {}

    def views(self, flat: Floats) -> list[Tensor]:
        return self._host(flat)[1]

    def to_host(self, tensors: Mapping[int, Tensor], flat: Floats) -> None:
        whole, views = self._host(flat)
        direct, docked = self._split(list(tensors))
        copy_by_kind([self._docked[i] for i in docked], [tensors[i] for i in docked])
        copy_all([views[i] for i in direct], [tensors[i] for i in direct], wait=False)
        for on_host, in_dock in self._spans(docked):
            whole[on_host].copy_(self._dock[in_dock], non_blocking=True)

    def from_host(self, targets: Mapping[int, Tensor], flat: Floats) -> None:
        """Begins to copy these tensors to the device.

        The small ones reach their target only with `unload`.
        """
        whole, views = self._host(flat)
        direct, docked = self._split(list(targets))
        copy_all([targets[i] for i in direct], [views[i] for i in direct], wait=False)
        for on_host, in_dock in self._spans(docked):
            self._dock[in_dock].copy_(whole[on_host], non_blocking=True)
        self._landed.update((index, targets[index]) for index in docked)

    def unload(self) -> None:
        landed, self._landed = self._landed, {}
        copy_by_kind(list(landed.values()), [self._docked[i] for i in landed])

    def route(self, targets: Mapping[int, Tensor], flat: Floats) -> list[Pairs]:
        """Returns the copies that `from_host` and `unload` would make, in their order, and makes none."""
        whole, views = self._host(flat)
        direct, docked = self._split(list(targets))
        spans = [([self._dock[in_dock]], [whole[on_host]]) for on_host, in_dock in self._spans(docked)]
        unloading = by_kind([targets[i] for i in docked], [self._docked[i] for i in docked])
        return [([targets[i] for i in direct], [views[i] for i in direct]), *spans, *unloading]

    def land(self, spans: Sequence[slice], flat: Floats) -> None:
        whole = self._host(flat)[0]
        for span in spans:
            self._dock[span].copy_(whole[span], non_blocking=True)

    def unload_all(self, left: Set[int]) -> None:
        """Copies a whole version from a roomy dock into the model, apart from the parameters in `left`."""
        layout = self._layout
        if self._parameters is None or self._parameters[0] != left:
            own = [index for index in range(layout.buffers.start) if index not in left]
            self._parameters = left, by_kind(layout.live(own), [self._docked[index] for index in own])
        for pairs in self._parameters[1]:
            copy_all(*pairs, wait=False)
        copy_by_kind(layout.live(layout.buffers), [self._docked[index] for index in layout.buffers])

    def _host(self, flat: Floats) -> tuple[Tensor, list[Tensor]]:
        if id(flat) not in self._hosts:
            self._hosts[id(flat)] = torch.from_numpy(flat), self._layout.views(flat)
        return self._hosts[id(flat)]

    def _split(self, indices: Sequence[int]) -> tuple[list[int], list[int]]:
        return [i for i in indices if i not in self._places], [i for i in indices if i in self._places]

    def _spans(self, docked: Sequence[int]) -> Iterator[tuple[slice, slice]]:
        for some in stretches(docked):
            start, stop, at = self._offsets[some.start], self._offsets[some.stop], self._places[some.start]
            yield slice(start, stop), slice(at, at + stop - start)
