"""An exception that ends a member: how its traceback is shown, and whether a restart could help."""

import os
import re
import sys
import traceback

from pscluster.common.errors import encodable

MAX_TRACEBACK_CHARACTERS = 16_000
TRACEBACK_FOLLOWS = re.compile(r"INFO it has raised an exception; the traceback has (\d+) lines:$")
"""The line that `report` writes first."""

_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)


class Crashed(Exception):
    """Stands for an exception whose traceback has been written. The message is that exception's last line."""

    def __init__(self, how: str, mistake: str, *, hopeless: bool, text: str = "") -> None:
        super().__init__(how)
        self.traceback = text
        self.mistake = mistake
        """The exception's `signature`. It is empty if the machine may be to blame, and not the code."""
        self.hopeless = hopeless
        """Whether the member must not be started again."""
        self.before_joining = False
        """Whether it was raised by a script that had not joined the job yet."""


def signature(text: str) -> str:
    """Returns what the tracebacks of one mistake have in common, on any host and with any values."""
    places = re.findall(r'^  File "(?:.*/)?(.*)", line (\d+)', text, re.MULTILINE)
    return " ".join(f"{file}:{line}" for file, line in places[-20:]) or text[-200:]


def _may_be_the_machine(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(re.search(r"CUDA|cuDNN|CUDNN|CUBLAS|allocate memory|DataLoader worker \(pid", str(error)))
    return isinstance(error, OSError | MemoryError) and not isinstance(error, _WRONG_PATH)


def report(error: BaseException, *, repeatable: bool = True) -> Crashed:
    """Writes the traceback to standard error. That of a script starts in the script, as under `python`.

    Unless the lines that raised it are `repeatable`, a restart would pass over them, and so hide a mistake.
    """
    start = link = error.__traceback__
    while link and link.tb_frame.f_code.co_name != "<module>":
        link = link.tb_next
    text = "".join(traceback.format_exception(type(error), error, link or start))
    text = encodable(text)[-MAX_TRACEBACK_CHARACTERS:]
    lines = text.count("\n")
    if sys.__stdout__ and not sys.__stdout__.closed:
        sys.__stdout__.flush()
    whole = f"INFO it has raised an exception; the traceback has {lines} lines:\n{text}"
    os.write(2, whole.encode())
    mistake = "" if _may_be_the_machine(error) else signature(text)
    hopeless = isinstance(error, SystemExit) or bool(mistake and not repeatable)
    how = encodable(traceback.format_exception_only(error)[-1]).strip()[:500]
    return Crashed(how, mistake, hopeless=hopeless, text=text)
