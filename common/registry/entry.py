"""A job's entry in ZooKeeper, from outside: what `ps-node` reads and writes before its member starts."""

import contextlib
from collections.abc import Iterator

import msgspec
from kazoo.exceptions import NoAuthError, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError

from pscluster.common.errors import InputError
from pscluster.common.net.keys import Keys
from pscluster.common.registry import znodes
from pscluster.common.registry.base import Unavailable
from pscluster.common.registry.znodes import ANSWER_SECONDS, answer


class Founding(msgspec.Struct, frozen=True):
    """What the first coordinator of a run leaves for later ones. It is empty for a job of `ps-launch`."""

    run: str = ""
    """Tells this run from others of the same name."""
    out: str = ""
    digests: dict[str, str] = {}
    """A digest of each section of the job."""
    needs: str = ""
    """The memory that one member needs, as JSON. It is empty for a script."""


class JobEntry(msgspec.Struct, frozen=True):
    founding: Founding
    led: bool
    attended: bool
    """Whether some server or worker has a session."""
    begun: bool
    """Whether a view has been published."""


class Locked(Exception):
    """The entry was made with another secret."""


class JobEntryClient:
    """Reads, makes and removes a job's entry for `ps-node`, without joining the job.

    Its methods raise `Unavailable` or `Locked`.
    """

    def __init__(self, hosts: str, job_id: str, keys: Keys) -> None:
        self._hosts, self._root = hosts, f"{znodes.BASE}/{job_id}"
        self._client = znodes.make_client(hosts, keys, 4.0)
        self._connected = self._client.start_async()

    def look(self) -> JobEntry | None:
        client = self._client
        with self._translated(), contextlib.suppress(NoNodeError):
            answer(client.sync_async("/"))  # This server may lag behind the rest of its ensemble.
            data, _ = answer(client.get_async(self._root))
            return JobEntry(
                msgspec.msgpack.decode(data, type=Founding) if data else Founding(),
                bool(answer(client.exists_async(f"{self._root}/leader"))),
                bool(answer(client.get_children_async(f"{self._root}/members"))),
                bool(answer(client.get_async(f"{self._root}/view"))[0]),
            )
        return None

    def found(self, founding: Founding) -> None:
        """Makes the job's entry, unless there is one. `look` then tells whose it is."""
        with self._translated():
            znodes.create_job(self._client, self._root, msgspec.msgpack.encode(founding))

    def remove(self) -> None:
        with self._translated():
            znodes.remove_job(self._client, self._root)

    def close(self) -> None:
        znodes.close_client(self._client)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            if not self._connected.wait(ANSWER_SECONDS):
                raise KazooTimeoutError
            yield
        except NoAuthError:
            raise Locked from None
        except znodes.NO_ANSWER:
            raise Unavailable(f"ZooKeeper at {self._hosts} does not answer") from None
        except msgspec.DecodeError:
            raise InputError(
                f"{self._root} in ZooKeeper was written by another version of pscluster; install the same"
            ) from None
