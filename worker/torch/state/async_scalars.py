"""Numbers on their way from a GPU, which cross in batches: a copy and an event for each would slow a step."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

BATCH, BATCH_SECONDS = 64, 0.25
"""A batch leaves when it is full, when it is this old, or when one of its numbers is needed."""


class _Batch:
    def __init__(self, device: torch.device) -> None:
        self._values = torch.zeros(BATCH, dtype=torch.float32, device=device)
        self.free = list(enumerate(self._values.unbind()))
        self.due = time.monotonic() + BATCH_SECONDS
        self._event: Any = None

    def send(self) -> Any:
        if self._event is None:
            self.free, self.on_host = [], self._values.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(self._values.device).record_event()
        return self._event


class AsyncScalar(NamedTuple):
    batch: _Batch
    place: int

    def done(self) -> bool:
        return (not self.batch.free or time.monotonic() > self.batch.due) and self.batch.send().query()

    def result(self) -> float:
        self.batch.send().synchronize()
        return float(self.batch.on_host[self.place])


class AsyncFlag:
    """One truth value. Reading it waits for the work that made it, and not for what was queued since."""

    def __init__(self, value: Tensor) -> None:
        self._value = value.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(value.device).record_event() if value.is_cuda else None

    def result(self) -> bool:
        if self._event:
            self._event.synchronize()
        return bool(self._value)


class AsyncScalars:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._batch: _Batch | None = None

    def of(self, value: Tensor) -> AsyncScalar:
        if self._batch is None or not self._batch.free:
            self._batch = _Batch(self._device)
        place, own = self._batch.free.pop()
        own.copy_(value.reshape(()) if value.dim() else value)
        return AsyncScalar(self._batch, place)
