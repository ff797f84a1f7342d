"""`GET /stream`: the status as server-sent events.

A poller would miss the job's end, since the coordinator exits then. An open stream tells the coordinator
that someone watches, and gives it a way to say the last word.
"""

import asyncio
import contextlib
import json
from typing import Any

from aiohttp import web

from pscluster.common.errors import EXIT_STATUS
from pscluster.psserver.monitor.web.board import StatusBoard

PERIOD_SECONDS = 1.0


def _change(sent: list[Any], now: list[Any]) -> dict[str, Any]:
    """Returns an update: the client keeps its first `keep` records, and appends those in `add`."""
    pairs = enumerate(zip(sent, now, strict=False))
    keep = next((index for index, (old, new) in pairs if old is not new), min(len(sent), len(now)))
    return {"keep": keep, "add": now[keep:]}


class Streams:
    """Answers `/stream`, and counts the streams that are open. It must be made on the event loop's thread."""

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
                update = {"status": status}
                if with_history:
                    update["history"] = {k: _change(sent.get(k, []), now) for k, now in history.items()}
                    sent = history
                await response.write(f"data: {json.dumps(update)}\n\n".encode())
            if final:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._final.wait(), PERIOD_SECONDS)
