"""Builds protobuf message classes from a compact text, so that no compiler and no generated code is needed.

    enum Pool: MAX AVE LAST=9          numbered from 0, or from the last number given
    Window: 1 pool Pool, 2 stride uint32 = 1, 3 pad uint32*,
        4 weights float[], 5 inner Window

`*` repeats a field, and `[]` also packs it when written; both forms are always read. A line that is
indented goes on with the one before, and `#` begins a comment. Fields are optional, as in proto2.
"""

import functools
import re
from typing import Any

_FIELD = re.compile(r"(\d+) +(\w+) +(\w+)(\*|\[\])?(?: *= *(\S+))?")
_SCALARS = ("double", "float", "int32", "int64", "uint32", "uint64", "bool", "string", "bytes")


class Schema:
    """`schema.Window` is a message class. Nothing is imported or built until one is asked for."""

    def __init__(self, package: str, text: str) -> None:
        self._package, self._text = package, text

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from google.protobuf.message_factory import GetMessageClass

        found = GetMessageClass(self._pool.FindMessageTypeByName(f"{self._package}.{name}"))
        setattr(self, name, found)
        return found

    @functools.cached_property
    def _pool(self) -> Any:
        from google.protobuf import descriptor_pb2, descriptor_pool

        text = re.sub(r"\n +", " ", re.sub(r"#.*", "", self._text))
        entries = [line.partition(":")[::2] for line in text.splitlines() if line.strip()]
        enums = {head.split()[1] for head, _ in entries if head.startswith("enum ")}
        file = descriptor_pb2.FileDescriptorProto(name=f"{self._package}.proto", package=self._package)
        for head, body in entries:
            message = file.message_type.add(name=head.split()[-1])
            if head.startswith("enum "):  # Each in a message of its own, so that two may have one word.
                _add_words(message.enum_type.add(name="Word"), body.split())
            else:
                for entry in filter(str.strip, body.split(",")):
                    self._add_field(message.field.add(), entry.strip(), enums)
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(file.SerializeToString())
        return pool

    def _add_field(self, field: Any, entry: str, enums: set[str]) -> None:
        if not (match := _FIELD.fullmatch(entry)):
            raise ValueError(f"the schema {self._package} has the malformed field {entry!r}")
        number, field.name, kind, repeat, default = match.groups()
        field.number, field.label = int(number), field.LABEL_REPEATED if repeat else field.LABEL_OPTIONAL
        if kind in _SCALARS:
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        elif kind in enums:
            field.type, field.type_name = field.TYPE_ENUM, f".{self._package}.{kind}.Word"
        else:
            field.type, field.type_name = field.TYPE_MESSAGE, f".{self._package}.{kind}"
        if repeat == "[]":
            field.options.packed = True
        if default is not None:
            field.default_value = default


def _add_words(enum: Any, words: list[str]) -> None:
    number = -1
    for word in words:
        name, _, given = word.partition("=")
        number = int(given) if given else number + 1
        enum.value.add(name=name, number=number)
