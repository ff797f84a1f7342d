"""A script's callbacks run on every worker, since they may steer the training. Only the chief's are heard."""

import builtins
import contextlib
import io
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.plain import to_plain


class _Nowhere(io.TextIOWrapper):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())

    def write(self, text: str) -> int:
        return len(text)


class Voice:
    """Keeps what callbacks print, and what they append to files, from being repeated by every worker."""

    def __init__(self, is_heard: Callable[[], bool]) -> None:
        self._is_heard, self._nowhere = is_heard, _Nowhere()

    @contextlib.contextmanager
    def speaking(self) -> Iterator[None]:
        """Surrounds a call of callbacks. A file that they keep open is written once this worker is heard."""
        if self._is_heard():
            yield
            return
        plain = builtins.open
        builtins.open = io.open = lambda *args, **options: self.gate(plain(*args, **options))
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
    """

    def __init__(self, thing: object, model: nn.Module, leave_out: Collection[str] = ()) -> None:
        self._thing, self._model, self._leave_out = thing, model, leave_out
        self._first = {name: text for name, (_, text) in self._plain().items()}

    def state_dict(self) -> dict[str, Any]:
        pairs = self._plain().items()
        return {name: value for name, (value, text) in pairs if not text or text != self._first.get(name)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        attributes = vars(self._thing)
        for name, value in state.items():
            own = attributes.get(name)
            if isinstance(own, nn.Module):
                own.load_state_dict(value)
            elif isinstance(own, list | dict | set) and isinstance(own, type(value)):
                own.clear()  # The script may hold it too, and a defaultdict must stay one.
                own.extend(value) if isinstance(own, list) else own.update(value)
            else:
                attributes[name] = value

    def _plain(self) -> dict[str, tuple[Any, str]]:
        """Returns each attribute's value; and that as text, unless it has tensors."""
        found, of_model = {}, None
        for name, value in vars(self._thing).items():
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
                of_model = {
                    own.data_ptr() for own in self._model.state_dict().values() if type(own) is Tensor
                }
            is_shared = any(own.data_ptr() in (of_model or ()) for own in tensors.values())
            if not (is_shared or any(map(callable, tree_leaves(value)))):
                found[name] = value, "" if tensors else text
        return found
