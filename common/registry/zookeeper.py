"""The registry in ZooKeeper. `znodes` describes the layout."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from kazoo.exceptions import BadVersionError, NoAuthError, NodeExistsError, NoNodeError

from pscluster.common.net.keys import Keys
from pscluster.common.protocol.view import View
from pscluster.common.registry import znodes
from pscluster.common.registry.base import Deposed, Leader, Registry, Unavailable
from pscluster.common.registry.znodes import BASE, answer

_WIPED = "ZooKeeper has lost its data, and the job is not written there again yet"


class ZooKeeperRegistry(Registry):
    """A `Registry` in ZooKeeper. It owns the client, and a thread that keeps the job's nodes in order."""

    def __init__(
        self, hosts: str, job_id: str, keys: Keys, timeout: float, on_change: Callable[[], None]
    ) -> None:
        self._unreachable = f"ZooKeeper at {hosts} does not answer"
        self.problem: str | None = self._unreachable
        self._root, self._timeout, self._on_change = f"{BASE}/{job_id}", timeout, on_change
        self._member = self._endpoint = self._replaces = ""
        self._candidate: Leader | None = None
        self._root_id: int | None = None
        self._base_id: tuple[int, int] | None = None
        """The folder of all jobs outlives each, so a new one shows that ZooKeeper has lost its data."""
        self._founding = self._view = b""
        """What the job's root and its view hold, so that a leader can write them again."""
        self._wiped = False
        self._version = 0
        self._attempts: list[bytes] = []
        self._cue = threading.Event()
        self._closing = False
        self._client = znodes.make_client(hosts, keys, timeout)
        self._watch_granted_timeout()
        self._client.add_listener(self._look_again)
        self._client.start_async()
        atexit.unregister(self._client.handler.stop)  # A script's exit handlers run before its worker leaves.
        self._thread = threading.Thread(target=self._keep, name="registry", daemon=True)
        self._thread.start()

    def register(self, member_id: str, endpoint: str = "") -> None:
        self._member, self._endpoint = member_id, endpoint
        self._cue.set()

    def listeners(self) -> set[str]:
        client, folder, found = self._client, f"{self._root}/members", set()
        with self._translated(), contextlib.suppress(NoNodeError):
            for call in [
                client.get_async(f"{folder}/{id}") for id in answer(client.get_children_async(folder))
            ]:
                with contextlib.suppress(NoNodeError):
                    found.add((answer(call)[0] or b"").decode(errors="replace"))
        return found - {""}

    def campaign(self, candidate: Leader, replaces: str = "") -> None:
        self._replaces, self._candidate = replaces, candidate
        self._cue.set()

    def read_view(self) -> View | None:
        with self._translated():
            data, stat = answer(self._client.get_async(f"{self._root}/view"))
        self._version, self._view = stat.version, data or b""
        return msgspec.msgpack.decode(data, type=View) if data else None

    def publish_view(self, view: View) -> None:
        path, data = f"{self._root}/view", msgspec.msgpack.encode(view)
        with self._translated():
            if not self._leads():
                raise Deposed
            if self._attempts:
                stored, stat = answer(self._client.get_async(path))
                if stored in self._attempts:  # A write whose answer was lost did happen.
                    self._version = stat.version
            self._attempts.append(data)
            try:
                self._version = answer(self._client.set_async(path, data, self._version)).version
            except BadVersionError:
                raise Deposed from None
            self._attempts.clear()
            self._view = data

    def remove_job(self) -> None:
        with self._translated():
            if self._leads() or not answer(self._client.exists_async(f"{self._root}/leader")):
                znodes.remove_job(self._client, self._root)

    def close(self) -> None:
        self._closing = True
        self._cue.set()
        znodes.close_client(self._client)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        if not self._client.connected:
            raise Unavailable(self._unreachable)
        try:
            if self._wiped or (self._base_id and self._find_base() != self._base_id):
                raise Unavailable(_WIPED)
            yield
        except NoNodeError:
            raise Deposed from None
        except znodes.NO_ANSWER:
            raise Unavailable(self._unreachable) from None

    def _watch_granted_timeout(self) -> None:
        """Finds out which session timeout ZooKeeper has granted.

        Servers clamp it in silence, and kazoo shows only two thirds of it, in a private call.
        """
        connection = self._client._connection
        connect = connection._connect

        failing_since: float | None = None

        def connect_and_compare(*arguments: Any) -> Any:
            nonlocal failing_since
            failing_since = failing_since or time.monotonic()
            if time.monotonic() - failing_since > self._timeout / 2:
                # A server that has lost its data turns away every client that has seen later changes.
                self._client.last_zxid = 0
            timeouts, failing_since = connect(*arguments), None
            granted = round(timeouts[0] * 1.5) / 1000
            if abs(granted - self._timeout) > 0.01:
                self.notice = (
                    f"ZooKeeper granted a session timeout of {granted:g} s, not the {self._timeout:g} s "
                    "asked for; change cluster.session_timeout, or minSessionTimeout and "
                    "maxSessionTimeout in zoo.cfg"
                )
            return timeouts

        connection._connect = connect_and_compare

    def _look_again(self, _: object) -> None:
        """Wakes this session's own thread. kazoo's threads, which call this, must not call ZooKeeper."""
        self._cue.set()

    def _keep(self) -> None:
        while not self._closing and not self.ended:
            self._cue.wait(0.25 if self.problem else None)
            self._cue.clear()
            try:
                self.problem = self._reconcile() if self._client.connected else self._unreachable
            except NoAuthError:
                self.problem = f"{self._root} in ZooKeeper belongs to a job with another secret"
            except (NoNodeError, NodeExistsError):
                self._cue.set()  # It changed under us.
            except znodes.NO_ANSWER:
                self.problem = self._unreachable
            except msgspec.DecodeError:
                self.problem = f"{self._root} in ZooKeeper was written by another version of pscluster"
            if not self._closing:
                self._on_change()

    def _reconcile(self) -> str | None:
        """Brings ZooKeeper and the attributes in line with each other, and sets the watches again."""
        client, watch = self._client, self._look_again
        root = answer(client.exists_async(self._root, watch))
        if self._root_id is not None and (root is None or root.czxid != self._root_id):
            if self._find_base() == self._base_id:
                self.ended = True
                return None
            self._root_id, self._wiped = None, True
        if root is None:
            if self._wiped and self._candidate and self.leader == self._candidate:
                leader = msgspec.msgpack.encode(self._candidate)
                znodes.create_job(client, self._root, self._founding, view=self._view, leader=leader)
                self._version, self._attempts = 0, []
            elif self._candidate and not self._wiped:
                znodes.create_job(client, self._root)
            return _WIPED if self._wiped else None
        if self._root_id is None:
            self._base_id, self._founding = self._find_base(), answer(client.get_async(self._root))[0] or b""
        self._root_id, self._wiped = root.czxid, False
        if self._member:
            own, endpoint = f"{self._root}/members/{self._member}", self._endpoint.encode()
            # The node is watched, since it may be an earlier session's, which is about to expire.
            if not (stat := answer(client.exists_async(own, watch))):
                answer(client.create_async(own, endpoint, ephemeral=True))
            elif stat.dataLength != len(endpoint):
                answer(client.set_async(own, endpoint))
        if self._candidate:
            self.members = frozenset(answer(client.get_children_async(f"{self._root}/members", watch)))
        path = f"{self._root}/leader"
        if answer(client.exists_async(path, watch)):
            data, stat = answer(client.get_async(path))
            elected = msgspec.msgpack.decode(data, type=Leader)
            if elected == self._candidate != self.leader and znodes.is_barred(client, self._root, elected):
                self.ended = True  # For this candidate it has. Its node goes with its session.
                return None
            self.leader = elected
            if self.leader.id == self._replaces:
                answer(client.delete_async(path, stat.version))
        else:
            self.leader = None
            if self._candidate:
                answer(client.create_async(path, msgspec.msgpack.encode(self._candidate), ephemeral=True))
        return None

    def _find_base(self) -> tuple[int, int] | None:
        stat = answer(self._client.exists_async(BASE))
        return (stat.czxid, stat.ctime) if stat else None

    def _leads(self) -> bool:
        stat = answer(self._client.exists_async(f"{self._root}/leader"))
        session = self._client.client_id
        if session is None:
            raise Unavailable(self._unreachable)
        return bool(stat) and stat.ephemeralOwner == session[0]
