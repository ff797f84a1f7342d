"""`--set KEY=VALUE`: edits to a parsed job."""

from typing import Any

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.document import MAX_DEPTH, dotted, parse_yaml, plain_scalar
from pscluster.common.spec.text import NOT_UTF8, is_utf8

# Two ways to say one thing: setting either withdraws what the file said with the other.
_RIVALS: dict[Key, str] = {
    ("train", "steps"): "epochs",
    ("train", "epochs"): "steps",
    ("data", "test"): "holdout",
    ("data", "holdout"): "test",
    ("data", "train", "standardize"): "standardise",
    ("data", "train", "standardise"): "standardize",
}
# Sections that may be written as just their type.
_NAMED_SECTIONS: tuple[Key, ...] = (("optimizer",), ("optimizer", "schedule"))


def apply_overrides(job: dict[str, Any], texts: list[str]) -> dict[Key, str]:
    """Edits `job` in place, in order. Returns the text that set each key, the latest last."""
    applied: dict[Key, str] = {}
    for text in texts:
        try:
            key, value = _apply(job, text)
        except ValueError as error:
            raise InputError(f"--set {text}: {error}") from None
        applied.pop(key, None)
        applied[key] = text
        if value is not None:
            _withdraw_rival(job, key, applied)
    return applied


def _withdraw_rival(job: dict[str, Any], key: Key, applied: dict[Key, str]) -> None:
    for place, rival in _RIVALS.items():
        other = (*place[:-1], rival)
        if key[: len(place)] == place and not any(done[: len(other)] == other for done in applied):
            section = job
            for part in place[:-1]:
                section = section[str(part)]
            section.pop(rival, None)


def _apply(job: dict[str, Any], text: str) -> tuple[Key, Any]:
    if not is_utf8(text):
        raise ValueError(f"this {NOT_UTF8}")
    name, equals, written = text.partition("=")
    parts = name.strip().replace("[", ".").replace("]", "").split(".")
    if not equals or not all(parts):
        raise ValueError("write it as KEY=VALUE, such as cluster.workers=4")
    if len(parts) > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    if not written.strip():
        raise ValueError("the value is empty; write null to unset a key")
    value = _value(written.strip())
    key: Key = ()
    node: Any = job
    for part in parts[:-1]:
        slot = _slot(node, part, key)
        key = (*key, slot)
        child = node.get(slot) if isinstance(node, dict) else node[slot]
        if child is None:
            node[slot] = {}
        elif key in _NAMED_SECTIONS and isinstance(child, str):
            node[slot] = {"type": child}
        node = node[slot]
    slot = _slot(node, parts[-1], key)
    # A null for a key that is absent stays, so that a misspelt key is still refused.
    if value is None and isinstance(node, dict) and slot in node:
        del node[slot]
    else:
        node[slot] = value
    return (*key, slot), value


def _value(written: str) -> Any:
    """Lists, sections and quoted text are YAML. Anything else is one scalar, even with a `#` or a colon."""
    return parse_yaml(written).value if written[0] in "[{\"'" else plain_scalar(written)


def _slot(node: Any, part: str, key: Key) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise ValueError(f"{dotted(key)} is a single value and has no {part!r}; set it as a whole")
    for index, item in enumerate(node):
        if part in (str(index), str(index - len(node))) or (
            isinstance(item, dict) and item.get("name") == part
        ):
            return index
    raise ValueError(f"{dotted(key)} has no item {part}; it is a list of {len(node)}, numbered from 0")
