"""What it takes to join a job: its name, its registry and its secret; from a ticket, or one by one."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from pscluster import __version__
from pscluster.common.errors import InputError
from pscluster.common.net.keys import new_secret
from pscluster.common.node import NodeConfig
from pscluster.common.protocol.view import Role
from pscluster.common.spec.cluster import HOST_AND_PORT
from pscluster.common.spec.text import NotText, decode
from pscluster.common.stored.decoding import decode_json
from pscluster.common.stored.runfolder import RunFolder

TICKET = "ticket.json"
SECRET_VARIABLE = "PSCLUSTER_SECRET"
SHORTEST_SECRET = 16
_LARGEST_FILE = 1 << 16
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


class Ticket(msgspec.Struct, frozen=True):
    """All that a member needs to join a job. It holds the secret, which its `repr` leaves out."""

    job_id: str
    secret: str
    registry: str
    version: str = __version__
    gate: str = ""
    """The job's `cluster.listen`, if it has one."""
    machine: str = ""
    """Tells the launcher's machine from all others. A worker there has no need of the gate."""

    def member_config(self, role: Role, name: str, host: str, **fields: Any) -> NodeConfig:
        """Returns the configuration of a member of this job, with these further `fields`."""
        return NodeConfig(
            role=role,
            name=name,
            host=host,
            job_id=self.job_id,
            secret=self.secret,
            registry=self.registry,
            **fields,
        )

    def __repr__(self) -> str:
        return f"Ticket({self.job_id} at {self.registry})"


@contextlib.contextmanager
def _private_draft(path: Path, data: bytes) -> Iterator[Path]:
    """Yields a complete file beside `path` that was never open to other users."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def write_ticket(folder: RunFolder, ticket: Ticket) -> Iterator[Path]:
    """Lets the folder's owner run `ps-node worker --run FOLDER` until the block ends. Raises InputError."""
    path = folder.path / TICKET
    try:
        with _private_draft(path, msgspec.json.encode(ticket) + b"\n") as draft:
            draft.replace(path)
    except OSError as error:
        raise folder.cannot_write(error) from None
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            (folder.path / TICKET).unlink()  # The folder may have been renamed meanwhile.


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST_FILE)


def read_ticket(place: Path) -> Ticket:
    """Reads the ticket in a running job's folder, or a copy of one. Raises InputError."""
    path = place / TICKET if os.path.isdir(place) else place
    try:
        ticket = decode_json(decode(_read(path)), Ticket)
    except FileNotFoundError:
        if path == place:
            raise InputError(f"--run {place} does not exist; name a running job's folder") from None
        result = RunFolder(place).read_result()
        why = f"its job has ended ({result.get('state')})" if result else "no job is running in it"
        raise InputError(f"--run {place} has no {TICKET}: {why}; name a running job's folder") from None
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}; ask whoever started the job for a copy"
        ) from None
    except (msgspec.DecodeError, NotText):
        raise InputError(
            f"{path} is no ticket; name a running job's folder, or a copy of its {TICKET}"
        ) from None
    if ticket.version != __version__:
        raise InputError(
            f"{path}: the job runs pscluster {ticket.version}, and this is {__version__}; install the same"
        )
    check_name(ticket.job_id, str(path))
    if not re.fullmatch(r"[!-~ ]+", ticket.registry):
        raise InputError(f"{path}: its registry, {ticket.registry!r}, is no address; copy the ticket again")
    if ticket.gate and not ((found := HOST_AND_PORT.fullmatch(ticket.gate)) and int(found[2]) <= 65535):
        raise InputError(f"{path}: its gate, {ticket.gate!r}, is no HOST:PORT; copy the ticket again")
    return ticket


def check_name(name: str, place: str) -> str:
    """Returns the name if it can be that of a znode and of a file. Raises InputError if not."""
    if not _NAME.fullmatch(name):
        raise InputError(f"{place}: {name!r} is no name; use up to 128 letters, digits, `_`, `.` and `-`")
    return name


def _ensure_secret(path: Path) -> None:
    """Makes a random secret unless there is one. Of several that try at once, one wins. Raises OSError."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            _private_draft(path, f"{new_secret()}\n".encode()) as draft,
            contextlib.suppress(FileExistsError),
        ):
            os.link(draft, path)


def find_secret(file: Path | None) -> tuple[str, str]:
    """Returns the secret and where it came from.

    That is `file`, the environment, or else the user's own secret file, which is made if it is missing.
    """
    given = os.environ.get(SECRET_VARIABLE)
    if file and given is not None:
        raise InputError(f"both --secret-file and ${SECRET_VARIABLE} give a secret; drop one")
    if given is None:
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        path = file or Path(home, "pscluster", "secret")
        source = str(path)
        try:
            if file is None:
                _ensure_secret(path)
            given = _read(path).decode("ascii", errors="backslashreplace")
        except OSError as error:
            raise InputError(
                f"cannot use the secret file {path}: {error.strerror}; "
                f"name another with --secret-file, or set ${SECRET_VARIABLE}"
            ) from None
    else:
        source, given = f"${SECRET_VARIABLE}", os.fsencode(given).decode("ascii", errors="backslashreplace")
    if len(given.strip()) < SHORTEST_SECRET:
        raise InputError(
            f"the secret in {source} has fewer than {SHORTEST_SECRET} characters; "
            "make one with `openssl rand -hex 32`"
        )
    return given.strip(), source
