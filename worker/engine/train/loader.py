"""Brings a data set's samples to the layer engine's device: all at once if they fit, or ahead of need."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from pscluster.worker.data.dataset import Dataset
from pscluster.worker.data.prefetch import Prefetcher
from pscluster.worker.engine.execute.feed import SLOTS, Resident, Samples, Staging
from pscluster.worker.engine.execute.net import Net

K = TypeVar("K", bound=Hashable)

RESIDENT_BYTES = 512 << 20
"""A data set up to this size, as it is stored, stays on the GPU."""
LOOK_AHEAD = SLOTS - 1


def stays_on_gpu(samples: int, sample_bytes: int) -> bool:
    return samples * sample_bytes <= RESIDENT_BYTES


class DeviceLoader(Generic[K]):
    """Hands a net the samples of one phase.

    It owns their feed on the device, and the prefetching thread. `numbers` says which samples a key stands
    for. It must be pure, and may be called from a thread.
    The same holds for `draw`, which gives the key's random bits if the data set `varies`.
    """

    def __init__(
        self,
        net: Net,
        phase: str,
        data: Dataset,
        numbers: Callable[[K], NDArray[np.int64]],
        draw: Callable[[K], int] | None = None,
    ) -> None:
        self._net, self._data, self._numbers, self._draw = net, data, numbers, draw
        self._forms = {name: data.forms[name] for name in net.schedule(phase).loads}
        self._resident: Resident | None = None
        self._staging: Staging | None = None
        self._prefetcher: Prefetcher[K, Samples] = Prefetcher(self._load, Samples.release)
        fits = stays_on_gpu(len(data), sum(form.nbytes for form in self._forms.values()))
        if net.device.name != "cpu" and fits and not draw:
            self._resident = Resident(net.device, self._forms, data.read, len(data))

    def get(self, key: K, size: int, upcoming: Iterable[K] = ()) -> Samples:
        """`size` is the most samples that this key or an upcoming one has. No pass may be under way."""
        if self._resident:
            return Samples(self._resident, self._numbers(key))
        if self._staging is None or self._staging.capacity < size:
            self._prefetcher.clear()
            if self._staging:
                size, self._staging = max(size, self._staging.capacity * 5 // 4), None
                self._net.forget()
            self._staging = Staging(self._net.device, self._forms, size)
        return self._prefetcher.get(key, list(itertools.islice(upcoming, LOOK_AHEAD)))

    def _load(self, key: K) -> Samples:
        assert self._staging is not None
        read = functools.partial(self._data.read, draw=self._draw(key)) if self._draw else self._data.read
        return self._staging.load(read, self._numbers(key))
