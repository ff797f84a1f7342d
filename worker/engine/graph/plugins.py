"""Runs the Python files in `model.plugins`, which register layer types, and names the faults in them."""

import functools
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.engine.layers.base import LAYERS, Call, Layer

Method = Callable[..., Any]


def load_plugins(paths: Sequence[str]) -> None:
    """Runs each file once in a process, wherever its copies lie. Raises InputError if one fails."""
    for index, path in enumerate(paths):
        key = ("model", "plugins", index)
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            cure = "if it has moved, add --set model.plugins=FILE"
            raise InputError(f"cannot read {path}: {error.strerror}; {cure}", key=key) from None
        name = f"pscluster_plugin_{hashlib.sha256(source).hexdigest()[:16]}"
        if name in sys.modules:
            continue
        module = sys.modules[name] = ModuleType(name)
        module.__file__, before = path, set(LAYERS)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            for kind in LAYERS.keys() - before:
                _guard(LAYERS[kind], path)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            for kind in LAYERS.keys() - before:
                del LAYERS[kind]
            raise InputError(_fault(error, path), key=key) from None


def _fault(error: BaseException, path: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    line = lines[-1] if lines else getattr(error, "lineno", None)
    return f"{path}{f':{line}' if line else ''}: {type(error).__name__}: {error}; correct the file"


def _guard(kind: type[Layer[Any]], path: str) -> None:
    """Wraps the methods that the file defines in checks.

    A `forward` that returned its result, as in PyTorch, would otherwise give garbage silently.
    """
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise TypeError(f"{kind.__name__} must be a subclass of pscluster.layers.Layer")
    if inspect.isabstract(kind):
        raise TypeError(f"{kind.__name__} must define {' and '.join(sorted(kind.__abstractmethods__))}")
    for name, wrap in (("set_up", _setting_up), ("forward", _filling), ("backward", _filling)):
        code = getattr(method := getattr(kind, name), "__code__", None)
        if code and code.co_filename == path:
            setattr(kind, name, functools.wraps(method)(wrap(method, path, f"{path}:{code.co_firstlineno}")))


def _setting_up(method: Method, path: str, place: str) -> Method:
    def set_up(self: Layer[Any]) -> Any:
        try:
            shape = method(self)
        except InputError:
            raise
        except Exception as error:
            raise InputError(_fault(error, path)) from None
        if not (isinstance(shape, tuple | list) and all(hasattr(side, "__index__") for side in shape)):
            raise InputError(
                f"{place}: set_up returns {shape!r}; return one sample's shape, a tuple of whole numbers"
            )
        for tensor in self.tensors:
            if hasattr(tensor.init, "ndim") and not isinstance(tensor.init, float):
                raise InputError(
                    f"{place}: {tensor.spec.name} cannot start as an array; give add_tensor a float or a "
                    "scheme's name, or put the values in model.weights"
                )
        return shape

    return set_up


def _filling(method: Method, path: str, place: str) -> Method:
    def fill(self: Layer[Any], call: Call) -> None:
        arrays = [call.output, *call.dx, *call.grads]
        try:
            returned = method(self, call)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise InputError(_fault(error, path)) from None
        kept = list(map(id, arrays)) == list(map(id, [call.output, *call.dx, *call.grads]))
        if not (kept and any(returned is array for array in (None, *arrays))):
            target = "call.output" if method.__name__ == "forward" else "call.dx[0]"
            raise InputError(
                f"{place}: {method.__name__} {'returns its result' if kept else 'replaces an array'}, which "
                f"nothing would read; write into the call's arrays, as in {target}[...] = VALUES"
            )

    return fill
