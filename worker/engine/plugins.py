"""Runs the Python files in `model.plugins`, which register layer types."""

import hashlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from pscluster.common.errors import InputError


def load_plugins(paths: Sequence[str]) -> None:
    """Each file runs once in a process, wherever its copies lie. Raises InputError if one fails."""
    for index, path in enumerate(paths):
        key = ("model", "plugins", index)
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}", key=key) from None
        name = f"pscluster_plugin_{hashlib.sha256(source).hexdigest()[:16]}"
        if name in sys.modules:
            continue
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = path
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[name]
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
            ]
            line = lines[-1] if lines else getattr(error, "lineno", None) or 1
            raise InputError(
                f"{path}:{line}: {type(error).__name__}: {error}; correct the file", key=key
            ) from None
