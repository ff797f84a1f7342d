"""Finds the file that `python -m` would run, without importing any of its packages."""

import copy
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from pscluster.common.errors import InputError


def module_file(name: str, folder: str) -> str:
    """Looks in `folder` and then among the installed packages. Raises InputError, with a key of the job."""
    first, *rest = parts = name.split(".")
    if not all(parts) or "/" in name or name.endswith(".py"):
        raise InputError(
            "write the module's name with dots and without .py, as in pkg.train", key=("module",)
        )
    if not os.path.isdir(folder):
        raise InputError(
            f"{folder} is not a folder. With `module`, this key is the folder from which the module is run; "
            "correct it, or remove one of the two",
            key=("script",),
        )
    found = _top_level(first, folder)
    for part in rest:
        found = found and _within(found, part)
    if found is None:
        raise InputError(
            f"there is no module {name} in {folder} or among the installed packages; "
            f"correct the name, install it, or start from the folder that holds {first}",
            key=("module",),
        )
    if found.submodule_search_locations is not None and (found := _within(found, "__main__")) is None:
        raise InputError(
            f"{name} is a package with no __main__.py; name one of its modules, as in {name}.train",
            key=("module",),
        )
    if not (found.origin and found.origin.endswith(".py")):
        raise InputError(f"{name} has no Python source to run; name your training module", key=("module",))
    return found.origin


def _top_level(name: str, folder: str) -> ModuleSpec | None:
    sys.path.insert(0, folder)
    try:
        found = importlib.util.find_spec(name)
        if found and found.origin is None:  # A namespace package's folders would change with `sys.path`.
            found = copy.copy(found)
            found.submodule_search_locations = list(found.submodule_search_locations or ())
        return found
    except ValueError:  # It is `__main__`.
        return None
    finally:
        sys.path.remove(folder)


def _within(package: ModuleSpec, name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, list(package.submodule_search_locations or ()))
