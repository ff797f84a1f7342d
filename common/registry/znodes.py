"""A job's znodes, and a kazoo client none of whose calls waits for ever.

/pscluster/JOB            only the holders of the job's secret may read or write here and below
/pscluster/JOB/leader     ephemeral; whoever creates it leads
/pscluster/JOB/view       the newest view
/pscluster/JOB/members/*  ephemeral, one for each server and worker; a server's holds its endpoint
/pscluster/JOB/barred-*   one for each name under which no coordinator may lead
"""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoAuthError, NodeExistsError, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError
from kazoo.hosts import collect_hosts
from kazoo.retry import KazooRetry
from kazoo.security import OPEN_ACL_UNSAFE, make_digest_acl

from pscluster.common.errors import InputError
from pscluster.common.net.keys import Keys
from pscluster.common.registry.base import Leader, Unavailable

BASE = "/pscluster"
ANSWER_SECONDS = 2.0
NO_ANSWER = (KazooException, KazooTimeoutError)
_USER = "pscluster"

_quiet = logging.getLogger("pscluster.kazoo")
_quiet.setLevel(logging.ERROR)  # It warns of each attempt to reconnect, and its debug lines hold credentials.


def answer(call: Any) -> Any:
    """Waits for a call's result up to a deadline. While the connection is down, kazoo would wait for ever."""
    return call.get(timeout=ANSWER_SECONDS)


def check_address(hosts: str) -> None:
    """Raises InputError unless the text is a list of ZooKeeper servers."""
    try:
        servers, chroot = collect_hosts(hosts)
        for host, _ in servers:
            host.encode("idna")
        odd = {"", ".", ".."} & set(chroot.rstrip("/").split("/")[1:] if chroot else ())
        if odd or "://" in hosts or not hosts.isprintable() or any(" " in host for host, _ in servers):
            raise ValueError
    except (ValueError, AttributeError):
        raise InputError(
            f"{hosts!r} is no ZooKeeper address; write HOST:PORT, or HOST:PORT,HOST:PORT/CHROOT"
        ) from None


def make_client(hosts: str, keys: Keys, timeout: float) -> Any:
    """Returns a client that is not started yet. Once started, it tries to connect until it is closed."""
    check_address(hosts)
    client = KazooClient(
        hosts,
        timeout=timeout,
        randomize_hosts=False,  # After a loss it then tries every other server before that one again.
        auth_data=[("digest", f"{_USER}:{keys.registry_password}")],
        default_acl=[make_digest_acl(_USER, keys.registry_password, all=True)],
        connection_retry=KazooRetry(max_tries=-1, delay=0.05, max_delay=min(0.5, timeout / 8)),
        logger=_quiet,
    )
    _limit_handshake(client, min(max(timeout / 3, 1.0), 2 * ANSWER_SECONDS))
    return client


def make_admin(hosts: str, login: str) -> Any:
    """Returns a client that is not started yet, for one who may change the ensemble itself."""
    client = KazooClient(hosts, auth_data=[("digest", login)], randomize_hosts=False, logger=_quiet)
    _limit_handshake(client, ANSWER_SECONDS)
    return client


def _limit_handshake(client: Any, seconds: float) -> None:
    """Limits each attempt to connect. kazoo would spend the whole session on a server that never answers."""
    dial, invoke = client.handler.create_connection, client._connection._invoke
    client.handler.create_connection = lambda *where, **options: dial(
        *where, **{**options, "timeout": seconds}
    )
    client._connection._invoke = lambda _, request, xid=None: invoke(seconds, request, xid)


def close_client(client: Any) -> None:
    """Closes without waiting long for a server that is gone. The session then expires by itself."""
    stopper = threading.Thread(target=lambda: (client.stop(), client.close()), daemon=True)
    stopper.start()
    stopper.join(ANSWER_SECONDS)


@contextlib.contextmanager
def connected(client: Any) -> Iterator[None]:
    """Starts a client for the block. Raises one of `NO_ANSWER`."""
    try:
        if not client.start_async().wait(3 * ANSWER_SECONDS):
            raise KazooTimeoutError
        yield
    finally:
        close_client(client)


def bar(client: Any, root: str, name: str) -> bool:
    """Keeps the coordinators of this name from ever leading. Returns False if it is too late, as one leads.

    This writes and then reads, and a candidate does the same the other way round, so one sees the other.
    """
    with contextlib.suppress(NodeExistsError):
        answer(client.create_async(f"{root}/barred-{name}"))
    answer(client.sync_async(root))
    with contextlib.suppress(NoNodeError):
        leader = msgspec.msgpack.decode(answer(client.get_async(f"{root}/leader"))[0], type=Leader)
        if leader.id.rpartition(".")[0] == name:
            answer(client.delete_async(f"{root}/barred-{name}"))
            return False
    return True


def is_barred(client: Any, root: str, candidate: Leader) -> bool:
    return bool(answer(client.exists_async(f"{root}/barred-{candidate.id.rpartition('.')[0]}")))


def create_job(client: Any, root: str, data: bytes = b"", *, view: bytes = b"", leader: bytes = b"") -> None:
    """Makes the job's nodes, unless they are there. A job under way comes with its `view` and `leader`."""
    if not answer(client.exists_async(BASE)):
        _create_base(client)
    transaction = client.transaction()
    transaction.create(root, data)
    transaction.create(f"{root}/members")
    transaction.create(f"{root}/view", view)
    if leader:
        transaction.create(f"{root}/leader", leader, ephemeral=True)
    if any(isinstance(result, NoAuthError) for result in answer(transaction.commit_async())):
        raise NoAuthError


def _create_base(client: Any) -> None:
    """Makes the node that all jobs share, open to everyone.

    What lies above a chroot takes a second client, since kazoo cannot reach it.
    """
    if client.chroot:
        hosts = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in client.hosts]
        outer = KazooClient(hosts, logger=_quiet)
        try:
            outer.start_async().wait(ANSWER_SECONDS)
            answer(outer.ensure_path_async(client.chroot, acl=OPEN_ACL_UNSAFE))
        finally:
            close_client(outer)
    with contextlib.suppress(NodeExistsError):
        answer(client.create_async(BASE, acl=OPEN_ACL_UNSAFE))


def remove_job(client: Any, root: str) -> None:
    """Removes the job in one transaction, so that no standby finds the leader gone and the job there."""
    for _ in range(20):  # Members may leave between the listing and the transaction.
        if not answer(client.exists_async(root)):
            return
        transaction = client.transaction()
        with contextlib.suppress(NoNodeError):
            for folder in (f"{root}/members", root):
                for child in answer(client.get_children_async(folder)):
                    transaction.delete(f"{folder}/{child}")
            transaction.delete(root)
            answer(transaction.commit_async())
    raise Unavailable("the job's znodes keep changing")
