"""The names that users' programs and files rely on.

A release adds its new ones to the record: python -m tests.formats.interface
"""

import importlib
import inspect
import re
import subprocess
import typing
from pathlib import Path

from pydantic import BaseModel

from pscluster.common.spec.job import JobSpec
from pscluster.worker.engine.layers.base import LAYERS
from tests.conftest import ROOT
from tests.harness import command

RECORD = Path(__file__).with_name("interface.txt")
MODULES = ("pscluster", "pscluster.layers", "pscluster.tables", "pscluster.torch")
MODULES += ("pscluster.transformers", "pscluster.lightning", "pscluster.accelerate")
COMMANDS = ("launch", "node", "status", "model", "devices", "data")
CONSTRUCTED = ("Client", "Embedding", "EmbeddingBag", "Room", "StoredTable")
MANUAL = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
DOCUMENTED = set(re.findall(r"[`.]([a-z]\w*)[`(]", MANUAL))
"""A method that the manual does not name is not public."""


def _arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name != "self" and argument.kind is not argument.VAR_KEYWORD:
            yield f"{name}({'*' if argument.kind is argument.KEYWORD_ONLY else place} {argument.name})"


def _public(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from _arguments(name, thing)
    ours = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("pscluster")]
    public = DOCUMENTED | {"__init__"} if name.endswith(CONSTRUCTED) else DOCUMENTED
    for key in {key for kind in ours for key in vars(kind)} & public:
        yield from _public(f"{name}.{key}", getattr(thing, key))


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from _public(f"{module.__name__}.{name}", getattr(module, name))


def flags(program, *words):
    text = subprocess.run([*command(program), *words, "--help"], capture_output=True, text=True).stdout
    for option in re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", text, re.MULTILINE):
        yield from (" ".join([f"ps-{program}", *words, flag]) for flag in re.findall(r"-[\w-]+", option))
    for word in re.findall(r"^  (\w+)", text.partition("Commands:")[2], re.MULTILINE):
        yield from flags(program, word)


def keys(name, kind, within=()):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{name}: {value}" for value in typing.get_args(kind))
    elif inspect.isclass(kind) and issubclass(kind, BaseModel) and kind not in within:
        for key, field in kind.model_fields.items():
            yield f"{name}.{field.alias or key}"
            yield from keys(f"{name}.{field.alias or key}", field.annotation, (*within, kind))
    else:
        for inner in typing.get_args(kind):
            yield from keys(name, inner, within)


def present():
    names = {*python_names(), *keys("job", JobSpec)}
    for kind, layer in LAYERS.items():  # The inner keys, such as a filler's, are the same in every layer.
        own = keys(kind, layer.options_class)
        names.update(name for name in own if kind == "embedding" or name.count(".") == 1)
    return names.union(*map(flags, COMMANDS))


def released():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{name}\n" for name in sorted(released() | present())))
