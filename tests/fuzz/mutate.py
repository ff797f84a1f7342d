"""Damages a file: blindly, or within its syntax, so that the damage gets past the first checks."""

import contextlib
import copy
import gzip
import json
import re

import msgspec
from google.protobuf import text_format

from pscluster.common.spec.document import dump_yaml, parse_yaml

LARGEST = 512 << 10
LONG = 100_000
"""A part is repeated to so many bytes, which shows recursion and quadratic time."""
NUMBERS = [0, 1, 2, 3, 7, -1, -2, 255, 65536, 10**6, 10**9, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**63 - 1]
FLOATS = [0.5, -0.5, 1e-45, 1e38, 1e308, float("inf"), float("nan")]
TEXTS = ["", " ", "a", "0", ".", "..", "/", "a/b", "~", "é", "²", "٣", "\0", "\n", "\x1b[0m", "%s", "a" * 300]
VALUES = [*NUMBERS, 2**64, 10**400, *FLOATS, *TEXTS, "\ud800", None, True, False, [], {}, [[]], [0], {"a": 1}]
TOKENS = [
    *map(str, [*NUMBERS, *FLOATS, *TEXTS, "9" * 5000, "1e999", "0x10", "1_0", "\\ud800", "\\U99999999"]),
    *"\"'\\#,;:=@&*!|-[]{}()<>\t\r\x1a\ufeff\u2028",
]
_TOKEN = re.compile(rb"[\w.+-]+|\s+|.", re.DOTALL)


def mutate(rng, seed, data):
    for _ in range(rng.choice([1, 1, 1, 2, 2, 4])):
        changed = None
        if rng.random() < 0.75:
            with contextlib.suppress(Exception):  # Earlier damage may have broken the syntax.
                changed = _within_syntax(rng, seed, seed.file, data)
        data = (_blindly(rng, data) if changed is None else changed)[:LARGEST]
    return data


def _within_syntax(rng, seed, name, data):
    """Returns None for a format that has no syntax to keep."""
    stem, _, suffix = name.rpartition(".")
    if suffix == "gz":
        inner = gzip.decompress(data)
        return gzip.compress(_within_syntax(rng, seed, stem, inner) or _blindly(rng, inner), 1, mtime=0)
    if suffix == "safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = _within_syntax(rng, seed, ".json", data[8:end])
        return len(header).to_bytes(8, "little") + header + data[end:]
    if suffix == "npy":
        end = 10 + int.from_bytes(data[8:10], "little")
        header = _tokens(rng, data[10:end], ["<U2", "|S1", "|b1", "<f2", ">f8", "<c8", "|O", "<u8", "True"])
        return data[:8] + len(header).to_bytes(2, "little") + header + data[end:]
    if suffix == "jsonl":
        lines = data.splitlines(keepends=True)
        at = rng.randrange(len(lines))
        return b"".join([*lines[:at], _within_syntax(rng, seed, ".json", lines[at]), b"\n", *lines[at + 1 :]])
    if suffix == "msgpack":
        return msgspec.msgpack.encode(_tree(rng, msgspec.msgpack.decode(data), seed.words))
    is_text = b"\0" not in data and not data.startswith(b"\n")
    if is_text and rng.random() < 0.25:
        return _tokens(rng, data, seed.words)
    if suffix == "json":
        return json.dumps(_tree(rng, json.loads(data), seed.words)).encode()
    if suffix == "yaml":
        return dump_yaml(_tree(rng, parse_yaml(data.decode()).value, seed.words)).encode()
    if seed.schema and suffix in ("prototxt", "conf"):
        return text_format.MessageToBytes(_fields(rng, text_format.Parse(data, seed.schema()), seed.words))
    if seed.schema:
        return _fields(rng, seed.schema.FromString(data), seed.words).SerializePartialToString()
    return _tokens(rng, data, seed.words) if is_text else None


def _blindly(rng, data):
    # Most of an LMDB's page is zeros, which nothing reads.
    places = [rng.randrange(len(data) + 1) for _ in range(rng.choice([1, 50]))]
    at = next((place for place in places if any(data[place : place + 4])), places[0])
    size = rng.choice([1, 1, 2, 4, 8])
    match rng.randrange(9):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + size :]
        case 2:
            return data[:at] + rng.randbytes(size) + data[at:]
        case 3:
            new = data[rng.randrange(len(data) + 1) :][: 4 * size]
        case 4 | 5:
            new = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        case 6 if rng.random() < 0.2:
            return data[:at] + data[at : at + size] * (LONG // size) + data[at:]
        case _:
            new = (rng.choice(NUMBERS) % 256**size).to_bytes(size, rng.choice(["little", "big"]))
    return data[:at] + new + data[at + len(new) :]


def _tokens(rng, data, words):
    parts = data.splitlines(keepends=True) if rng.random() < 0.15 else _TOKEN.findall(data)
    at, own = rng.randrange(len(parts)), rng.choice(parts)
    new = rng.choice([own, b"", rng.choice(TOKENS).encode(), rng.choice(words or TOKENS).encode()])
    if new and rng.random() < 0.02:
        new *= LONG // len(new)
    parts[at : at + rng.randrange(2)] = [new]
    return b"".join(parts)


def _places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from _places(node[key])


def _tree(rng, root, words):
    holder = [root]
    places = list(_places(holder))
    (parent, key), (donor, donated) = rng.choice(places), rng.choice(places)
    if words and rng.random() < 0.3:  # Gives a key that the file lacks a value that it may well take.
        section = rng.choice([own for own, _ in places if isinstance(own, dict)])
        value = rng.choice(rng.choice([NUMBERS, NUMBERS, FLOATS, words, [True, False]]))
        section[rng.choice(words)] = rng.choice([value, value, [value], [value, rng.choice(NUMBERS)]])
        return root
    old = parent[key]
    alike = [own for own in (*VALUES, *words) if type(own) is type(old)] or VALUES
    new = copy.deepcopy(rng.choice([*rng.choices(alike, k=2), rng.choice(VALUES), donor[donated]]))
    action = rng.randrange(6) if parent is not holder else 5
    if action == 0:
        del parent[key]
    elif action == 1 and isinstance(parent, list):
        parent.insert(key, new)
    elif action <= 2 and isinstance(parent, dict):
        parent[rng.choice(words or TEXTS)] = new
    else:
        parent[key] = new
    return holder[0]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _fields(rng, root, words):
    """Sets or clears any field that the schema has, in any of the message's blocks."""
    message = rng.choice(list(_messages(root)))
    if rng.random() < 0.3:  # The last block has the settings of the last layer.
        *_, message = _messages(root)
    given = [field for field, _ in message.ListFields()]
    field = rng.choice(rng.choice([given, given, None]) or message.DESCRIPTOR.fields)
    if field in given and rng.random() < 0.2:
        message.ClearField(field.name)
        return root
    while field.message_type:
        inner = getattr(message, field.name)
        message = inner if hasattr(inner, "ListFields") else inner.add()
        field = rng.choice(message.DESCRIPTOR.fields)
    if field.enum_type:
        value = rng.choice(field.enum_type.values).number
    elif field.cpp_type == field.CPPTYPE_STRING:
        value = rng.choice(rng.choice([TEXTS, words or TEXTS, re.findall(r'"(\w+)"', str(root)) or TEXTS]))
        value = value.encode() if field.type == field.TYPE_BYTES else value
    elif field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        value = rng.choice([*FLOATS, *NUMBERS])
    else:
        value = rng.random() < 0.5 if field.type == field.TYPE_BOOL else rng.choice(NUMBERS)
    if hasattr(held := getattr(message, field.name), "append"):
        at = rng.randrange(len(held) + 1)
        held[at : at + 1] = [value]
    else:
        setattr(message, field.name, value)
    return root
