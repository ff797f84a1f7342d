"""Runs the codecs' CUDA kernels on PyTorch's tensors, with the NVRTC that PyTorch brings and no compiler."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pscluster.common.codec.gpu import THREADS, GpuCodec, cuda_source
from pscluster.common.model.tensors import Floats
from pscluster.common.protocol.messages import Form
from pscluster.common.protocol.view import Stamp
from pscluster.worker.runtime.cuda_driver import Driver
from pscluster.worker.torch.state.measures import CUDA_MAJOR
from pscluster.worker.torch.update.streams import Lane

LANDING_CHUNKS = 24
"""Copies wait for so many chunks, since each call to CUDA costs as much as a few megabytes."""


class TorchGpu:
    """A `CodecDevice` for the codecs. Making one raises OSError if the kernels cannot be built."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._driver, names = device, Driver(device.index), ("encode", "advance")
        self._kernels = dict(zip(names, self._driver.build(cuda_source(), CUDA_MAJOR, *names), strict=True))

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float32, device=self._device)

    def upload(self, host: Floats, out: Tensor) -> None:
        out.copy_(torch.from_numpy(host), non_blocking=True)

    def download(self, array: Tensor, host: Floats) -> None:
        torch.from_numpy(host).copy_(array, non_blocking=True)

    def launch(self, kernel: str, blocks: int, *arguments: Any) -> None:
        values = [ctypes.c_int64(a.data_ptr() if isinstance(a, Tensor) else a) for a in arguments]
        stream = torch.cuda.current_stream(self._device).cuda_stream
        with self._driver.current():
            self._driver.launch(self._kernels[kernel], blocks, THREADS, stream, *values)


class PackedMean:
    """Copies the packed chunks of a mean to the GPU as they arrive, and unpacks them when all are there.

    The `Receiver` owns it and tells it of arrivals, and `MeanPusher` calls `unpack`.
    """

    def __init__(self, codec: GpuCodec, changes: Floats, lane: Lane) -> None:
        self._codec, self._changes, self._lane = codec, changes, lane
        self._stamp: Stamp | None = None
        self._waiting: list[int] = []
        self._landed: list[int] = []
        self._whole: list[int] = []
        """The chunks that are plain on the host, such as those that were kept through a view change."""

    def arrived(self, stamp: Stamp, chunks: Sequence[int], form: Form) -> None:
        if stamp != self._stamp:
            self._stamp, self._waiting, self._landed, self._whole = stamp, [], [], []
        if form == "whole":
            self._whole += chunks
        elif form == "packed":
            self._waiting += chunks
        if len(self._waiting) >= LANDING_CHUNKS:
            self.land()

    def land(self) -> None:
        chunks, self._waiting = self._waiting, []
        if chunks:
            with self._lane.copying():
                self._codec.receive(chunks, self._changes)
            self._landed += chunks

    def unpack(self, mean: Floats, flat: Tensor) -> bool:
        """Writes the mean to `flat`; or returns False if none of it came packed, so the host has it all."""
        self.land()
        if not self._landed:
            return False
        flat.zero_()
        self._lane.drain()  # The next step's replies may overwrite the host's copy as soon as this returns.
        self._codec.advance(self._landed, flat)
        for span in self._codec.packing.plan.spans(self._whole):
            flat[span].copy_(torch.from_numpy(mean[span]), non_blocking=True)
        self._lane.follow_compute()
        return True
