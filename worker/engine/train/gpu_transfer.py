"""The CuPy side of a worker's exchange: pinned copies, which run beside the compute stream."""

import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from pscluster.common.codec.gpu import THREADS, GpuCodec, cuda_source
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.messages import Form
from pscluster.common.protocol.view import Stamp
from pscluster.worker.engine.base.device import Device
from pscluster.worker.protocol.exchange import NOTICE_CHUNKS
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.session import Session, Turn

log = logging.getLogger(__name__)

_PORTABLE = 1
_TO_DEVICE, _TO_HOST = 1, 2


class CupyGpu:
    """A `CodecDevice` for the codecs."""

    def __init__(self) -> None:
        module = cupy.RawModule(code=cuda_source())
        self._kernels = {name: module.get_function(name) for name in ("encode", "advance")}

    def zeros(self, count: int) -> Any:
        return cupy.zeros(count, np.float32)

    @staticmethod
    def upload(host: Floats, out: Any) -> None:
        out.data.copy_from_host_async(host.ctypes.data, host.nbytes, cupy.cuda.get_current_stream())

    @staticmethod
    def download(array: Any, host: Floats) -> None:
        array.data.copy_to_host_async(host.ctypes.data, host.nbytes, cupy.cuda.get_current_stream())

    def launch(self, kernel: str, blocks: int, *arguments: Any) -> None:
        typed = tuple(np.int64(value) if isinstance(value, int) else value for value in arguments)
        self._kernels[kernel]((blocks,), (THREADS,), typed)


class CudaMirror:
    """The weights and the gradient on the GPU. Chunks cross the bus while backward and the servers work."""

    def __init__(self, device: Device, on_arrival: Callable[[], None], *, coded: bool) -> None:
        self._device, self._on_arrival = device, on_arrival
        self.weights: Any = None
        self.gradient: Any = None
        """Made when there are servers to exchange with. If those only average, `weights` gets the mean."""
        self._arriving: Stamp | None = None
        self._present: set[int] = set()
        self._up, self._down = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        self._gpu = CupyGpu() if coded else None
        self._codec: GpuCodec | None = None
        self._pinned: list[int] = []
        self._copies: queue.SimpleQueue[tuple[Any, Callable[[], None]]] = queue.SimpleQueue()
        self._error: BaseException | None = None
        threading.Thread(target=self._follow_copies, name="copies", daemon=True).start()

    def release(self) -> None:
        self._up.synchronize()
        self._down.synchronize()
        while self._pinned:
            cupy.cuda.runtime.hostUnregister(self._pinned.pop())

    def attach(self, memory: HostMemory) -> None:
        self._memory = memory
        if memory.payloads.plan.is_tail:  # No gradient leaves the pool.
            self.weights = self.gradient = None
            return
        if self.weights is None:
            size = memory.payloads.plan.size
            self.weights, self.gradient = (cupy.zeros(size, np.float32) for _ in range(2))
        if (packing := memory.payloads.codec) is None:
            self._codec = None
        elif not self._codec or self._codec.packing is not packing:
            self._gpu, self._codec = self._gpu or CupyGpu(), None  # The old one's memory is freed first.
            self._codec = GpuCodec(self._gpu, packing)
        self._device.synchronize()  # The other streams must find the buffers zeroed.
        for array in memory.crossing:
            try:
                cupy.cuda.runtime.hostRegister(array.ctypes.data, array.nbytes, _PORTABLE)
                self._pinned.append(array.ctypes.data)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                log.warning("cannot pin host memory (%s), so copies to the GPU will be slower", error)

    def arrived(self, stamp: Stamp, chunks: Sequence[int], weights: Floats, form: Form) -> None:
        """A chunk's reply follows its push, so no work that counts still reads the old values."""
        if form == "packed" and self._codec:
            with self._on(self._up):
                self._codec.receive(chunks, self._memory.changes)
                self._codec.advance(chunks, self.weights)
        elif form != "unchanged" and self.weights is not None:
            self._copy(chunks, weights.ctypes.data, self.weights.data.ptr, _TO_DEVICE, self._up)
        if stamp != self._arriving:
            self._arriving, self._present = stamp, set()
        self._present.update(chunks)
        self._on_arrival()

    def has(self, stamp: Stamp, tensors: Sequence[int]) -> bool:
        """Tells whether these tensors of a version have come. If so, later work waits for their copies."""
        chunks_of = self._memory.payloads.plan.chunks_of
        if stamp != self._arriving or not all(self._present.issuperset(chunks_of[i]) for i in tensors):
            return False
        self.await_weights()
        return True

    def await_weights(self) -> None:
        if self._error:
            raise self._error
        self._device.stream.wait_event(self._up.record())

    def send(self, session: Session, turn: Turn, chunks: Sequence[int], weight: float, hyper: Hyper) -> None:
        """Copies chunks to the host once the work queued so far is done, and then has them pushed."""
        memory, codec = self._memory, self._codec if self._memory.payloads.packer(turn.step) else None
        self._down.wait_event(self._device.stream.record())
        # Neighbours lie on different servers, and each server should get a few chunks in one notice.
        run = max(NOTICE_CHUNKS, NOTICE_CHUNKS // 2 * len(turn.view.primaries))
        for some in (chunks[start : start + run] for start in range(0, len(chunks), run)):
            if codec:
                with self._on(self._down):
                    codec.encode(turn.attempt, some, self.gradient, (), memory.packed)
            else:
                self._copy(some, self.gradient.data.ptr, memory.gradient.ctypes.data, _TO_HOST, self._down)
            push = functools.partial(session.push, turn, some, weight, hyper, packed=bool(codec))
            self._copies.put((self._down.record(), push))

    def drain(self) -> None:
        """Waits until the next backward may overwrite the gradient."""
        self._down.synchronize()

    def _copy(self, chunks: Sequence[int], source: int, target: int, direction: int, stream: Any) -> None:
        for span in self._memory.payloads.plan.spans(chunks):
            start, nbytes = 4 * span.start, 4 * (span.stop - span.start)
            cupy.cuda.runtime.memcpyAsync(target + start, source + start, nbytes, direction, stream.ptr)

    @contextlib.contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        """CuPy's own `with` would go back to the default stream, and not to the device's."""
        stream.use()
        try:
            yield
        finally:
            self._device.stream.use()

    def _follow_copies(self) -> None:
        self._device.activate()
        while True:
            event, then = self._copies.get()
            try:
                event.synchronize()
                then()
            except BaseException as error:
                self._error = error
