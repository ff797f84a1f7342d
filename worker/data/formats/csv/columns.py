"""Decides which columns of a CSV file are inputs and which are labels."""

from collections.abc import Sequence
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.common.spec.validate import suggest
from pscluster.worker.data.fetch.files import blame
from pscluster.worker.data.formats.csv.layout import CsvLayout
from pscluster.worker.data.samples.classes import clean


def as_list(given: int | str | Sequence[int | str] | None) -> list[int | str]:
    if given is None:
        return []
    return [given] if isinstance(given, int | str) else list(given)


class Columns:
    """The columns of one file that are inputs, categories and labels, numbered from 0 among the layout's."""

    def __init__(self, path: Path, layout: CsvLayout, source: SourceSpec, like: Sequence[str]) -> None:
        """`like` names the training set's inputs, which a test set gives in the same order."""
        self._path = path
        self._header = layout.header
        self.count = len(layout.positions)
        self._by_name: dict[str, list[int]] = {}
        for column, name in enumerate(layout.header or ()):
            self._by_name.setdefault(name.casefold(), []).append(column)
        self.labels = self._find_all(source.label, "label")
        self.inputs = self._find_all(source.columns, "columns")
        self.groups = {
            (key, name): self._find_all(given, key, name)
            for key in ("categorical", "indexed")
            for name, given in (getattr(source, key) or {}).items()
        }
        """The columns of each `categorical` or `indexed` input."""
        for key, own in [(("columns",), self.inputs), *self.groups.items()]:
            if both := set(self.labels) & set(own):
                problem = f"column {self.title(min(both))} is the label, and cannot be an input too"
                raise InputError(problem, key=key)
        if not self.inputs:
            unused = set(self._find_all(source.ignore, "ignore")).union(self.labels, *self.groups.values())
            self.inputs = [column for column in range(self.count) if column not in unused]
            self._refuse_unnamed()
        if not (self.inputs or self.groups):
            cure = "set `delimiter`" if self.count == 1 else "check `label` and `ignore`"
            raise InputError(f"{path} has no column left for the inputs; {cure}")
        if like and self._header:
            self._follow(like)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._header[column] for column in self.inputs) if self._header else ()

    def title(self, column: int) -> str:
        if self._header and self._header[column]:
            return repr(self._header[column][:60])
        return f"{column} (counting from 0)"

    def _find_all(self, columns: int | str | Sequence[int | str] | None, *key: str) -> list[int]:
        with blame(*key):
            found = [self._find(given) for given in as_list(columns)]
            if len(set(found)) < len(found):
                raise InputError("a column is listed twice")
        return found

    def _find(self, given: int | str) -> int:
        if isinstance(given, int):
            if -self.count <= given < self.count:
                return given % self.count
            quote = f'; for the column of that name write "{given}"' if str(given) in self._by_name else ""
            raise InputError(
                f"{self._path} has no column {given}: its {self.count} columns are numbered from 0, "
                f"and -1 is the last{quote}"
            )
        if self._header is None:
            raise InputError(
                f"{self._path} has no header with a column {given!r}; "
                "give the column's number, from 0 (-1 is the last), or set `header: true` and `skip` to the "
                "number of lines above the header"
            )
        name = clean(given)
        matches = self._by_name.get(name.casefold(), [])
        matches = [column for column in matches if self._header[column] == name] or matches
        if not matches:
            raise InputError(
                f"{self._path} has no column {given!r}; {suggest(name, self._header, 'columns')}"
            )
        if len(matches) > 1:
            raise InputError(
                f"{self._path} has {len(matches)} columns named {given!r}; give a number, one of {matches}"
            )
        return matches[0]

    def _refuse_unnamed(self) -> None:
        """Refuses an input without a name.

        Row numbers would train without complaint, and give away the labels of a sorted file.
        """
        for column in self.inputs:
            if self._header and self._header[column] in ("", "Unnamed: 0"):
                raise InputError(
                    f"{self._path}: column {column} (counting from 0) has no name, like the row numbers that "
                    f"pandas and R write; leave it out with `ignore: [{column}]`, or name it"
                )

    def _follow(self, like: Sequence[str]) -> None:
        own, wanted = [name.casefold() for name in self.names], [name.casefold() for name in like]
        if own == wanted:
            return
        position = dict(zip(own, self.inputs, strict=True))
        if lacking := [name for name in like if name.casefold() not in position]:
            raise InputError(
                f"{self._path} lacks the training set's column {lacking[0]!r}; the two sets must be alike"
            )
        if extra := position.keys() - set(wanted):
            title = self.title(min(position[name] for name in extra))
            raise InputError(
                f"{self._path} has a column {title} that the training set lacks; add it to `ignore`"
            )
        if not len(position) == len(own) == len(wanted):
            raise InputError(
                f"{self._path} repeats a column's name; put the columns in the training set's order"
            )
        self.inputs = [position[name] for name in wanted]
