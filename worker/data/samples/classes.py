"""Numbers the class names that a file uses as labels."""

import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import MAX_CLASSES
from pscluster.common.spec.validate import suggest

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING = frozenset(("", "?", "-", "na", "n/a", "nan", "null", *_SPREADSHEET_ERRORS))

_LIST_THEM = "list the names in data.train.classes"


def clean(name: str) -> str:
    """Returns a name without the differences that nobody can see."""
    return unicodedata.normalize("NFKC", " ".join(name.replace("\u200b", "").split()))


def number_classes(
    labels: Sequence[str], known: Sequence[str], place: Callable[[int], str]
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Returns each label's position among the classes, and the classes: `known`, or the sorted labels."""
    first_row: dict[str, int] = {}
    for row, label in enumerate(labels):
        first_row.setdefault(label, row)
    classes = tuple(map(clean, known)) or _discover(first_row, place)
    position = {name: number for number, name in enumerate(classes)}
    numbers: dict[str, int] = {}
    for label, row in first_row.items():
        name = clean(label)
        if name not in position and name.removesuffix(".") in position:  # as in the UCI's test files
            name = name.removesuffix(".")
        if name not in position:
            fault = (
                f"{name[:60]!r} is not one of the training set's classes" if name else "the label is empty"
            )
            raise InputError(f"{place(row)}: {fault}; {suggest(name, classes, 'classes')}")
        numbers[label] = position[name]
    return np.fromiter((numbers[label] for label in labels), np.int64, len(labels)), classes


def _discover(first_row: dict[str, int], place: Callable[[int], str]) -> tuple[str, ...]:
    names: dict[str, str] = {}
    for label, row in first_row.items():
        name = clean(label)
        if not name:
            raise InputError(f"{place(row)}: the label is empty; fill it in or remove the row")
        if name.lower() in MISSING:
            raise InputError(
                f"{place(row)}: {name!r} marks a missing label; "
                f"remove the row or, if it is a class, {_LIST_THEM}"
            )
        if (other := names.setdefault(name.casefold().rstrip("."), name)) != name:
            raise InputError(
                f"{place(row)}: {name!r} and {other!r} are nearly the same; spell them alike or, "
                f"if they are two classes, {_LIST_THEM}"
            )
        if len(names) > MAX_CLASSES:
            raise InputError(
                f"{place(row)}: more than {MAX_CLASSES:,} class names; check that these are the labels"
            )
    return tuple(sorted(names.values()))
