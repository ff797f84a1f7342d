"""Tells a script that begins to train with a framework, but not in the job, which line it lacks."""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pscluster.common.errors import InputError

log = logging.getLogger(__name__)


class _Start(NamedTuple):
    """The method with which a framework begins to train."""

    kind: str
    method: str
    cure: str


_LIGHTNING = _Start("Trainer", "fit", "give the Trainer `strategy=pscluster.lightning.Strategy()`")
_STARTS = {
    "transformers.trainer": _Start(
        "Trainer", "train", "add `pscluster.transformers.distribute(trainer)` before `trainer.train()`"
    ),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
    "accelerate.accelerator": _Start(
        "Accelerator", "backward", "import its class with `from pscluster.accelerate import Accelerator`"
    ),
}
_ENTRIES = ("pscluster.torch", "pscluster.worker.script.client", "pscluster.accelerate")
_NAMES_AN_ENTRY = re.compile(
    r"pscluster\.(torch|accelerate)|from pscluster import [^\n]*torch|\bClient\b|distribute\(|\bStrategy\("
)


class MissingLine:
    """Owns a wrapper around each of those methods, from the framework's import until the script joins.

    It is a finder on `sys.meta_path`, and so imports nothing itself.
    """

    def __init__(self, script: Path, has_framework: Callable[[], bool]) -> None:
        self._script, self._has_framework = script, has_framework
        self._undo, self._is_watching = contextlib.ExitStack(), False

    def watch(self) -> None:
        self._is_watching = True
        sys.meta_path.insert(0, self)
        for name in _STARTS.keys() & sys.modules.keys():
            self._wrap(sys.modules[name])

    def close(self) -> None:
        self._is_watching = False
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        self._undo.close()

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name not in _STARTS:
            return None
        finders = (own for own in sys.meta_path if own is not self and hasattr(own, "find_spec"))
        spec = next(filter(None, (own.find_spec(name, *args) for own in finders)), None)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # Then it loads no other module.
            plain = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                plain(module)
                self._wrap(module)

            loader.exec_module = exec_module
        return spec

    def _wrap(self, module: ModuleType) -> None:
        start = _STARTS[module.__name__]
        kind = getattr(module, start.kind, None)
        if not (self._is_watching and (plain := getattr(kind, start.method, None))):
            return

        @functools.wraps(plain)
        def method(own: Any, *args: Any, **options: Any) -> Any:
            if self._is_watching:
                self._check(own, start)
            return plain(own, *args, **options)

        def unwrap() -> None:
            if getattr(kind, start.method) is method:  # Another's wrapper around this one stays.
                setattr(kind, start.method, plain)

        setattr(kind, start.method, method)
        self._undo.callback(unwrap)

    def _check(self, trainer: Any, start: _Start) -> None:
        kinds = (*type(trainer).__mro__, *type(getattr(trainer, "strategy", None)).__mro__)
        if self._has_framework() or any(own.__module__.startswith("pscluster.") for own in kinds):
            return
        call = f"{start.kind}.{start.method}()"
        if not self._may_join_later():
            raise InputError(
                f"the script calls {call} outside the job, so each worker would train a model of its own; "
                f"{start.cure}"
            )
        log.warning("%s trains on this worker alone. If that is the job's model, %s", call, start.cure)
        self.close()

    def _may_join_later(self) -> bool:
        """The model may be an auxiliary one. An import further down shows only in the script's text."""
        if any(name in sys.modules for name in _ENTRIES):
            return True
        texts = [self._script.read_text(errors="replace")]
        for name in set(re.findall(r"(?:import|from) +([\w.]+)", texts[0])):
            stem = self._script.parent.joinpath(*name.split("."))
            for path in (Path(f"{stem}.py"), *stem.glob("*.py")):
                with contextlib.suppress(OSError):
                    texts.append(path.read_text(errors="replace"))
        return any("pscluster" in text and _NAMES_AN_ENTRY.search(text) for text in texts)
