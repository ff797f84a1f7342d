"""The script's variables, and the running numbers among them: a step counter, say, or a best score."""

import ctypes
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

import pscluster
from pscluster.worker.torch.state.plain import from_plain, to_plain

_OWN_CODE = tuple({str(Path(pscluster.__file__).parent / "worker"), str(Path(__file__).resolve().parents[2])})
_LOCALS_ARE_COPIES = sys.version_info < (3, 13)
_SELF = "self."
_MISSING = object()


def script_frames() -> Iterator[FrameType]:
    """Yields the frames of the script's functions that have led to this call, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN_CODE):
            yield frame
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_top else frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Returns a frame's variables, and the attributes of its `self`."""
    variables = dict(frame.f_locals)
    _drop_copy(frame)
    attributes = getattr(variables.get("self"), "__dict__", {})
    return variables | {f"{_SELF}{name}": value for name, value in attributes.items()}


def _drop_copy(frame: FrameType) -> None:
    """A copy of a function's variables would keep the last batch's tensors alive. A debugger needs it."""
    if _LOCALS_ARE_COPIES and frame.f_locals is not frame.f_globals and not sys.gettrace():
        frame.f_locals.clear()


def _assign(frame: FrameType, name: str, value: Any) -> None:
    variables = frame.f_locals
    if name.startswith(_SELF):
        vars(variables["self"])[name.removeprefix(_SELF)] = value
    else:
        variables[name] = value
        if _LOCALS_ARE_COPIES:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _drop_copy(frame)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


def _may_run(value: Any) -> bool:
    if type(value) is Tensor:
        return not (value.dim() or value.is_complex())
    return value is None or _is_number(value)


class RunningNumbers:
    """Owns the first values of the variables that held a number or None when a loop began.

    A worker that joins or resumes has not run the lines that changed them, so it takes the job's values. It
    does so only where its own first value is the job's: that leaves out a clock's reading, a number that
    belongs to one worker, and a setting that was changed for a resume. No frame is kept, since that would
    keep its tensors too.
    """

    def __init__(self) -> None:
        self._names: dict[CodeType, dict[str, str]] = {}
        """For each of the script's functions, its variables' names by their keys."""
        self._first: dict[str, Any] = {}
        self._taken: dict[str, Any] = {}
        """The values that have come from the job."""

    def discover(self) -> None:
        for frame in script_frames():
            code = frame.f_code
            for name, value in variables_of(frame).items():
                if (value is None or _is_number(value)) and not name.startswith("_"):
                    key = f"{Path(code.co_filename).name}:{code.co_qualname}:{name}"
                    self._names.setdefault(code, {})[key] = name
                    self._first.setdefault(key, value)

    def read(self) -> dict[str, Any]:
        """Returns the present values of those whose function is running."""
        values: dict[str, Any] = {}
        for frame in script_frames():
            if names := self._names.get(frame.f_code):
                variables = variables_of(frame)
                values |= {key: variables.get(name, _MISSING) for key, name in names.items()}
        return {key: value for key, value in values.items() if _may_run(value)}

    def write(self, values: Mapping[str, Any]) -> None:
        now = self.read()
        changes = {key: value for key, value in values.items() if key in now and now[key] is not value}
        for frame in script_frames() if changes else ():
            for key, name in self._names.get(frame.f_code, {}).items():
                if key in changes:
                    _assign(frame, name, changes[key])

    def export(self, values: Mapping[str, Any], tensors: dict[str, Tensor] | None) -> dict[str, Any]:
        """Returns each one's first and present value as plain values."""
        return {key: to_plain([self._first[key], value], key, tensors) for key, value in values.items()}

    def changed(self) -> dict[str, Any]:
        return {key: value for key, value in self.read().items() if not self._is_first(key, value)}

    def adopt(self, exported: Mapping[str, Any], tensors: Mapping[str, Tensor], device: Any) -> None:
        pairs = {key: from_plain(pair, tensors, device) for key, pair in exported.items()}
        taken = {key: now for key, (first, now) in pairs.items() if self._is_first(key, first)}
        self._taken |= taken
        self.write(taken)

    def inherit(self, exported: Mapping[str, Any]) -> None:
        """A new chief takes those that it has not changed, since only the former chief may have done so."""
        own = {key for key, now in self.changed().items() if now is not self._taken.get(key, _MISSING)}
        self.adopt({key: pair for key, pair in exported.items() if key not in own}, {}, "cpu")

    def _is_first(self, key: str, value: Any) -> bool:
        return key in self._first and not isinstance(value, Tensor) and bool(self._first[key] == value)
