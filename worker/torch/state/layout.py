"""The tensors that steps exchange, and their place in the flat vector.

The order is: frozen parameters, trained parameters, float buffers, exact tensors, the loop's state.
So the frozen ones have chunks to themselves, and what is known only at `step()` is in the last chunks.
Where workers run the optimiser, a tensor of notes follows, which `update/mean.py` explains.
It ends with the step's figures.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import LOOP_STATE, Floats, TensorSpec
from pscluster.worker.torch.state import figures
from pscluster.worker.torch.state.files import DTYPES, FLOATS, real
from pscluster.worker.torch.state.tensors import ModelTensor

NOTES = "pscluster.notes"


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], *, wait: bool = True) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources), non_blocking=not wait)


def _spec(own: ModelTensor, group: int | None, on_workers: bool) -> TensorSpec:
    name, tensor, optimized = own.name, own.tensor, group is not None
    if not own.is_plain:
        raise InputError(
            f"{name} is a {type(tensor).__name__} of {tensor.dtype} with layout {tensor.layout}, which "
            "cannot be sent; use a plain dense tensor, or freeze it with requires_grad_(False)"
        )
    floating = tensor.dtype in FLOATS or (optimized and on_workers)
    finite = floating and bool(tensor.isfinite().all())  # A mask may hold infinities, which no mean keeps.
    if optimized and floating and not finite:
        raise InputError(f"{name} has values that are not finite; initialise it before join()")
    if on_workers and (optimized or isinstance(tensor, nn.Parameter)):  # Its gradient travels, as float32.
        return TensorSpec(name, tuple(real(tensor).shape))
    kind: Literal["param", "buffer", "bytes"] = "bytes" if not finite else "param" if optimized else "buffer"
    shape, dtype = tuple(tensor.shape), DTYPES[tensor.dtype]
    return TensorSpec(name, shape, kind, group=group or 0, dtype=dtype, aliases=own.aliases)


def _rank(spec: TensorSpec, tensor: Tensor, on_workers: bool) -> int:
    if spec.kind == "bytes":
        return 3
    if not isinstance(tensor, nn.Parameter) and spec.kind != "param":
        return 2
    return int(on_workers or (spec.kind == "param" and tensor.requires_grad))


class ModelLayout:
    """Knows each tensor's place in the flat vector, and copies between that vector and the model."""

    def __init__(
        self,
        tensors: Sequence[ModelTensor],
        groups: Mapping[int, int],
        state_bytes: int,
        *,
        on_workers: bool,
        known: Sequence[TensorSpec] = (),
    ) -> None:
        """`groups` maps the id of each of the optimiser's parameters to its group.

        A tensor among those `known` keeps that description, whatever has become of its values.
        """
        before = {spec.name: spec for spec in known}
        pairs = [
            (before.get(own.name) or _spec(own, groups.get(id(own.tensor)), on_workers), own)
            for own in tensors
        ]
        self._entries = sorted(pairs, key=lambda pair: _rank(pair[0], pair[1].tensor, on_workers))
        self.tensors = [own for _, own in self._entries]
        self._places = [(own.owner, own.key, own.tensor.shape) for own in self.tensors]
        ranks = [_rank(spec, own.tensor, on_workers) for spec, own in self._entries]
        self.buffers = range(sum(rank < 2 for rank in ranks), sum(rank < 3 for rank in ranks))
        self.exact = range(self.buffers.stop, len(ranks))
        self.params: list[Tensor] = self.live(range(self.buffers.start))
        loop_state = TensorSpec(LOOP_STATE, (state_bytes,), "bytes", dtype="U8", hidden=True)
        note_count = len(self.params) + self.exact.start + 1
        notes = TensorSpec(NOTES, (note_count + figures.ROOM,), "buffer", hidden=True)
        self.specs = (*(spec for spec, _ in self._entries), loop_state, *([notes] if on_workers else ()))
        self.flat = Layout(self.specs)
        self.optimized = [index for index, spec in enumerate(self.specs) if spec.kind == "param"]
        self.on_workers = on_workers
        if not self.params:
            raise InputError("the optimiser has nothing to train; switch requires_grad on for a parameter")
        devices = sorted({str(param.device) for param in self.params})
        if len(devices) != 1 or not devices[0].startswith(("cpu", "cuda")):
            raise InputError(
                f"the model's parameters are on {' and '.join(devices)}; "
                "move them all to the CPU or to one CUDA device"
            )
        self.device = torch.device(devices[0])
        offsets, end = self.flat.offsets, self.flat.offsets[self.exact.stop]
        self.exact_span = slice(offsets[self.exact.start], end)
        self.state_span = slice(end, end + state_bytes)
        self.notes_span = slice(offsets[-1], offsets[-1] + note_count)
        self.figures_span = slice(self.notes_span.stop, offsets[-1] + notes.size)
        staging = torch.zeros(end - offsets[self.exact.start], dtype=torch.uint8)
        staging = staging.pin_memory() if self.device.type == "cuda" else staging
        self.staged = staging.numpy()
        """The exact tensors' bytes on the host, laid out as in `exact_span`."""
        self._staging, self._gathered = staging, staging.to(self.device)
        """On a GPU they are gathered there, and cross the bus together."""
        exact = list(zip(self.exact, self.live(self.exact), strict=True))
        self._staged = [self._gathered[self.staged_span(i)].view(t.dtype).view(t.shape) for i, t in exact]

    def live(self, indices: Sequence[int]) -> list[Tensor]:
        tensors = []
        for index in indices:
            owner, key, shape = self._places[index]
            if (tensor := owner.get(key)) is None or tensor.shape != shape:
                raise InputError(
                    f"{self.specs[index].name} no longer has the shape {list(shape)}; run one forward pass "
                    "before join(), or register a buffer that keeps changing its shape with persistent=False"
                )
            tensors.append(tensor)
        return tensors

    def staged_span(self, index: int) -> slice:
        start = self.flat.offsets[index] - self.exact_span.start
        return slice(start, start + self.specs[index].size)

    def frozen(self) -> list[int]:
        """Returns the indices of the parameters that no gradient changes at present."""
        pairs = enumerate(zip(self.params, self.specs, strict=False))
        return [index for index, (param, spec) in pairs if spec.kind != "param" or not param.requires_grad]

    def views(self, flat: Floats | Tensor) -> list[Tensor]:
        """Returns, for each parameter and float buffer, a tensor that shares its place in `flat`."""
        whole = flat if isinstance(flat, Tensor) else torch.from_numpy(flat)
        places = zip(self.specs[: self.exact.start], self.flat.offsets, strict=False)
        return [whole[start : start + spec.size].view(spec.shape) for spec, start in places]

    def stage_exact(self, *, wait: bool = True) -> None:
        copy_all(self._staged, self.live(self.exact), wait=wait)
        if self._staged and self._gathered.is_cuda:
            self._staging.copy_(self._gathered, non_blocking=not wait)

    def exact_targets(self) -> list[Tensor]:
        return [tensor.data for tensor in self.live(self.exact)]

    def load_exact(self, flat: Floats, targets: list[Tensor] | None = None) -> None:
        """Whoever has staged the exact tensors, and waited for that, may pass their `exact_targets`.

        Nothing then crosses the bus if `flat` has the values that were staged, as it nearly always does.
        """
        if targets is None or not np.array_equal(self.staged, flat[self.exact_span]):
            self.staged[:] = flat[self.exact_span]
            if self._staged and self._gathered.is_cuda:
                self._gathered.copy_(self._staging)
        copy_all(targets or self.exact_targets(), self._staged)

    def write_state(self, flat: Floats, state: bytes) -> None:
        room = flat[self.state_span]
        room[: len(state)], room[len(state) :] = np.frombuffer(state, np.uint8), 0

    def read_state(self, flat: Floats) -> bytes:
        return flat[self.state_span].astype(np.uint8).tobytes().partition(b"\0")[0]

    def pack(self, state: bytes) -> Floats:
        """Returns the model's present values as a flat version, with `state` as the loop's state."""
        flat = np.zeros(self.flat.size, np.float32)
        copy_all(self.views(flat), self.live(range(self.exact.start)))
        self.stage_exact()
        flat[self.exact_span] = self.staged
        self.write_state(flat, state)
        return flat

    def unpack(self, flat: Floats) -> None:
        copy_all(self.live(range(self.exact.start)), self.views(flat))
        self.load_exact(flat)
