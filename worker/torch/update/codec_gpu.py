"""Runs the codecs' CUDA kernels on PyTorch's tensors, with the NVRTC that PyTorch brings and no compiler."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from pscluster.common.codec.gpu import THREADS, cuda_source
from pscluster.common.model.tensors import Floats
from pscluster.worker.runtime.cuda_driver import Driver
from pscluster.worker.torch.state.measures import CUDA_MAJOR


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
