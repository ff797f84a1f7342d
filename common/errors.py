"""The two ways in which a job goes wrong: bad input (exit status 2) and a failure (exit status 1)."""

Key = tuple[str | int, ...]


def encodable(text: str) -> str:
    """Puts `?` for each byte of a file's name that is not UTF-8, which no message could carry."""
    return text.encode(errors="replace").decode()


class InputError(Exception):
    """Something that the user can correct. The message names the place and the cure.

    Code that sees only a part of the job passes that part's `key`, such as
    `("model", "layers", 2, "units")`; whoever read the job file turns it into a file and a line.
    """

    def __init__(self, message: str, *, key: Key = ()) -> None:
        super().__init__(encodable(message))
        self.key = key


class JobFailed(Exception):
    """The job cannot go on. The message says why, and needs no traceback."""


class Ended(BaseException):
    """This member's part in the job is over, unless `restart` asks for a new incarnation.

    Like `SystemExit`, it passes through a script's `except Exception`.
    """

    def __init__(self, status: int, reason: str, *, restart: bool = False, planned: bool = False) -> None:
        """A `planned` restart is no failure, so it does not count against `cluster.max_restarts`."""
        super().__init__(reason)
        self.status, self.restart, self.planned = status, restart, planned


EXIT_STATUS = {"finished": 0, "failed": 1, "interrupted": 130}
