"""A pool's sockets lie in the host's abstract namespace, where any process can reach them."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pscluster.common.protocol.view import Member
from pscluster.worker.runtime.pool import mesh


def members(*pids):
    return [
        Member(f"{os.getpid()}-{rank}", f"w{rank}", "worker", "here", pid) for rank, pid in enumerate(pids)
    ]


def test_a_process_that_the_view_does_not_name_is_hung_up_on():
    pool, wanted = members(os.getpid(), os.getppid()), [True]
    own = mesh.Mesh(0, lambda: bool(wanted))
    with ThreadPoolExecutor() as threads, mesh._new_socket() as stranger:
        connecting = threads.submit(own.connect, pool, 1)
        while stranger.connect_ex(mesh._address(pool[0], 1)):
            time.sleep(0.01)
        heard = stranger.recv(1)
        wanted.clear()
        assert isinstance(connecting.exception(), mesh.Disbanded)
    assert heard == b"" and not own.links


@pytest.mark.parametrize(("is_full", "words"), [(False, "another process"), (True, "did not answer")])
def test_a_strangers_listener_is_not_taken_for_a_worker(is_full, words, monkeypatch):
    monkeypatch.setattr(mesh, "MEETING_SECONDS", 0.2)
    pool, own = members(os.getppid(), os.getpid()), mesh.Mesh(1, lambda: True)
    with mesh._new_socket() as stranger, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as waiting:
        stranger.bind(mesh._address(pool[0], 2))
        stranger.listen(0)
        if is_full:
            waiting.connect(mesh._address(pool[0], 2))
        with pytest.raises(OSError, match=words):
            own.connect(pool, 2)
    own.close()
