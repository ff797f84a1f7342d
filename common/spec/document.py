"""Reads YAML into plain values, and remembers the line of every key.

Scalars follow YAML 1.2: `1e-3` is a number, while `no`, `off`, `010` and dates stay text until the key
that they belong to gives them a type. Values are built from PyYAML's events, so that the limits hold
before anything large exists and no tag can construct an object.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from pscluster.common.errors import Key

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with every alias expanded

_INT = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_LONGEST_NUMBER = 31  # an MD5 has 32 digits, and may look like a number
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")]
# PyYAML takes neither a tab nor a no-break space for a blank, so they become spaces. A tab that indents is
# kept for the parser to refuse, since its width is unknown. Text in quotes is kept too.
_ODD_BLANK = re.compile(
    r"""(?P<kept>^ *\t(?=[ \t]*[^\s#])|(?<![^\s\[{,])(?:"[^"\n]*"|'[^'\n]*'))|[\t\xa0]""", re.MULTILINE
)


class YamlError(ValueError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[Key, int]
    """The line, from 1, of each key and list item that is written out in the text."""


def parse_yaml(text: str) -> Document:
    """Parses one document or raises YamlError. Aliases are copies, so editing one place changes no other."""
    text = _ODD_BLANK.sub(lambda match: match["kept"] or " ", text)
    try:
        return _Builder(text).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = error.context_mark.line + 1 if error.context_mark else line
        context = f" ({error.context} that begins on line {began})" if began != line else ""
        cure = "check the indentation, the brackets and quotes, and that a space follows each colon"
        if "'\\t'" in str(error.problem):
            cure = "indent with spaces, not tabs"
        raise YamlError(f"not valid YAML: {error.problem}{context}; {cure}", line) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise YamlError(f"remove the control character U+{error.character:04X}", line) from None
    except OverflowError:  # PyYAML's answer to an escape such as \UFFFFFFFF
        raise YamlError(
            "a backslash in double quotes begins no valid character; use single quotes", 1
        ) from None


class _Builder:
    """Builds one document's values from PyYAML's events for `parse_yaml`, and enforces the limits."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, Loader=yaml.SafeLoader)
        self._lines: dict[Key, int] = {}
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def document(self) -> Document:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), ())
                if value is not None and found is not None:
                    raise YamlError("a second document begins here; remove the `---`", _line(event))
                found = found if value is None else value
        return Document(found, self._lines)

    def _count(self, depth: int, line: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise YamlError(f"nested more than {MAX_DEPTH} levels deep", line)
        if self._values > MAX_VALUES:
            raise YamlError(f"more than {MAX_VALUES:,} values, counting each use of an alias", line)

    def _value(self, event: Any, key: Key) -> Any:
        line = _line(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise YamlError(f"*{event.anchor} needs a complete &{event.anchor} above it", line)
            return self._copy(self._anchors[event.anchor], len(key), line)
        self._count(len(key), line)
        if event.tag is not None and event.tag not in _TAGS:
            raise YamlError(f"remove the tag {event.tag}; a job holds plain values only", line)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag == _TAGS[0] or (event.style is not None and event.tag is None)
            value = event.value if is_text else plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                self._lines[(*key, len(value))] = _line(item)
                value.append(self._value(item, (*key, len(value))))
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise YamlError("a key must be a word; check the brackets", _line(event))
            place = (*key, event.value)
            if event.value in own:
                twice = f"{dotted(place)} is given twice, first on line {self._lines[place]}"
                raise YamlError(f"{twice}; keep one", _line(event))
            self._lines[place] = _line(event)
            own[event.value] = self._value(next(self._events), place)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise YamlError("`<<` takes a section or a list of sections", self._lines[(*key, "<<")])
            own = other | own
        return own

    def _copy(self, value: Any, depth: int, line: int) -> Any:
        self._count(depth, line)
        if isinstance(value, dict):
            return {name: self._copy(item, depth + 1, line) for name, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, depth + 1, line) for item in value]
        return value


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def plain_scalar(text: str) -> object:
    """Returns what `text` means when it has no quotes."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if len(text) <= _LONGEST_NUMBER:
        if _INT.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text)
    return text


def dotted(key: Key) -> str:
    """Returns a key as `--set` spells it."""
    return ".".join(map(str, key))


def dump_yaml(value: object) -> str:
    """Returns YAML that `parse_yaml` reads back as `value`."""

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: yaml.SafeDumper, data: str) -> yaml.ScalarNode:
        plain = isinstance(plain_scalar(data), str) and data.isprintable()
        return dumper.represent_scalar(_TAGS[0], data, style=None if plain else '"')

    Dumper.add_representer(str, text)
    return yaml.dump(value, Dumper=Dumper, sort_keys=False, default_flow_style=None, width=110)
