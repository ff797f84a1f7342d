"""Where a pass finds its samples: in tables on the device, which hold a whole data set or a few batches."""

import queue
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import JobFailed
from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.shapes import Array

SLOTS = 3
"""One slot holds the batch in use, and two hold batches on their way."""
SLOT_SECONDS = 3600.0
UPLOAD_BYTES = 16 << 20

Read = Callable[[NDArray[np.int64], Mapping[str, NDArray[Any]]], None]
"""Writes the samples of these numbers, as they are stored, into one array for each input."""


class Feed:
    """Holds a table of samples on the device for each input, with the form that says how to read it."""

    def __init__(self, forms: Mapping[str, Form], tables: Mapping[str, Array]) -> None:
        self.forms, self.tables = forms, tables


@dataclass(slots=True)
class Samples:
    """Rows of a feed's tables, for one pass. Whoever does not pass them to a net must release them."""

    feed: Feed
    rows: NDArray[np.int64]
    arrival: Any = None
    """The device's mark after which the rows are in place."""
    on_release: Callable[[Any], None] | None = None

    def release(self, mark: Any = None) -> None:
        """Lets the rows be overwritten once the device has passed `mark`."""
        if release := self.on_release:
            self.on_release = None
            release(self.arrival if mark is None else mark)


class Resident(Feed):
    """A feed that holds a whole data set, so that a step sends the device only the numbers of its samples."""

    def __init__(self, device: Device, forms: Mapping[str, Form], read: Read, samples: int) -> None:
        device.activate()
        super().__init__(forms, {k: device.xp.empty((samples, *f.stored), f.dtype) for k, f in forms.items()})
        size = max(1, UPLOAD_BYTES // sum(form.nbytes for form in forms.values()))
        for start in range(0, samples, size):
            rows = np.arange(start, min(start + size, samples))
            part: dict[str, Array] = {
                name: np.empty((len(rows), *form.stored), form.dtype) for name, form in forms.items()
            }
            read(rows, part)
            for name, values in part.items():
                device.upload(values, self.tables[name][start : start + size])


class Staging(Feed):
    """A feed with slots that a thread fills in turn. A GPU's are pinned, and are copied while it works."""

    def __init__(self, device: Device, forms: Mapping[str, Form], capacity: int, slots: int = SLOTS) -> None:
        pairs = {name: device.staging((slots * capacity, *f.stored), f.dtype) for name, f in forms.items()}
        super().__init__(forms, {name: table for name, (_, table) in pairs.items()})
        self._device, self.capacity = device, capacity
        self._hosts = {name: host for name, (host, _) in pairs.items()}
        self._free: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        for slot in range(slots):
            self._free.put((slot, None))

    def load(self, read: Read, numbers: NDArray[np.int64]) -> Samples:
        """Waits for a free slot, and reads these samples into it. Any thread may call it."""
        try:
            slot, mark = self._free.get(timeout=SLOT_SECONDS)
        except queue.Empty:
            raise JobFailed(f"no batch was used for {SLOT_SECONDS:.0f} s") from None
        part = slice(slot * self.capacity, slot * self.capacity + len(numbers))
        try:
            self._device.wait(mark)
            read(numbers, {name: host[part] for name, host in self._hosts.items()})
            arrival = self._device.send([(h[part], self.tables[k][part]) for k, h in self._hosts.items()])
        except BaseException:
            self._free.put((slot, None))
            raise
        return Samples(self, np.arange(part.start, part.stop), arrival, lambda at: self._free.put((slot, at)))
