"""What the status endpoint answers, and to whom."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import re
import socket
import time
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from pscluster.common.errors import EXIT_STATUS
from pscluster.psserver.monitor.web.board import StatusBoard
from pscluster.psserver.monitor.web.page import content_policy, page

PERIOD_SECONDS = 1.0
STALE_SECONDS = 10.0
"""The coordinator shows a snapshot ten times a second; after so long without one it counts as stuck."""
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": content_policy(live=True),
    "X-Content-Type-Options": "nosniff",
}
_HOST = re.compile(r"(?:\[([^]]+)\]|([^:]+))(?::\d*)?")


def is_own_host(header: str, address: str) -> bool:
    """Returns False for a name that a foreign web page could point at loopback, to read the status.

    An IP address is no such name. The port is not looked at, since a tunnel may change it.
    """
    if not (match := _HOST.fullmatch(header)):
        return False
    name = (match[1] or match[2]).lower().removesuffix(".")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    return name in ("localhost", address.lower()) or name.endswith(".localhost")


def _change(sent: list[Any], now: list[Any]) -> dict[str, Any]:
    """Returns an update: the client keeps its first `keep` records, and appends those in `add`."""
    pairs = enumerate(zip(sent, now, strict=False))
    keep = next((index for index, (old, new) in pairs if old is not new), min(len(sent), len(now)))
    return {"keep": keep, "add": now[keep:]}


class Streams:
    """Answers `/stream` with server-sent events, and counts streams. It is made on the event loop's thread.

    A poller would miss the job's end, since the coordinator exits then. An open stream tells the coordinator
    that someone watches, and gives it a way to say the last word.
    """

    def __init__(self, board: StatusBoard) -> None:
        self._board, self._open = board, 0
        self._final = asyncio.Event()
        loop = asyncio.get_running_loop()
        board.when_final(lambda: loop.call_soon_threadsafe(self._final.set))

    async def answer(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        )
        self._open += 1
        self._board.unwatched.clear()
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await self._send(response, with_history="history" in request.query)
                await response.write_eof()
        finally:
            self._open -= 1
            if not self._open:
                self._board.unwatched.set()
        return response

    async def _send(self, response: web.StreamResponse, with_history: bool) -> None:
        board = self._board
        sent: dict[str, list[Any]] = {}
        while True:
            final, status, history = board.final, board.status, board.history
            if final or status["state"] not in EXIT_STATUS:  # The end is told once the result is on the disk.
                update = {"status": status, "run": board.run}
                if with_history:
                    update["history"] = {k: _change(sent.get(k, []), now) for k, now in history.items()}
                    sent = history
                await response.write(f"data: {json.dumps(update)}\n\n".encode())
            if final:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._final.wait(), PERIOD_SECONDS)


def _application(board: StatusBoard) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "localhost")
        if board.on_loopback and not is_own_host(host, board.address):
            raise web.HTTPForbidden(text="Use localhost or an IP address, or set cluster.status_address.\n")
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"], text="The status is read-only.\n")
        return await handler(request)

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def dashboard(_: web.Request) -> web.Response:
        return web.Response(text=page(), content_type="text/html")

    async def status(_: web.Request) -> web.Response:
        return web.json_response(board.status)

    async def history(_: web.Request) -> web.Response:
        return web.json_response(board.history)

    async def health(_: web.Request) -> web.Response:
        state, age = board.status["state"], time.monotonic() - board.shown_at
        if age > STALE_SECONDS:
            return web.Response(status=503, text=f"the coordinator has been stuck for {age:.0f} s\n")
        return web.Response(status=503, text="failed\n") if state == "failed" else web.Response(text="ok\n")

    async def scrape(_: web.Request) -> web.Response:
        from pscluster.psserver.monitor.web import metrics  # Most jobs are never scraped.

        return web.Response(
            body=metrics.exposition(board.status), headers={"Content-Type": metrics.CONTENT_TYPE}
        )

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_headers)
    routes = {"/": dashboard, "/status": status, "/history": history, "/healthz": health, "/metrics": scrape}
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    app.router.add_get("/stream", Streams(board).answer, allow_head=False)
    return app


def serve(board: StatusBoard, listener: socket.socket) -> None:
    async def main() -> None:
        runner = web.AppRunner(_application(board), access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.Event().wait()

    # Otherwise each malformed request would put a traceback on the launcher's terminal.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    asyncio.run(main())
