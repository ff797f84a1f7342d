"""A script's callbacks run on every worker, since they may steer the training. Only the chief's are heard."""

import builtins
import contextlib
import inspect
import io
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.files import digests
from pscluster.worker.torch.state.plain import from_plain, to_plain


class _Nowhere(io.TextIOWrapper):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())

    def write(self, text: str) -> int:
        return len(text)


class Voice:
    """Keeps what callbacks print, and what they write to text files, from being repeated by every worker."""

    def __init__(self, is_heard: Callable[[], bool]) -> None:
        self._is_heard, self._nowhere = is_heard, _Nowhere()

    @contextlib.contextmanager
    def speaking(self) -> Iterator[None]:
        """Surrounds a call of callbacks. A file that they keep open is written once this worker is heard."""
        if self._is_heard():
            yield
            return
        plain = builtins.open

        def gated(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            """A text file may be the chief's log, so it is not emptied."""
            is_text = "b" not in mode and "+" not in mode and not isinstance(file, int)
            return self.gate(plain(file, mode.replace("w", "a") if is_text else mode, *args, **options))

        builtins.open = io.open = gated
        try:
            with contextlib.redirect_stdout(self._nowhere):
                yield
        finally:
            builtins.open = io.open = plain

    def gate(self, file: Any) -> Any:
        """Returns its argument. If that is a file in append mode, it drops what a worker writes unheard."""
        if (
            isinstance(file, io.IOBase)
            and "a" in str(getattr(file, "mode", ""))
            and "write" not in vars(file)
        ):
            write = file.write
            vars(file)["write"] = lambda data: write(data) if self._is_heard() else len(data)
        return file


class Attributes:
    """Gives a `state_dict` to an object that has none, such as a callback that counts or keeps an average.

    It has the attributes that hold plain values, tensors or modules, and that have changed since it was made.
    So a resumed script's new settings stay. Those that refer to the model's own tensors are left alone.
    The script's lists and dicts that its methods name count as attributes.
    """

    def __init__(self, thing: object, model: nn.Module, leave_out: Collection[str] = ()) -> None:
        self._thing, self._model, self._leave_out = thing, model, leave_out
        self._outer = _containers_named_by(type(thing))
        first = self._plain()
        self._first = {name: mark for name, (_, mark) in first.items()}
        self._scalars = {
            name: own.detach().clone()
            for name, (own, _) in first.items()
            if isinstance(own, Tensor) and own.numel() == 1
        }
        """A running sum returns to its first value, and is then in no `state_dict`."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, (value, mark) in self._plain().items() if mark != self._first.get(name)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        now = self._plain()
        earlier = {
            name: self._scalars[name].clone() if sums else from_plain(json.loads(text))
            for name, (text, sums) in self._first.items()
            if (not sums or name in self._scalars) and name in now and now[name][1] != (text, sums)
        }
        for name, value in (earlier | dict(state)).items():
            holder = self._outer if name in self._outer else vars(self._thing)
            holder[name] = _filled(holder.get(name), value)

    def _plain(self) -> dict[str, tuple[Any, tuple[str, list[int]]]]:
        """Returns each attribute's value, with its text and its tensors' digests, which show a change."""
        found, of_model = {}, None
        for name, value in (vars(self._thing) | self._outer).items():
            if name in self._leave_out:
                continue
            value, tensors = (
                value.state_dict() if isinstance(value, nn.Module) else value,
                dict[str, Tensor](),
            )
            try:
                text = json.dumps(to_plain(value, name, tensors))
            except InputError:
                continue
            if tensors and of_model is None:
                of_model = {own.data_ptr() for own in (*self._model.parameters(), *self._model.buffers())}
            is_shared = any(own.data_ptr() in (of_model or ()) for own in tensors.values())
            if not (is_shared or any(map(callable, tree_leaves(value)))):
                found[name] = value, (text, digests(tensors.values()))
        return found


def _containers_named_by(kind: type) -> dict[str, Any]:
    """Returns the script's own lists and dicts that a class's methods use, as one that collects losses."""
    found: dict[str, Any] = {}
    for method in (own for base in kind.__mro__ for own in vars(base).values()):
        if isinstance(method, FunctionType) and "site-packages" not in method.__code__.co_filename:
            with contextlib.suppress(ValueError):  # A variable that it shares has no value yet.
                named = inspect.getclosurevars(method)
                found |= {**named.globals, **named.nonlocals}
    return {f"the script's {name}": own for name, own in found.items() if isinstance(own, list | dict)}


def _filled(own: Any, value: Any) -> Any:
    """Returns `value` in the object's own container, since the script may hold that too."""
    if isinstance(own, nn.Module):
        own.load_state_dict(value)
    elif isinstance(own, dict) and isinstance(value, dict):
        items = {key: _filled(own.get(key), item) for key, item in value.items()}
        own.clear()
        own.update(items)
    elif isinstance(own, list) and isinstance(value, list):
        own[:] = value
    else:
        return value
    return own
