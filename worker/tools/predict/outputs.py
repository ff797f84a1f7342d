"""Writes predictions as they come: an array, a table, or each sample's best classes."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.common.stored.runfolder import json_safe
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.tools.terminal import one_line

Values = NDArray[np.float32]
SUFFIXES = (".npy", ".csv", ".tsv")
# Spreadsheets also take the full-width signs, and pass over white space before any of them.
_FORMULA = re.compile(r"[\s']*[-+=@\uff0d\uff0b\uff1d\uff20]")
_HARMLESS = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)?")


class Sheet(NamedTuple):
    """Describes the rows of predictions to the functions that write them."""

    layer: str
    shape: Shape
    count: int  # type: ignore[assignment]
    inputs: Sequence[str] = ()
    """The samples' names, if they are files."""
    classes: Sequence[str] = ()
    """The classes' names, if a row has a score for each class."""
    squash: Callable[[Values], Values] | None = None
    """The function that turns a batch into probabilities, if it holds logits."""
    top: int | None = None

    def name(self, row: int) -> str | int:
        return self.inputs[row] if self.inputs else row

    def best(self, values: Values) -> list[list[tuple[int, float]]]:
        """Returns each sample's `top` classes with their probabilities. Of equal scores, the first wins."""
        rows = values.reshape(len(values), -1)
        order = np.argsort(-rows, axis=1, kind="stable")[:, : self.top]
        scores = np.take_along_axis(
            self.squash(values).reshape(rows.shape) if self.squash else rows, order, 1
        )
        return [list(zip(*pair, strict=True)) for pair in zip(order.tolist(), scores.tolist(), strict=True)]


def softmax(logits: Values, axis: int) -> Values:
    with np.errstate(all="ignore"):
        powers = np.exp(logits - logits.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)


def sigmoid(logits: Values) -> Values:
    chances: Values = np.exp(-np.logaddexp(0, -logits))
    return chances


def write(path: Path | None, suffix: str, sheet: Sheet, batches: Iterator[Values]) -> None:
    """Writes the predictions in the format of `suffix`, to standard output if there is no `path`."""
    if path and suffix == ".npy":
        with path.open("wb") as binary:
            header = {"descr": "<f4", "fortran_order": False, "shape": (sheet.count, *sheet.shape)}
            np.lib.format.write_array_header_1_0(binary, header)
            for values in batches:
                binary.write(values.astype("<f4", copy=False).data)
    elif path:
        with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            _table(file, "\t" if suffix == ".tsv" else ",", sheet, batches)
    elif suffix == ".json":
        _json(sheet, batches)
    elif sheet.top:
        _rankings(sheet, batches)
    else:
        _table(sys.stdout, ",", sheet._replace(inputs=[*map(one_line, sheet.inputs)]), batches)


def _numbered(sheet: Sheet, batches: Iterator[Values]) -> Iterator[tuple[int, Any]]:
    """Numbers each sample's values, or with `top` its best classes."""
    return enumerate(row for values in batches for row in (sheet.best(values) if sheet.top else values))


def _as_text(name: str) -> str:
    """Puts an apostrophe before a name that a spreadsheet would run as a formula.

    A name with apostrophes before such a sign gets one more, so that no two names become the same.
    """
    return f"'{name}" if _FORMULA.match(name) and not _HARMLESS.fullmatch(name) else name


def _table(file: IO[str], delimiter: str, sheet: Sheet, batches: Iterator[Values]) -> None:
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    classes, size = list(map(_as_text, sheet.classes)), math.prod(sheet.shape)
    if sheet.top:
        header = [f"{word}_{rank}" for rank in range(1, sheet.top + 1) for word in ("class", "probability")]
    else:
        names = sheet.classes or range(size)
        header = [f"{sheet.layer}_{k}" for k in names] if size > 1 else [sheet.layer]
        if classes:
            header.insert(0, "class")
    if sheet.inputs:
        header.insert(0, "input")
    writer.writerow(map(_as_text, header))
    for number, row in _numbered(sheet, batches):
        if sheet.top:
            cells = [cell for index, score in row for cell in (classes[index], f"{score:.6g}")]
        else:
            cells = [classes[row.argmax()]] if classes else []
            cells += row.reshape(-1).astype(str).tolist()  # The fewest digits that give the same float32.
        writer.writerow([_as_text(sheet.inputs[number]), *cells] if sheet.inputs else cells)


def _rankings(sheet: Sheet, batches: Iterator[Values]) -> None:
    for number, row in _numbered(sheet, batches):
        print(one_line(sheet.inputs[number]) if sheet.inputs else f"sample {number}")
        for index, score in row:
            print(f"  {score:.4f}  {one_line(sheet.classes[index])}")


def _json(sheet: Sheet, batches: Iterator[Values]) -> None:
    opening = f'{{"layer": {json.dumps(sheet.layer)}, "samples": {sheet.count}, "predictions": ['
    for number, row in _numbered(sheet, batches):
        entry: dict[str, Any] = {"input": sheet.name(number)}
        if sheet.top:
            entry["top"] = [{"index": i, "class": sheet.classes[i], "probability": p} for i, p in row]
        else:
            entry["values"] = row.tolist()
        print(f"{',' if number else opening}\n{json.dumps(json_safe(entry))}", end="")
    print("\n]}")
