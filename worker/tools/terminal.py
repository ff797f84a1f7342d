"""Text for a terminal: users' text made harmless, figures, and tables. All the commands print with these."""

import contextlib
import io
import logging
import re
import sys
from collections.abc import Callable, Container, Mapping, Sequence

from pscluster.common.figures import figure

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNLIMITED_COLUMNS = 1 << 20

Tell = Callable[[str], None]
"""A function that shows a notice to the user."""


def set_up_output() -> None:
    """Prepares a command's standard output and its logging."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's or a file's name may not suit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("pscluster").setLevel(logging.INFO)


def plain(text: object) -> str:
    """Replaces control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL.sub("?", str(text))


def one_line(text: object) -> str:
    return plain(text).replace("\n", " ").replace("\t", " ")


def tell(text: str) -> None:
    """Prints a notice on standard error. If that is closed, the notice is lost and the command goes on."""
    with contextlib.suppress(OSError):
        print(plain(text), file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def size(count: float) -> str:
    """Returns a number of bytes with its unit, such as `5.17 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def named_figures(metrics: Mapping[str, float | None], percentages: Container[str] = ()) -> list[str]:
    """Returns each metric in words, such as `test loss 0.0312`."""
    texts = {
        name: figure(value) if value is None or name not in percentages else f"{value:.2%}"
        for name, value in metrics.items()
    }
    return [f"{name.replace('_', ' ')} {text}" for name, text in texts.items()]


def table(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> str:
    """Returns the rows in aligned columns. The columns whose numbers are in `right` are set flush right.

    A cell is never read as markup, and never wrapped or cut, however narrow the terminal is.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2, 0, 0))
    for index in range(len(rows[0])):
        grid.add_column(justify="right" if index in right else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(one_line(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_COLUMNS, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
