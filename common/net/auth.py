"""Decides during ZeroMQ's handshake who may connect (ZAP, RFC 27 of the ZeroMQ project).

That is the only place where a stranger can be stopped in time: once it is in, ZeroMQ buffers as many
frames as it cares to send, and hands it the replies of any member whose identity it claims.
"""

import hmac
import threading
from typing import Any

import zmq

_ZAP, _STOP = "inproc://zeromq.zap.01", "inproc://gate-stop"


class Authenticator:
    """Checks the key of each peer that connects to a context's sockets, from a thread of its own."""

    def __init__(self, context: zmq.Context[Any], mechanism: bytes, credential: bytes) -> None:
        """`credential` is a public key for CURVE, and a password for PLAIN."""
        self._mechanism, self._credential = mechanism, credential
        requests, stopped, self._stop = (context.socket(kind) for kind in (zmq.REP, zmq.PAIR, zmq.PAIR))
        requests.linger = stopped.linger = self._stop.linger = 0
        requests.bind(_ZAP)
        stopped.bind(_STOP)
        self._stop.connect(_STOP)
        self._thread = threading.Thread(target=self._run, args=(requests, stopped), name="gate", daemon=True)
        self._thread.start()

    def _run(self, requests: Any, stopped: Any) -> None:
        with requests, stopped:
            while stopped not in dict(zmq.zmq_poll([(requests, zmq.POLLIN), (stopped, zmq.POLLIN)])):
                version, number, _domain, _address, _identity, mechanism, *shown = requests.recv_multipart()
                known = mechanism == self._mechanism and hmac.compare_digest(shown[-1], self._credential)
                requests.send_multipart([version, number, b"200" if known else b"400", b"", b"", b""])

    def close(self) -> None:
        if self._thread.is_alive():
            self._stop.send(b"", zmq.DONTWAIT)
            self._thread.join(5)
        self._stop.close()
