"""The brake on a connection between two hosts. tests/faults/test_full_link.py has it in a whole job."""

import contextlib
import math
import os
import socket
import threading
import time

import pytest

from pscluster.common.net import paths
from tests.harness import wait_until
from tests.testbed.network import Network

pytestmark = pytest.mark.slow


def test_a_window_is_held_only_while_a_queue_is_long(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "BRAKE_SECONDS", 1.0)
    with Network(tmp_path, hosts=2, sshd=False) as network, contextlib.ExitStack() as stack:
        network.shape(None)
        network.delay(0.02, router=(4e6, 3))
        far, near = network.hosts
        listener = stack.enter_context(near.call(socket.create_server, (near.address, 999)))
        sender = stack.enter_context(far.call(socket.create_connection, (near.address, 999)))
        receiver, watched = stack.enter_context(listener.accept()[0]), paths.Paths(0.4)
        receiver.setblocking(False)
        watched.watch(receiver.fileno(), 999)
        received = 0

        def is_held():
            nonlocal received
            with contextlib.suppress(BlockingIOError):
                received += len(receiver.recv(1 << 22))
            if (now := time.monotonic()) >= watched.due_at:
                watched.tend(now)
            return watched.due_at - now <= paths.TICK_SECONDS and window() < 400_000

        def window():
            return receiver.getsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP)

        threading.Thread(target=sender.sendall, args=(bytes(6_000_000),), daemon=True).start()
        wait_until(lambda: is_held() and received > 5_000_000, "the window to be held")
        wait_until(lambda: is_held() and window() == paths.SPARE_BYTES, "an idle window to close")
        wait_until(lambda: not is_held() and window() > 100_000, "the window to be given back")
        assert received == 6_000_000

        # Another connection that gets the same descriptor is left alone.
        with socket.socket() as other:
            os.dup2(other.fileno(), receiver.fileno())
            watched.tend(time.monotonic())
        assert watched.due_at == math.inf
