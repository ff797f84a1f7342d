"""The process on a host, reached here through a local shell."""

import queue
import signal
import threading

import pytest

from pscluster.common.errors import InputError
from pscluster.deploy.hosts.errands import Errand, run_errands
from pscluster.deploy.hosts.remote_process import ProcessEnd, RemoteProcess
from pscluster.deploy.hosts.routes import HERE, HostRoute, quote
from pscluster.deploy.supervise.orders import Order, Ping, SentPiece
from tests.harness import PATIENCE


def start(script, first=(), **options):
    inbox = queue.SimpleQueue()
    process = RemoteProcess(HERE, Order, inbox.put, **options)
    process.start(script, first)
    return process, lambda: inbox.get(timeout=PATIENCE)


def test_errors_do_not_split_a_large_message():
    message = SentPiece("name", bytes(range(256)) * 8000)
    process, news = start("for i in $(seq 500); do echo noise >&2; done & cat; wait; exit 3", [message])
    process.release()
    found = list(iter(news, ProcessEnd(3, None)))
    assert found.count("noise") == 500 and found.count(message) == 1 and len(found) == 501


def test_heartbeats_fill_the_pauses():
    process, news = start("exec cat", heartbeat=Ping(1), heartbeat_seconds=0.01)
    assert [news(), news()] == [Ping(1), Ping(1)]
    process.release()
    assert process.close(PATIENCE) == 0


def test_a_silent_process_is_killed():
    status, error = start("exec sleep 600", patience=0.1)[1]()
    assert (status, str(error)) == (-signal.SIGKILL, "no word for 0.1 s")


def test_errands_keep_their_lines_in_order_and_leave_no_thread():
    before = set(threading.enumerate())
    done = Errand("a", HERE, "echo 1; echo 2 >&2; printf 3; exit 4", b"", PATIENCE)
    late = Errand("b", HERE, "exec sleep 600", bytes(1 << 20), 0.1)
    run_errands([done, late], "", print)
    assert (done.lines, done.status, late.status) == (["1", "2", "3"], 4, None)
    assert set(threading.enumerate()) <= before


def test_bytes_reach_an_errand_as_they_are(tmp_path):
    """The installer gets its wheel in this way."""
    payload, copy = bytes(range(256)) * 4096, tmp_path / "copy"
    errand = Errand("a", HERE, f"head -c {len(payload)} > {quote(str(copy))}", payload, PATIENCE)
    run_errands([errand], "", print)
    assert (errand.status, copy.read_bytes()) == (0, payload)


def test_a_command_that_cannot_be_run_is_named(tmp_path):
    (program := tmp_path / "ssh").touch(0o700)
    with pytest.raises(InputError, match="to reach a: Exec format error"):
        run_errands([Errand("a", HostRoute("ssh", [str(program)]), "true", b"", PATIENCE)], "", print)
