"""CUDA's streams, events and pinning, each with a CPU counterpart that does its work at once."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from pscluster.common.model.tensors import Floats

log = logging.getLogger(__name__)

_PORTABLE = 1


def _after(event: Any, action: Callable[[], None]) -> None:
    event.synchronize()
    action()


class Lane:
    """A stream for copies, beside the one that computes, and a thread for what must follow each copy.

    The script's thread cannot do that: it runs far ahead of the device, and then waits in calls of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._courier = ThreadPoolExecutor(1, "lane")
        self._errands: deque[Future[None]] = deque()

    def follow_compute(self) -> None:
        """Later copies wait for what has been queued for computing so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def precede_compute(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield

    def then(self, action: Callable[[], None], *, at_leisure: bool = False) -> None:
        """Runs `action` after the copies so far, and after earlier actions.

        A wait that is `at_leisure` leaves its core to others, and may end a little later.
        """
        if self._stream is None:
            return action()
        event = torch.cuda.Event(blocking=at_leisure)
        event.record(self._stream)
        self._errands.append(self._courier.submit(_after, event, action))

    def finish(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Waits for all copies and actions. Before each wait for an action, it calls `meanwhile`."""
        while self._errands:
            if not (errand := self._errands.popleft()).done():
                meanwhile()
            errand.result()
        self.drain()

    def drain(self) -> None:
        if self._stream:
            self._stream.synchronize()


class Pins:
    """Host memory that the GPU reads and writes directly."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._addresses: list[int] = []

    def pin(self, array: Floats) -> None:
        if self._device.type != "cuda":
            return
        status = int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, _PORTABLE))
        if not status:
            return self._addresses.append(array.ctypes.data)
        log.warning("cannot pin host memory (CUDA error %d), so copies to the GPU will be slower", status)
        with contextlib.suppress(RuntimeError):  # The next kernel's launch reports that error, and clears it.
            torch.ones(1, device=self._device)

    def release(self) -> None:
        while self._addresses:
            torch.cuda.cudart().cudaHostUnregister(self._addresses.pop())
