"""Numbers as spreadsheets write them: with a decimal point or a decimal comma, and grouped thousands."""

import re

_GROUPING = " '\u2019"
# Minus signs, spaces that do not break, and full-width forms. Not NFKC, which would read 10² as 102.
_TO_ASCII = {
    **str.maketrans("\u2212\u2013\xa0\u202f\u2009", "--   ", "\u200b"),
    **{code + 0xFEE0: code for code in range(0x21, 0x7F)},
}


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    marks, point = f"[{grouping}{_GROUPING}]", re.escape(decimal)
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{marks}[0-9]{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("", "", "," + _GROUPING),
    ",": str.maketrans(",", ".", "." + _GROUPING),
}


def parse_number(cell: str, decimal: str) -> float | None:
    """Returns the cell's value if `decimal` is the decimal mark; None if it is then no number."""
    if not cell.isascii():
        cell = cell.translate(_TO_ASCII)
    cell = cell.strip()
    return float(cell.translate(_TO_PYTHON[decimal])) if _PATTERNS[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Tells whether the cell is a number with either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None
