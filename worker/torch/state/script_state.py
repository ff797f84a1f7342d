"""The script's own state: the objects given as `state=`, others like them, and the dict `job.state`."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.collected import Collected
from pscluster.worker.torch.state.files import digests
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.torch.state.variables import RunningNumbers, script_frames, variables_of

SMALL_VALUES = 256


def has_state(thing: Any) -> bool:
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def copy_of(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a deep copy that shares large tensors, such as those of a best model."""
    if type(values) is dict and not values:
        return {}
    large = (own for own in tree_leaves(values) if isinstance(own, Tensor) and own.numel() > SMALL_VALUES)
    return copy.deepcopy(values, {id(own): own for own in large})


class Settled:
    """A base for state that its owner keeps at the job's version by itself, as a framework's adapter does.

    No step looks at it or copies it, so it may be large.
    """


class _Kept:
    """One object with a `state_dict`. The tensors that it shares with the model are the model's affair."""

    def __init__(
        self, name: str, thing: Any, of_model: Collection[int], *, given: bool, is_own: bool
    ) -> None:
        """It `is_own` if any worker makes it alike, which it may not once the model has been trained."""
        self.name, self.thing, self._of_model, self.given = name, thing, of_model, given
        values, tensors = self.export()
        self._tensors = list(tensors.values())
        self._first = digests(self._tensors) if is_own and isinstance(thing, nn.Module) else None
        self.start = json.dumps(values)
        self.values = sum(tensor.numel() for tensor in self._tensors)

    def export(self) -> tuple[Any, dict[str, Tensor]]:
        state = self.thing.state_dict()
        if isinstance(self.thing, nn.Module):
            shared = [k for k, v in state.items() if type(v) is Tensor and v.data_ptr() in self._of_model]
            state = {key: value for key, value in state.items() if key not in shared}
        tensors: dict[str, Tensor] = {}
        return to_plain(state, self.name, tensors), tensors

    def load(self, values: Any, tensors: Mapping[str, Tensor], device: Any) -> None:
        if isinstance(self.thing, nn.Module):
            state = self.thing.state_dict()
            state.update(from_plain(values, tensors))
            self.thing.load_state_dict(state)
        else:
            self.thing.load_state_dict(from_plain(values, tensors, device))

    def is_constant(self, tensors: Mapping[str, Tensor]) -> bool:
        """A module that the script never changes, such as a teacher or an encoder, need not be stored."""
        return self._first is not None and digests(tensors.values()) == self._first

    def fingerprint(self) -> object:
        """Changes whenever the object does, unless that is done through `.data`. It reads no tensor."""
        if isinstance(self.thing, nn.Module):
            return sum(tensor._version for tensor in self._tensors)
        values, tensors = self.export()
        return values, [(tensor.data_ptr(), tensor._version) for tensor in tensors.values()]


class ScriptState:
    """Owns all of the script's state that is not the model's or the optimiser's.

    Objects that were not given are found among the script's variables, so that a running average which the
    script has not thought of passing is not lost in silence.
    """

    def __init__(self, model: nn.Module) -> None:
        self.values: dict[str, Any] = {}
        """What the script sees as `job.state`."""
        self.numbers, self.collected = RunningNumbers(), Collected(model)
        self._model = model
        self._kept: dict[str, _Kept] = {}

    @property
    def things(self) -> list[Any]:
        return [own.thing for own in self._kept.values()]

    def give(self, things: Mapping[str, Any]) -> None:
        if not isinstance(things, Mapping) or not all(isinstance(name, str) for name in things):
            raise InputError("state= takes a dict of names and objects, such as state={'ema': ema}")
        for name, thing in things.items():
            if not has_state(thing):
                raise InputError(
                    f"state[{name!r}] is a {type(thing).__name__}, which has no state_dict and "
                    "load_state_dict; keep numbers and other plain values in job.state"
                )
            self._kept[name] = _Kept(name, thing, self._addresses(), given=True, is_own=False)

    def discover(self, joined: Collection[Any], *, is_first: bool) -> None:
        """`joined` are the objects that `join` has been given in another role."""
        self.numbers.discover()
        if is_first:
            self.collected.discover()
        found: dict[str, Any] = {}
        for name, thing in (pair for frame in script_frames() for pair in variables_of(frame).items()):
            if has_state(thing) and not issubclass(type(thing), Dataset | DataLoader | Optimizer):
                found.setdefault(f"variable {name}", thing)
        self._kept = {
            name: own for name, own in self._kept.items() if own.given or found.get(name) is own.thing
        }
        known = {*map(id, (*joined, *self.things))}
        for name, thing in found.items():
            if id(thing) in known or (hasattr(type(thing), "__iter__") and not isinstance(thing, nn.Module)):
                continue
            known.add(id(thing))
            try:
                own = _Kept(name, thing, self._addresses(), given=False, is_own=is_first)
            except Exception:  # It was only guessed to be state, and this is a kind that cannot be stored.
                continue
            if own.values or not isinstance(thing, nn.Module):
                self._kept[name] = own

    def export(self, tensors: dict[str, Tensor], *, only: Collection[str] | None = None) -> dict[str, Any]:
        """Returns the objects' plain values, and adds their tensors to `tensors`, uncopied."""
        exported = {}
        for name, own in self._kept.items():
            if only is None or name in only:
                values, found = own.export()
                if only is not None or not own.is_constant(found):
                    exported[name] = {"values": values, "start": own.start if not own.values else ""}
                    tensors |= found
        return exported

    def load(self, exported: Mapping[str, Any], tensors: Mapping[str, Tensor], device: Any) -> None:
        for name, stored in exported.items():
            if name not in self._kept and not name.startswith("variable "):
                raise InputError(
                    f"the job has the state {name!r}, and this script lacks it; pass it in state="
                )
            if name in self._kept:
                self._kept[name].load(stored["values"], tensors, device)

    def rescheduled(self, exported: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the schedulers that the script steps itself, and has built otherwise than the run had."""
        return {
            name: own.thing
            for name, own in self._kept.items()
            if hasattr(own.thing, "optimizer")
            and exported.get(name, {}).get("start") not in (None, own.start)
        }

    def idle_schedulers(self) -> list[str]:
        """Returns the names of the schedulers that were not given, and that the script has never stepped."""
        return [
            name
            for name, own in self._kept.items()
            if isinstance(own.thing, LRScheduler) and not own.given and own.thing.last_epoch <= 0
        ]

    def without_tensors(self) -> list[str]:
        return [name for name, own in self._watched() if not own.values]

    def at_most(self, values: int) -> list[str]:
        return [name for name, own in self._watched() if own.values <= values]

    def settled(self) -> list[str]:
        return [name for name, own in self._kept.items() if isinstance(own.thing, Settled)]

    def is_given(self, name: str) -> bool:
        return name in self._kept and self._kept[name].given

    def fingerprints(self) -> dict[str, object]:
        return {name: own.fingerprint() for name, own in self._watched()}

    def large_fingerprints(self) -> dict[str, object]:
        """Returns those of the objects with tensors, which a `Mark` leaves out."""
        return {name: own.fingerprint() for name, own in self._watched() if own.values}

    def digests(self, name: str) -> list[int]:
        return digests(self._kept[name].export()[1].values())

    def set_values(self, values: Mapping[str, Any]) -> None:
        """The script may hold on to the dict, so it stays the same one."""
        values = copy_of(values)
        self.values.clear()
        self.values.update(values)

    def _watched(self) -> list[tuple[str, _Kept]]:
        return [(name, own) for name, own in self._kept.items() if not isinstance(own.thing, Settled)]

    def _addresses(self) -> set[int]:
        return {own.data_ptr() for own in self._model.state_dict().values() if type(own) is Tensor}
