"""Gives all copies of a script the same first random numbers, as if they were one process.

Without that, an unseeded `random_split` would give each worker, and each restart, another training set.
A script that seeds the generators itself overrules this.
"""

import importlib.util
import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np


class _SeedTorchOnImport:
    """Importing PyTorch takes seconds, and a script may set its variables first or never use it."""

    def __init__(self, seed: int) -> None:
        self._seed, self._looking = seed, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    module.manual_seed(self._seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


def seed_script(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):  # A site's start-up file has imported it.
        torch.manual_seed(seed)
    else:
        sys.meta_path.insert(0, _SeedTorchOnImport(seed))
