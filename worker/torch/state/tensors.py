"""A module's tensors by name, and which of them stay on the workers."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.files import DTYPES, FLOATS, plain_parts

LARGE_BUFFER_VALUES = 1 << 16
"""A larger buffer is taken for a constant, such as a mask or a quantised weight."""
MOSTLY_FROZEN_VALUES = 1 << 24


def clean(name: str) -> str:
    """Returns a tensor's name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class ModelTensor(NamedTuple):
    """A parameter or buffer. A module may assign a new tensor to it, so it is looked up at every use."""

    name: str
    aliases: tuple[str, ...]
    module: nn.Module
    owner: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Any:
        return self.owner.get(self.key)

    @property
    def is_plain(self) -> bool:
        """Whether it can travel in a step."""
        tensor = self.tensor
        dense = tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")
        return dense and (tensor.dtype in DTYPES or tensor.is_complex())


def model_tensors(model: nn.Module) -> list[ModelTensor]:
    """Raises InputError for a model that cannot be kept equal on several workers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"join() takes a torch.nn.Module first, not a {type(model).__name__}")
    places: dict[int, tuple[nn.Module, dict[str, Any], str]] = {}
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise InputError(f"remove the {type(module).__name__} wrapper; the job averages the gradients")
        if isinstance(module, nn.SyncBatchNorm):
            raise InputError("SyncBatchNorm needs a process group; use plain batch norm, or GroupNorm")
        for owner in (module._parameters, module._buffers):
            places |= {
                id(tensor): (module, owner, key) for key, tensor in owner.items() if tensor is not None
            }
    names: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) not in places:
            list(plain_parts(clean(name), value))
        elif nn.parameter.is_lazy(value) or value.is_meta:
            raise InputError(
                f"{clean(name)} has no values yet; load the model, or run one forward pass, before join()"
            )
        else:
            names.setdefault(id(value), []).append(clean(name))
    return [ModelTensor(name, tuple(aliases), *places[own]) for own, (name, *aliases) in names.items()]


def check_owned(tensors: list[ModelTensor], params: Collection[Tensor]) -> None:
    known = {id(own.tensor) for own in tensors}
    if strangers := [param for param in params if id(param) not in known]:
        raise InputError(
            f"the optimiser has a parameter of shape {list(strangers[0].shape)} that is not the model's; "
            "pass join() one module that holds them all, such as an nn.ModuleDict"
        )


def _is_small_buffer(own: ModelTensor) -> bool:
    return not isinstance(own.tensor, nn.Parameter) and own.tensor.numel() < LARGE_BUFFER_VALUES


def for_workers(
    tensors: list[ModelTensor], groups: Mapping[int, int], also: Collection[str]
) -> list[ModelTensor]:
    """Returns what steps exchange where workers run the optimiser. `groups` has its parameters, by id."""
    return [
        own
        for own in tensors
        if own.name in also
        or (id(own.tensor) in groups and own.tensor.requires_grad)
        or (own.is_plain and _is_small_buffer(own))
    ]


def for_servers(
    tensors: list[ModelTensor], groups: Mapping[int, int], stored: Collection[str]
) -> list[ModelTensor]:
    """Returns what the servers hold. In a resumed run that is what the checkpoint has `stored`.

    Servers cannot take on a tensor later. So they also hold the optimiser's frozen float32 parameters,
    unless those are most of a large model.
    """
    optimized = [own.tensor for own in tensors if id(own.tensor) in groups]
    trained = sum(param.numel() for param in optimized if param.requires_grad)
    may_thaw = sum(param.numel() for param in optimized) - trained < max(MOSTLY_FROZEN_VALUES, 4 * trained)

    def is_served(own: ModelTensor) -> bool:
        tensor = own.tensor
        if id(tensor) in groups and tensor.requires_grad:
            return True
        if stored:
            return own.name in stored
        if isinstance(tensor, nn.Parameter):
            return id(tensor) in groups and tensor.dtype == torch.float32 and may_thaw
        return own.is_plain and (tensor.dtype in FLOATS or _is_small_buffer(own))

    return list(filter(is_served, tensors))
