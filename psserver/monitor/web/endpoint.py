"""The HTTP server's socket and thread. The coordinator hands it snapshots and never waits for it."""

import ipaddress
import socket
import threading

from pscluster.common.errors import JobFailed
from pscluster.common.net.ports import PortRange, family_of, take_port
from pscluster.psserver.monitor.web.board import StatusBoard


class StatusEndpoint(StatusBoard):
    """A board that serves itself. It owns the listening socket and the HTTP thread."""

    def __init__(
        self, address: str, port: int, former_port: int, advertised: str, ports: PortRange | None = None
    ) -> None:
        """With no `port`, the last coordinator's is tried first, so that an open dashboard comes back."""

        def listen(port: int) -> socket.socket:
            return socket.create_server((address, port), family=family_of(address))

        if ports and not ports[0] <= former_port <= ports[1]:
            former_port = 0
        for choice in [port] if port else [former_port, 0]:
            try:
                self.socket = listen(choice) if choice else take_port(listen, address, ports)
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
