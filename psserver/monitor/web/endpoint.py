"""The HTTP server's socket and thread. The coordinator hands it snapshots and never waits for it."""

import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from pscluster.common.errors import JobFailed


class StatusEndpoint:
    """`status` and `history` are replaced whole by the coordinator's thread, and never edited."""

    def __init__(self, address: str, port: int, former_port: int, advertised: str) -> None:
        """With no `port`, the last coordinator's is tried first, so that an open dashboard comes back."""
        self.address = address
        self.status: dict[str, Any] = {}
        self.history: dict[str, list[Any]] = {}
        self.shown_at = time.monotonic()
        self.final = False
        """Whether the snapshot is the job's last."""
        self.on_final: Callable[[], object] = lambda: None
        self.unwatched = threading.Event()
        """Set while no stream is open."""
        self.unwatched.set()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        for choice in [port] if port else [former_port, 0]:
            try:
                self.socket = socket.create_server((address, choice), family=family)
                break
            except OSError as error:
                if port or not choice:
                    raise JobFailed(
                        f"the status cannot listen on {address} port {choice}: {error.strerror}; "
                        "change cluster.status_address or cluster.status_port"
                    ) from None
        bound, port = self.socket.getsockname()[:2]
        self.on_loopback = ipaddress.ip_address(bound).is_loopback
        host = advertised if ipaddress.ip_address(bound).is_unspecified else address
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def start(self) -> None:
        threading.Thread(target=self._serve, name="status", daemon=True).start()

    def show(self, status: dict[str, Any], history: dict[str, list[Any]]) -> None:
        self.status, self.history, self.shown_at = status, history, time.monotonic()

    def finish(self, seconds: float) -> None:
        """Sends the present snapshot to every open stream as its last. With none, it returns at once."""
        self.final = True
        self.on_final()
        self.unwatched.wait(seconds)

    def _serve(self) -> None:
        # Imported here, as aiohttp takes longer to load than the first view takes to form.
        from pscluster.psserver.monitor.web.routes import serve

        serve(self)
