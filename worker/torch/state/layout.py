"""A module's tensors as the job knows them, and their place in the flat vector.

The order is: frozen parameters, trained parameters, float buffers, exact tensors, the loop's state.
So the frozen ones have chunks to themselves, and what is known only at `step()` is in the last chunks.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Floats, TensorSpec

LOOP_STATE = "pscluster.loop_state"

_FLOATS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_DTYPES = _FLOATS | {
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def clean(name: str) -> str:
    """Returns a tensor's name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], *, wait: bool = True) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources), non_blocking=not wait)


class _Entry(NamedTuple):
    spec: TensorSpec
    owner: dict[str, Any]
    key: str
    """A module may assign a new tensor to a buffer, so each is looked up at every use."""


def _kind(name: str, tensor: Any, in_optimizer: bool) -> Literal["param", "buffer", "bytes"]:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(f"{name} has no values yet; load the model, or run one forward pass, before join()")
    if (
        type(tensor) not in (Tensor, nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.dtype not in _DTYPES
    ):
        raise InputError(
            f"{name} is a {type(tensor).__name__} of {tensor.dtype} with layout {tensor.layout}, which "
            "cannot be sent; use a plain dense tensor, or register it as a buffer with persistent=False"
        )
    if in_optimizer and tensor.dtype != torch.float32 and tensor.requires_grad:
        raise InputError(
            f"{name} is {tensor.dtype}, and trained parameters must be float32; "
            "call model.float(), and compute under torch.autocast"
        )
    if tensor.dtype not in _FLOATS:
        return "bytes"
    finite = bool(tensor.isfinite().all())  # A mask may hold infinities, which no mean keeps.
    if in_optimizer and not finite:
        raise InputError(f"{name} has values that are not finite; initialise it before join()")
    return "param" if in_optimizer else "buffer" if finite else "bytes"


def _entries(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[_Entry]:
    groups = {id(p): number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}
    owners = {
        id(tensor): (owner, key)
        for module in model.modules()
        for owner in (module._parameters, module._buffers)
        for key, tensor in owner.items()
    }
    names: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or id(value) not in owners:
            raise InputError(
                f"{clean(name)} is in the model's state_dict but is no parameter or buffer, so it cannot be "
                "kept in step; make it a buffer"
            )
        names.setdefault(id(value), []).append(clean(name))
    if strangers := [p for group in optimizer.param_groups for p in group["params"] if id(p) not in names]:
        raise InputError(
            f"the optimiser has a parameter of shape {list(strangers[0].shape)} that is not the model's; "
            "pass join() one module that holds them all, such as an nn.ModuleDict"
        )
    entries = []
    for identity, (name, *aliases) in names.items():
        owner, key = owners[identity]
        tensor: Any = owner[key]
        kind = _kind(name, tensor, identity in groups)
        spec = TensorSpec(
            name,
            tuple(tensor.shape),
            kind,
            group=groups.get(identity, 0),
            dtype=_DTYPES[tensor.dtype],
            aliases=tuple(aliases),
        )
        entries.append(_Entry(spec, owner, key))
    return entries


def _rank(entry: _Entry) -> int:
    tensor = entry.owner[entry.key]
    if entry.spec.kind == "bytes":
        return 3
    if not isinstance(tensor, nn.Parameter) and entry.spec.kind != "param":
        return 2
    return int(entry.spec.kind == "param" and tensor.requires_grad)


class ModelLayout:
    """Knows each tensor's place in the flat vector, and copies between that vector and the model.

    Making one raises InputError for a model that cannot be kept equal on several workers.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, state_bytes: int) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"join() takes a torch.nn.Module first, not a {type(model).__name__}")
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                raise InputError(
                    f"remove the {type(module).__name__} wrapper; the job averages the gradients"
                )
            if isinstance(module, nn.SyncBatchNorm):
                raise InputError("SyncBatchNorm needs a process group; use plain batch norm, or GroupNorm")
        self._entries = sorted(_entries(model, optimizer), key=_rank)
        ranks = [_rank(entry) for entry in self._entries]
        self.buffers = range(sum(rank < 2 for rank in ranks), sum(rank < 3 for rank in ranks))
        self.exact = range(self.buffers.stop, len(ranks))
        self.params: list[Tensor] = self.live(range(self.buffers.start))
        loop_state = TensorSpec(LOOP_STATE, (state_bytes,), "bytes", dtype="U8", hidden=True)
        self.specs = (*(entry.spec for entry in self._entries), loop_state)
        self.flat = Layout(self.specs)
        self.optimized = [index for index, spec in enumerate(self.specs) if spec.kind == "param"]
        devices = sorted({str(param.device) for param in self.params})
        if len(devices) != 1 or self.params[0].device.type not in ("cpu", "cuda"):
            raise InputError(
                f"the model's parameters are on {' and '.join(devices) or 'no device'}; "
                "move them all to the CPU or to one CUDA device"
            )
        self.device = self.params[0].device
        offsets = self.flat.offsets
        self.exact_span = slice(offsets[self.exact.start], offsets[-1])
        self.state_span = slice(offsets[-1], offsets[-1] + state_bytes)
        staging = torch.zeros(offsets[-1] - offsets[self.exact.start], dtype=torch.uint8)
        staging = staging.pin_memory() if self.device.type == "cuda" else staging
        self.staged = staging.numpy()
        """The exact tensors' bytes on the host, laid out as in `exact_span`."""
        self._staging, self._gathered = staging, staging.to(self.device)
        """On a GPU they are gathered there, and cross the bus together."""
        pairs = list(zip(self.exact, self.live(self.exact), strict=True))
        self._staged = [self._gathered[self.staged_span(i)].view(t.dtype).view(t.shape) for i, t in pairs]

    def live(self, indices: Sequence[int]) -> list[Tensor]:
        tensors = []
        for index in indices:
            spec, owner, key = self._entries[index]
            tensor = owner.get(key)
            if tensor is None or tensor.shape != spec.shape:
                raise InputError(
                    f"{spec.name} no longer has the shape {list(spec.shape)}; "
                    "register a buffer that changes its shape with persistent=False"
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

    def load_exact(self, flat: Floats) -> None:
        self.staged[:] = flat[self.exact_span]
        if self._staged and self._gathered.is_cuda:
            self._gathered.copy_(self._staging)
        copy_all(self.live(self.exact), self._staged)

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
