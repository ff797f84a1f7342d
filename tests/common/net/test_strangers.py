"""Peers that do not belong, or that send nonsense, at the sockets of a job that this test starts."""

import contextlib
import json
import random
import socket
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
import zmq
from zmq.utils import z85

from pscluster.common.net.keys import Keys, new_secret
from pscluster.common.net.transport import Network
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.wire import MAX_FRAME_BYTES, PROTOCOL, Wire
from pscluster.deploy.membership.tickets import read_ticket
from tests.harness import ENDLESS, assert_close, marked_processes, small_job
from tests.oracle import oracle


class Caller:
    """Makes one connection for each thing that it tries, and keeps it open."""

    def __init__(self, keys, encrypt, member):
        self.keys, self.member, self.sockets = keys, member, []
        self.other = Keys(new_secret(), "another-job")
        self._own = Network("own", keys, encrypt=encrypt, link_timeout=5)
        self._foreign = Network("foreign", self.other, encrypt=encrypt, link_timeout=5)
        self._mismatched = Network("mismatched", keys, encrypt=not encrypt, link_timeout=5)

    def trials(self):
        leave, noise = self._own.wire.encode(m.Leave()), random.Random(1).randbytes(4096)
        yield "no key", lambda at: self._send(at, None, [leave])
        yield "a wrong key", lambda at: self._send(at, self._foreign, [leave])
        yield "the other mechanism", lambda at: self._send(at, self._mismatched, [leave])
        yield "a member's identity", lambda at: self._send(at, None, [leave], identity=self.member)
        # With encryption this completes CURVE's own handshake, so that only the authenticator can refuse it.
        knowing = {"curve_serverkey": self.keys.listener[0]} if self._own.encrypt else {}
        yield (
            "a wrong key, the listener's public key and a member's identity",
            lambda at: self._send(at, self._foreign, [leave], identity=self.member, **knowing),
        )
        yield "bytes that are not ZeroMQ's", lambda at: self._raw(at, b"GET / HTTP/1.0\r\n\r\n" + noise)
        admitted = {
            "another job's message": [Wire(self.other.tag).encode(m.Leave())],
            "another protocol version": [leave[:3] + bytes([PROTOCOL + 1]) + leave[4:]],
            "an empty frame": [b""],
            "a short frame": [leave[:-2]],
            "a random frame": [noise],
            "a random frame behind the job's tag": [leave[:20] + noise],
            "an array of odd length": [leave, b"odd"],
            "an oversized frame": [leave, bytes(MAX_FRAME_BYTES + 4)],
            "an order from one who is no member": [self._own.wire.encode(m.Stop("finished"))],
        }
        for name, frames in admitted.items():
            yield name, lambda at, frames=frames: self._send(at, self._own, frames)

    def _send(self, endpoint, network, frames, **options):
        dealer = self._own.socket(zmq.DEALER)
        self.sockets.append(dealer)
        if network:
            network.show_key(dealer)
        for name, value in {"reconnect_ivl": -1, **options}.items():
            setattr(dealer, name, value)
        dealer.connect(endpoint)
        with contextlib.suppress(zmq.Again):  # The refusal came first.
            dealer.send_multipart(frames, zmq.DONTWAIT)

    def _raw(self, endpoint, data):
        with socket.create_connection(("127.0.0.1", urlsplit(endpoint).port), 10) as connection:
            connection.sendall(data)

    def close(self):
        for network in (self._own, self._foreign, self._mismatched):
            network.close()


def coordinator_endpoint(run, status):
    sockets = psutil.Process(status["coordinator"]["pid"]).net_connections()
    [port] = {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN} - {urlsplit(run.url).port}
    return f"tcp://127.0.0.1:{port}"


def assert_no_secret(ticket, places):
    keys = Keys(ticket.secret, ticket.job_id)
    raw = [keys.tag, z85.decode(keys.listener[1]), z85.decode(keys.caller[1])]
    secrets = [ticket.secret.encode(), keys.registry_password.encode(), keys.listener[1], keys.caller[1]]
    for secret in [*secrets, *raw, *(key.hex().encode() for key in raw)]:
        assert [place for place, text in places.items() if secret in text] == []


@pytest.mark.parametrize("encrypt", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_is_refused_and_counted_while_training_goes_on(tmp_path, launch, encrypt):
    cluster = {"servers": 1, "encrypt": encrypt, "transport": "tcp", "balance": "off", "session_timeout": 20}
    job = small_job(tmp_path, train={"steps": ENDLESS}, optimizer={"lr": 0.0002}, cluster=cluster)
    run = launch(job)
    status, ticket = run.until_steps(), read_ticket(run.out)
    coordinator, server = coordinator_endpoint(run, status), status["servers"][0]["endpoint"]
    assert status["refused"] == 0
    keys, member = Keys(ticket.secret, ticket.job_id), status["workers"][0]["incarnation"].encode()
    with contextlib.closing(Caller(keys, encrypt, member)) as caller:
        trials = dict(caller.trials())
        for expected, (name, trial) in enumerate(trials.items(), 1):
            trial(coordinator)
            status = run.until(lambda s, n=expected: s["refused"] >= n, f"{name} to be refused")
            assert status["refused"] == expected, name
        for trial in trials.values():  # All at once, since a server reports only twice a second.
            trial(server)
        expected = 2 * len(trials)
        run.until(lambda s: s["refused"] >= expected, "the server to refuse them too")
        status = run.until_steps()
        assert not any(dealer.poll(0) for dealer in caller.sockets), "a stranger was answered"
    assert (status["view"], status["refused"]) == (1, expected)

    places = {p.pid: " ".join(p.cmdline()).encode() for p in marked_processes(run.mark)}
    assert len(places) > 4
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    places |= {r: direct.open(run.url + r, timeout=30).read() for r in ("/status", "/history", "/metrics")}
    assert json.loads(places["/status"])["refused"] >= expected
    step, weights = run.interrupt()
    places |= {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    assert_no_secret(ticket, places | {"the output": run.output.encode()})
    for log in ("coordinator", "server-0"):
        [text] = [path.read_text() for path in (run.out / "logs").glob(f"{log}*.log")]
        assert "refused a message of another job" in text and f"protocol version {PROTOCOL + 1}" in text
    assert_close(weights, oracle(job, step))
