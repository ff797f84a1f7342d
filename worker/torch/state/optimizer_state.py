"""The state of any optimiser as named tensors and plain values, for a worker that runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, optim

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.plain import from_plain, to_plain

_OWN_PARTS = ("state", "param_groups")


def _names_by_number(
    inner: optim.Optimizer, packed: Mapping[str, Any], names: Mapping[int, str]
) -> dict[Any, str]:
    pairs = zip(packed["param_groups"], inner.param_groups, strict=True)
    return {
        number: names[id(param)]
        for numbered, group in pairs
        for number, param in zip(numbered["params"], group["params"], strict=True)
    }


def export_states(
    inners: Sequence[optim.Optimizer], names: Mapping[int, str], tensors: dict[str, Tensor]
) -> list[Any]:
    """Adds the optimisers' tensors to `tensors`, uncopied. `names` has the parameters' names, by id.

    The first optimiser's are called as the servers call theirs, such as `fc.weight/exp_avg`.
    """
    exported = []
    for number, inner in enumerate(inners):
        packed, prefix = inner.state_dict(), f"optimizer{number}/" if number else ""
        named = _names_by_number(inner, packed, names)
        state = {named.get(key, f"/{key}"): own for key, own in packed["state"].items()}
        rest = {key: own for key, own in packed.items() if key not in _OWN_PARTS}
        exported.append(
            {
                "class": type(inner).__name__,
                "groups": [[names[id(param)] for param in group["params"]] for group in inner.param_groups],
                "state": {name: to_plain(own, prefix + name, tensors) for name, own in state.items()},
                "rest": to_plain(rest, f"optimizer{number}", tensors),
            }
        )
    return exported


def _match_groups(inner: optim.Optimizer, groups: list[list[str]], params: Mapping[str, Tensor]) -> bool:
    """Adds the groups that the loop has added. Returns False if the optimiser has others than those."""
    del inner.param_groups[len(groups) :]
    for names in groups[len(inner.param_groups) :]:
        if not {id(params[name]) for name in names}.isdisjoint(
            id(p) for g in inner.param_groups for p in g["params"]
        ):
            return False
        inner.add_param_group({"params": [params[name] for name in names]})
    pairs = zip(inner.param_groups, groups, strict=True)
    return all([*map(id, group["params"])] == [id(params[name]) for name in names] for group, names in pairs)


def import_states(
    inners: Sequence[optim.Optimizer],
    exported: list[Any],
    params: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
) -> None:
    """Leaves the groups' options alone, since `LoopState` has those."""
    was, now = [own["class"] for own in exported], [type(inner).__name__ for inner in inners]
    if was != now:
        raise other_optimizer(f"its optimiser is {' and '.join(was)}, not {' and '.join(now)}")
    names = {id(param): name for name, param in params.items()}
    for inner, stored in zip(inners, exported, strict=True):
        if not _match_groups(inner, stored["groups"], params):
            raise other_optimizer("its optimiser had other parameters, or had them in other groups")
        packed, groups = inner.state_dict(), list(inner.param_groups)
        numbers = {name: number for number, name in _names_by_number(inner, packed, names).items()}
        device = groups[0]["params"][0].device if groups[0]["params"] else "cpu"
        state = {name: from_plain(own, tensors, device) for name, own in stored["state"].items()}
        packed |= from_plain(stored["rest"], tensors, device)
        inner.load_state_dict(
            packed | {"state": {numbers.get(name, name[1:]): own for name, own in state.items()}}
        )
        for old, new in zip(groups, inner.param_groups, strict=True):  # A script may hold on to a group.
            old.update(new | old)
        inner.param_groups[:] = groups
        for name, own in state.items():  # PyTorch gives each tensor its parameter's type, whatever it had.
            loaded = inner.state.get(params[name], {}) if name in params else {}
            for key, value in loaded.items():
                if (
                    isinstance(value, Tensor)
                    and isinstance(own.get(key), Tensor)
                    and value.dtype != own[key].dtype
                ):
                    loaded[key] = own[key].to(value.device)


def other_optimizer(fault: str) -> InputError:
    return InputError(
        f"the checkpoint is not of this job's model: {fault}. Resume with the script that wrote it, or start "
        "a new run with a script that loads its model.safetensors"
    )
