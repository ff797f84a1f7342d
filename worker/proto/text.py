"""Reads protobuf's text format into blocks that know each field's line, and which fields were looked at."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format

from pscluster.common.errors import InputError
from pscluster.common.spec.text import read_text_file
from pscluster.common.spec.validate import nearest
from pscluster.worker.proto.binary import text_of

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_WORDS = 12
"""If an enum has more words than this, a message names only the nearest one."""

_CLOSING = {"{": "}", "<": ">"}
_STRAYS = {
    "/": "a comment begins with #",
    "<": "if this is a saved web page or has a merge's conflict marks, fetch the raw file",
}
_FLOAT_LIMIT = float(np.finfo(np.float32).max)


class FileLine(NamedTuple):
    """A line of one of Caffe's or SINGA's files."""

    file: str
    line: int = 0
    """This is 0 in a binary file, or for the file as a whole."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Block:
    """A message. `block.NAME` is a field's value or default, or the list of a repeated field.

    An inner message is a block, which is empty if it was not given. An enum is its word. A float is the
    shortest decimal of its float32, so that 0.01 stays 0.01.
    """

    def __init__(self, descriptor: Any, place: FileLine) -> None:
        self._descriptor, self._place = descriptor, place
        self._values: dict[str, list[tuple[Any, int]]] = {}
        self._unknown: list[tuple[FileLine, str]] = []
        self._read: set[str] = set()

    @classmethod
    def of(cls, message: Any, file: str) -> "Block":
        """Returns the block of a message that was read in binary."""
        block = cls(message.DESCRIPTOR, FileLine(file))
        for field, given in message.ListFields():
            block._values[field.name] = [
                (cls.of(value, file) if field.message_type else _plain(field, value), 0)
                for value in (given if _repeats(field) else [given])
            ]
        return block

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._descriptor.fields_by_name:
            raise AttributeError(name)
        field = self._descriptor.fields_by_name[name]
        self._read.add(name)
        values = [value for value, _ in self._values.get(name, ())]
        if _repeats(field):
            return values
        if values:
            return values[0]
        if field.message_type:
            return Block(field.message_type, self._place)
        return _plain(field, field.default_value)

    def has(self, name: str) -> bool:
        """Tells whether the file gives this field."""
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        """Returns a field's value if the file gives it, and otherwise `default` instead of the schema's."""
        return getattr(self, name) if self.has(name) else default

    def place(self, name: str = "", index: int = 0) -> FileLine:
        """Returns the place of a field, or that of the block if the file does not give the field."""
        values = self._values.get(name, ())
        return FileLine(self._place.file, values[index][1]) if index < len(values) else self._place

    def ignore(self, *names: str) -> None:
        """Marks fields that cannot change a result as read, with all that is in them."""
        self._read.update(names)
        for name, inner in self._inner():
            if name in names:
                inner.ignore(*inner._values)

    def unknown(self, *, deep: bool = True) -> Iterator[tuple[FileLine, str]]:
        """Yields a fault for each field that is not in the schema, has a wrong value or is given twice."""
        yield from self._unknown
        if deep:
            for _, inner in self._inner():
                yield from inner.unknown()

    def unread(self) -> Iterator[tuple[FileLine, str]]:
        """Yields the names of the fields that the file gives and that nothing has asked for, at any depth."""
        yield from ((self.place(name), name) for name in self._values if name not in self._read)
        for name, inner in self._inner():
            if name in self._read:
                yield from inner.unread()

    def declared(self, name: str, place: FileLine) -> Any:
        """Returns the schema's field for a name that the parser met. Without one, it notes a fault."""
        fields = self._descriptor.fields_by_name
        if name not in fields:
            close = nearest(name, fields) if len(self._unknown) < 20 and not name.startswith("[") else None
            close = close if close and len(name) - len(close) < 4 else None  # Not `type` for `eval_type`.
            hint = f"did you mean `{close}`?" if close else "remove it if the job can do without"
            self._unknown.append((place, f"`{name}` is not a supported field; {hint}"))
        return fields.get(name)

    def take(self, field: Any, value: Any, place: FileLine, written: str) -> None:
        """Keeps a value from the parser, which gives None if what is `written` is not of the field's type."""
        if value is None:
            self._unknown.append((place, f"`{field.name}` {_misfit(field, written)}"))
        elif self.has(field.name) and not _repeats(field):
            first = self.place(field.name).line
            self._unknown.append((place, f"`{field.name}` is given twice, first on line {first}; keep one"))
        else:
            self._values.setdefault(field.name, []).append((value, place.line))

    def _inner(self) -> Iterator[tuple[str, "Block"]]:
        for name, values in self._values.items():
            yield from ((name, value) for value, _ in values if isinstance(value, Block))


def _repeats(field: Any) -> bool:
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if field.type == field.TYPE_STRING:
        return text_of(value)
    return float(str(np.float32(value))) if field.type == field.TYPE_FLOAT else value


def load_text(path: Path | str) -> str:
    """Returns the text of a file in text format. Raises InputError."""
    return read_text_file(path, MAX_BYTES, "a file in text format")


def parse_text(text: str, message: Any, file: str) -> Block:
    """Parses text as the class `message`. Broken syntax raises InputError; `Block.unknown` has the rest."""
    block = Block(message.DESCRIPTOR, FileLine(file))
    _Parser(text, file).fill(block, "", 0)
    return block


class _Parser:
    """Fills blocks for `parse_text`.

    The library's own parser stops at the first unknown field and keeps no lines, so this drives its tokenizer
    instead.
    """

    def __init__(self, text: str, file: str) -> None:
        self._file, self._line, self._values = file, 0, 0
        self._tokens: Any = text_format.Tokenizer(self._lines(text))

    def _lines(self, text: str) -> Iterator[str]:
        """Yields the lines and notes their numbers. The tokenizer takes a line only for its next token."""
        for self._line, line in enumerate(text.split("\n"), 1):
            yield line

    def _fail(self, text: str, line: int = 0) -> InputError:
        return InputError(f"{self._file}:{line or self._line}: {text}")

    def _found(self) -> str:
        return repr(self._tokens.token[:40]) if self._tokens.token else "the end of the file"

    def fill(self, block: Block | None, closing: str, depth: int) -> None:
        """Reads fields into `block`, up to `closing`. Without a block, they are passed over."""
        tokens, opened = self._tokens, self._line
        if depth > MAX_DEPTH:
            raise self._fail(f"nested more than {MAX_DEPTH} levels deep")
        if closing:
            tokens.NextToken()
        while tokens.token != closing:
            if tokens.AtEnd():
                raise self._fail(
                    f"the block that begins here has no `{closing}`; is the file cut off?", opened
                )
            self._field(block, depth)
            tokens.TryConsume(",") or tokens.TryConsume(";")
        tokens.NextToken()

    def _field(self, block: Block | None, depth: int) -> None:
        tokens, line = self._tokens, self._line
        name = self._name()
        field = block.declared(name, FileLine(self._file, line)) if block else None
        if not tokens.TryConsume(":") and tokens.token not in ("{", "<", "["):
            raise self._fail(f"expected `:` or `{{` after {name}, not {self._found()}", line)
        if not tokens.TryConsume("["):
            return self._value(block, field, line, depth)
        while not tokens.TryConsume("]"):
            self._value(block, field, self._line, depth)
            if not tokens.TryConsume(",") and tokens.token != "]":
                raise self._fail(f"expected `,` or `]` in the list of {name}, not {self._found()}")

    def _name(self) -> str:
        tokens = self._tokens
        if tokens.TryConsume("["):  # An extension, which belongs to somebody's own C++ class.
            name = "["
            while not name.endswith("]") and tokens.token and len(name) < 200:
                name += tokens.token
                tokens.NextToken()
            return name
        if not (name := str(tokens.token)).isidentifier():
            cure = _STRAYS.get(name, "check the braces and quotes")
            raise self._fail(f"expected a field's name, not {self._found()}; {cure}")
        tokens.NextToken()
        return name[:100]

    def _value(self, block: Block | None, field: Any, line: int, depth: int) -> None:
        place, found = FileLine(self._file, line), self._found()
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._fail(f"more than {MAX_VALUES:,} values, the limit for a file in text format")
        value: Any
        if closing := _CLOSING.get(self._tokens.token):
            value = Block(field.message_type, place) if field and field.message_type else None
            self.fill(value, closing, depth + 1)
        else:
            value = self._scalar(field)
        if block and field:
            block.take(field, value, place, found)

    def _scalar(self, field: Any) -> Any:
        """Reads one value. Returns None if it is not of the field's type."""
        tokens, word = self._tokens, self._tokens.token
        if word[:1] in ("'", '"'):
            try:
                data = tokens.ConsumeByteString()
            except (text_format.ParseError, UnicodeError):
                raise self._fail("this text lacks its closing quote, or has a stray backslash") from None
            return _plain(field, data) if field and field.cpp_type == field.CPPTYPE_STRING else None
        if not (word[:1].isalnum() or word[:1] in ("+", "-", ".", "_")):
            raise self._fail(f"expected a value, not {self._found()}; text needs straight quotes")
        tokens.NextToken()
        try:
            return _word(field, word) if field else None
        except ValueError:
            return None


def _word(field: Any, word: str) -> Any:
    parse: Any = text_format
    if field.enum_type:
        return _plain(field, parse.ParseEnum(field, word))
    if field.type == field.TYPE_BOOL:
        return parse.ParseBool(word)
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        value = parse.ParseFloat(word)
        return _plain(field, value) if math.isfinite(value) and abs(value) <= _FLOAT_LIMIT else None
    if field.type in (field.TYPE_INT32, field.TYPE_INT64, field.TYPE_UINT32, field.TYPE_UINT64):
        signed = field.type in (field.TYPE_INT32, field.TYPE_INT64)
        return parse.ParseInteger(word, signed, field.type in (field.TYPE_INT64, field.TYPE_UINT64))
    return None


def _misfit(field: Any, found: str) -> str:
    words = [word.name for word in field.enum_type.values] if field.enum_type else []
    if len(words) > MAX_WORDS and (close := nearest(found.strip("'\""), words)):
        return f"cannot be {found}; did you mean {close}, without quotes?"
    expected = {
        field.CPPTYPE_ENUM: f"one of {', '.join(words)}, without quotes",
        field.CPPTYPE_MESSAGE: "a block in { }",
        field.CPPTYPE_STRING: "text in quotes",
        field.CPPTYPE_BOOL: "true or false",
        field.CPPTYPE_FLOAT: "a finite number",
        field.CPPTYPE_DOUBLE: "a finite number",
        field.CPPTYPE_UINT32: "a whole number from 0 on",
        field.CPPTYPE_UINT64: "a whole number from 0 on",
    }
    return f"must be {expected.get(field.cpp_type, 'a whole number')}, not {found}"
