"""The HTTP server's socket and thread. The coordinator hands it snapshots and never waits for it."""

import ipaddress
import socket
import threading

from pscluster.common.errors import JobFailed
from pscluster.psserver.monitor.web.board import StatusBoard


class StatusEndpoint(StatusBoard):
    """A board that serves itself. It owns the listening socket and the HTTP thread."""

    def __init__(self, address: str, port: int, former_port: int, advertised: str) -> None:
        """With no `port`, the last coordinator's is tried first, so that an open dashboard comes back."""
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
        super().__init__(address, ipaddress.ip_address(bound).is_loopback)
        host = advertised if ipaddress.ip_address(bound).is_unspecified else address
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def start(self) -> None:
        threading.Thread(target=self._serve, name="status", daemon=True).start()

    def _serve(self) -> None:
        # Imported here, as aiohttp takes longer to load than the first view takes to form.
        from pscluster.psserver.monitor.web.routes import serve

        serve(self, self.socket)
