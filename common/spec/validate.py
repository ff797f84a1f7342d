"""Turns a parsed mapping into a Section, or says in plain words what is wrong with it."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.text import NOT_UTF8, is_utf8

S = TypeVar("S", bound=BaseModel)

WORDS_FOR_NONE = ("none", "off", "no", "false")

# What was expected, by the first word of pydantic's error type.
_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a section of `key: value` pairs",
    "model": "a section of `key: value` pairs",
}
_BOUNDS = {
    "greater_than": "more than",
    "greater_than_equal": "at least",
    "less_than": "less than",
    "less_than_equal": "at most",
}


def validate(cls: type[S], raw: object, key: Key = ()) -> S:
    """Returns `raw` as a `cls`, or raises InputError whose key is `key` plus the place of the fault.

    A validator inside a section may raise ValueError, or Refusal to blame one of its keys.
    """
    tidy = _tidy(cls, raw, key)
    try:
        return cls.model_validate(tidy)
    except ValidationError as error:
        place, message = _explain(cls, tidy, error.errors(include_url=False))
        raise InputError(message, key=key + place) from None


class Refusal(ValueError):
    """A section's own objection, for the key at `place` within that section."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place: Key = place


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is most likely a slip for, if any is close."""
    folded = {choice.lower(): choice for choice in choices}
    word = word.lower()[:100].replace("-", "_").replace(" ", "_")
    if close := difflib.get_close_matches(word, folded, n=1, cutoff=0.7):
        return folded[close[0]]
    # batch_size for batch, num_workers for workers, learning_rate for lr
    parts = word.split("_")
    for candidate in (*parts, "".join(part[:1] for part in parts)):
        if len(candidate) > 1 and (close := difflib.get_close_matches(candidate, folded, n=1, cutoff=0.85)):
            return folded[close[0]]
    # A looser likeness counts only between words that begin alike: stddev for std, but not kind for id.
    close = difflib.get_close_matches(word, [c for c in folded if c[:1] == word[:1]], n=1, cutoff=0.6)
    return folded[close[0]] if close else None


def suggest(word: str, choices: Iterable[str], noun: str = "choices") -> str:
    """Returns the end of a message about an unknown word: the nearest choice, or else all of them."""
    known = list(choices)
    if close := nearest(word, known):
        return f"did you mean {close!r}?"
    return f"the {noun} are {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}"


def _options(annotation: Any) -> Iterator[Any]:
    """Returns the members of a union, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _options(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _options(member)
    else:
        yield annotation


def _fields(annotation: Any) -> dict[str, Any]:
    return {
        field.alias or name: field.annotation
        for option in _options(annotation)
        if get_origin(option) is None and isinstance(option, type) and issubclass(option, BaseModel)
        for name, field in option.model_fields.items()
    }


def _item(annotation: Any, index: int) -> Any:
    for option in _options(annotation):
        if get_origin(option) in (list, tuple) and (items := [a for a in get_args(option) if a is not ...]):
            return items[min(index, len(items) - 1)]
    return annotation


def _member(annotation: Any, name: Any) -> Any:
    """Returns the type of a section's key, or of any key of a mapping."""
    for option in _options(annotation):
        if get_origin(option) is dict:
            return get_args(option)[1]
    return _fields(annotation).get(name, Any)


def _tidy(annotation: Any, value: object, key: Key) -> object:
    """Accepts spellings that mean one thing only, and refuses booleans that pydantic would read as 0 or 1."""
    options = list(_options(annotation))
    if Any in options:
        return value
    fields = _fields(annotation)
    if value is None and fields and type(None) not in options:
        return {}
    if isinstance(value, Mapping):
        return {k: _tidy(_member(annotation, k), v, (*key, k)) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_tidy(_item(annotation, i), item, (*key, i)) for i, item in enumerate(value)]
    words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
    if isinstance(value, str | bool) and value not in words:
        spelled = str(value).strip().lower()
        if spelled in words:
            return spelled
        if spelled in WORDS_FOR_NONE and "none" in words:
            return "none"
    if isinstance(value, bool):
        if bool not in options and (int in options or float in options):
            raise InputError(
                f"expected {_KINDS['float' if float in options else 'int']}, not {_show(value)}", key=key
            )
    elif isinstance(value, int) and str in options and int not in options and float not in options:
        return str(value)
    elif isinstance(value, str) and int in options and str not in options:
        try:
            return float(value) if "e" in value.lower() else value
        except ValueError:
            return value
    return value


def _place(raw: object, error: ErrorDetails) -> Key:
    """Returns the error's location, without the labels that pydantic gives to the members of a union."""
    place: list[str | int] = []
    node: Any = raw
    for part in error["loc"]:
        in_list = isinstance(node, list) and isinstance(part, int) and part < len(node)
        if in_list or (isinstance(node, dict) and part in node):
            place.append(part)
            node = node[part]
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        place.append(error["loc"][-1])
    if isinstance(cause := error.get("ctx", {}).get("error"), Refusal):
        place.extend(cause.place)
    return tuple(place)


def _expected(error: ErrorDetails) -> list[str]:
    """Returns in words the right kind of value, or nothing if the kind was right."""
    kind = error["type"]
    if kind == "literal_error":
        return str(error["ctx"]["expected"]).replace(" or ", ", ").split(", ")
    if kind.endswith(("_type", "_parsing", "_from_float")) and kind.split("_")[0] in _KINDS:
        return [_KINDS[kind.split("_")[0]]]
    return []


def _explain(cls: type[BaseModel], raw: object, errors: Sequence[ErrorDetails]) -> tuple[Key, str]:
    placed = [(_place(raw, error), error) for error in errors]
    # A misspelt key is also a missing key, and the spelling is the cause.
    for place, error in placed:
        if error["type"] in ("extra_forbidden", "invalid_key"):
            annotation: Any = cls
            for part in place[:-1]:
                annotation = _item(annotation, part) if isinstance(part, int) else _member(annotation, part)
            return place, _unknown(str(error["loc"][-1]), list(_fields(annotation)))
    # Each member of a union objects; the one that got deepest is the one that was meant.
    first = placed[0][0]
    place = max((p for p, _ in placed if p[: len(first)] == first), key=len)
    here = [error for p, error in placed if p == place]
    for error in here:
        if not _expected(error):
            return place, _objection(error)
    kinds = list(dict.fromkeys(kind for error in here for kind in _expected(error)))
    given = here[0]["input"]
    listed = kinds[0] if len(kinds) == 1 else f"{', '.join(kinds[:-1])} or {kinds[-1]}"
    message = f"expected {listed}, not {_show(given)}"
    if isinstance(given, str):
        if close := nearest(given, (kind.strip("'") for kind in kinds if kind.startswith("'"))):
            message += f"; did you mean {close!r}?"
        elif "," in given and given.replace(",", "").replace(".", "").isdigit():
            message += "; write numbers with a decimal point and no commas, and lists in [brackets]"
    elif isinstance(given, float | bool) and kinds == [_KINDS["string"]]:
        message += "; put it in quotes"
    return place, message


def _unknown(word: str, known: list[str]) -> str:
    if ":" in word or "=" in word:
        return "unknown key; write `key: value`, with a colon and then a space"
    if word.isdigit():
        return "unknown key; if it is the end of a number, write that with a decimal point and no commas"
    return f"unknown key; {suggest(word, known, 'keys here')}" if known else "unknown key"


def _objection(error: ErrorDetails) -> str:
    kind, context, given = error["type"], error.get("ctx", {}), error["input"]
    if kind == "missing":
        return "this key is required" if isinstance(error["loc"][-1], str) else "the list is too short"
    if isinstance(given, str) and not is_utf8(given):
        return f"{given} {NOT_UTF8}"
    if kind in _BOUNDS:
        (bound,) = context.values()
        return f"must be {_BOUNDS[kind]} {bound if bound % 1 else int(bound)}, not {_show(given)}"
    if kind == "finite_number":
        return f"expected a finite number, not {_show(given)}"
    if kind in ("too_short", "string_too_short"):
        least = context["min_length"]
        return "must not be empty" if least == 1 else f"needs at least {least} items, and has {len(given)}"
    if kind in ("too_long", "string_too_long"):
        unit = "items" if kind == "too_long" else "characters"
        return f"may have at most {context['max_length']} {unit}, and has {len(given)}"
    if "error" in context:
        return str(context["error"])
    return error["msg"][:1].lower() + error["msg"][1:]


def _show(value: object) -> str:
    if value is None:
        return "an empty value"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return "a section"
    return reprlib.repr(value)
