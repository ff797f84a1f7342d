"""The script's variables, and the running numbers among them: a step counter, say, or a best score."""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import pscluster
from pscluster.worker.torch.state.plain import to_plain

_OWN_CODE = tuple({str(Path(pscluster.__file__).parent / "worker"), str(Path(__file__).resolve().parents[2])})
_LOCALS_ARE_COPIES = sys.version_info < (3, 13)
_SELF = "self."
_MISSING = object()
_NUMBER, _WHERE_IT_COMPUTES, _ON_THE_HOST = range(3)
"""The kinds of a running number. The last two are tensors."""


def pass_over_package(module: ModuleType) -> None:
    """From now on, this package's functions are not taken for the script's."""
    global _OWN_CODE
    _OWN_CODE = tuple({*_OWN_CODE, *(f"{folder}{os.sep}" for folder in module.__path__)})


def script_frames() -> Iterator[FrameType]:
    """Yields the frames of the script's functions that have led to this call, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN_CODE):
            yield frame
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_top else frame.f_back


def key_of(frame: FrameType, name: str) -> str:
    """Returns a name for one of the frame's variables that is the same on every worker."""
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_qualname}:{name}"


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Returns a frame's variables, and the attributes of its `self`."""
    variables = dict(frame.f_locals)
    _drop_copy(frame)
    attributes = getattr(variables.get("self"), "__dict__", {})
    return variables | {f"{_SELF}{name}": value for name, value in attributes.items()}


def _drop_copy(frame: FrameType) -> None:
    """A copy of a function's variables would keep the last batch's tensors alive.

    But a debugger needs it, and so does a script that holds the result of `locals()`.
    """
    if _LOCALS_ARE_COPIES and frame.f_locals is not frame.f_globals and not sys.gettrace():
        copy = frame.f_locals
        if sys.getrefcount(copy) <= 3:  # The frame's reference, `copy`, and the argument.
            copy.clear()


def assign(frame: FrameType, name: str, value: Any) -> None:
    variables = frame.f_locals
    if name.startswith(_SELF):
        vars(variables["self"])[name.removeprefix(_SELF)] = value
    else:
        variables[name] = value
        if _LOCALS_ARE_COPIES:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    del variables
    _drop_copy(frame)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


def _may_run(value: Any) -> bool:
    if type(value) is Tensor:
        return not (value.dim() or value.is_complex())
    return value is None or _is_number(value)


def _kind(value: Any) -> int:
    """A worker without a GPU cannot tell where one that has a GPU would keep the tensor."""
    if not isinstance(value, Tensor):
        return _NUMBER
    return _WHERE_IT_COMPUTES if value.is_cuda or not torch.cuda.is_initialized() else _ON_THE_HOST


def _of_kind(number: Any, kind: int) -> Any:
    on_gpu = kind == _WHERE_IT_COMPUTES and torch.cuda.is_initialized()
    return number if kind == _NUMBER else torch.tensor(number, device="cuda" if on_gpu else "cpu")


def _is_same(value: Any, other: Any) -> bool:
    """It never reads a tensor, which would wait for the device."""
    has_tensor = isinstance(value, Tensor) or isinstance(other, Tensor)
    return value is other or (not has_tensor and bool(value == other))


class RunningNumbers:
    """Owns the earlier values of the variables that held a number or None when a loop began.

    A worker that joins or resumes has not run the lines that changed them, so it takes the job's values. It
    does so only where its own first value is the job's: that leaves out a clock's reading, a number that
    belongs to one worker, and a setting that was changed for a resume. No frame is kept, since that would
    keep its tensors too.
    """

    def __init__(self) -> None:
        self._names: dict[CodeType, dict[str, str]] = {}
        """For each of the script's functions, its variables' names by their keys."""
        self._arguments: set[str] = set()
        self._first: dict[str, Any] = {}
        self._at_start: dict[str, Any] = {}
        """Their values when the present loop began."""
        self._taken: dict[str, Any] = {}
        """The values that have come from the job."""
        self.are_doubtful = False
        """Whether the script has run the untrained model while it caught up, as in a validation."""

    def discover(self) -> None:
        """Comes when a loop begins."""
        for frame in script_frames():
            code = frame.f_code
            for name, value in variables_of(frame).items():
                if (value is None or _is_number(value)) and not name.startswith("_"):
                    key = key_of(frame, name)
                    self._names.setdefault(code, {})[key] = name
                    self._first.setdefault(key, value)
                    if name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                        self._arguments.add(key)
        self._at_start = self.read()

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
                    assign(frame, name, changes[key])

    def export(self, changed_since: Literal["first", "start"] | None = None) -> dict[str, Any]:
        """Returns, for each, its first value, that at the loop's start, the present one, and its kind."""
        earlier = {"first": self._first, "start": self._at_start, None: {}}[changed_since]
        return {
            key: to_plain([self._first[key], self._at_start.get(key), now, _kind(now)], key)
            for key, now in self.read().items()
            if not _is_same(now, earlier.get(key, _MISSING))
        }

    def adopt(self, exported: Mapping[str, Any]) -> None:
        """Takes the job's values, except where the script has set another on its way here.

        That may be a new setting for a later phase. But it may not, if it comes from the untrained model.
        """
        own, taken = self.read(), {}
        for key, (first, start, now, kind) in exported.items():
            if key not in own or not _is_same(first, self._first[key]):
                continue
            is_stale = self.are_doubtful or _is_same(own[key], self._taken.get(key, first))
            if _is_same(own[key], start) or (is_stale and key not in self._arguments):
                taken[key], self._at_start[key] = _of_kind(now, kind), start
        self._taken |= taken
        self.write(taken)
