"""Runs the codecs' CUDA kernels on PyTorch's tensors, with the NVRTC that PyTorch brings and no compiler."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from pscluster.common.codec.gpu import THREADS, cuda_source
from pscluster.common.model.tensors import Floats


def _check(status: int, call: str) -> None:
    if status:
        raise OSError(f"{call} failed with status {status}")


def _compile(capability: tuple[int, int]) -> Any:
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = cuda_source().encode()
    _check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"codec.cu", 0, None, None), "NVRTC")
    try:
        options = (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability)
        _check(nvrtc.nvrtcCompileProgram(program, 1, options), "nvrtcCompileProgram")
        _check(nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)), "nvrtcGetCUBINSize")
        binary = ctypes.create_string_buffer(size.value)
        _check(nvrtc.nvrtcGetCUBIN(program, binary), "nvrtcGetCUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return binary


class TorchGpu:
    """A `CodecDevice` for the codecs. Making one raises OSError if the kernels cannot be built."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._cuda = device, ctypes.CDLL("libcuda.so.1")
        binary, module = _compile(torch.cuda.get_device_capability(device)), ctypes.c_void_p()
        torch.cuda.synchronize(device)  # Makes PyTorch's context the current one.
        _check(self._cuda.cuModuleLoadData(ctypes.byref(module), binary), "cuModuleLoadData")
        self._kernels = {name: ctypes.c_void_p() for name in ("encode", "advance")}
        for name, kernel in self._kernels.items():
            _check(self._cuda.cuModuleGetFunction(ctypes.byref(kernel), module, name.encode()), name)

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float32, device=self._device)

    def upload(self, host: Floats, out: Tensor) -> None:
        out.copy_(torch.from_numpy(host), non_blocking=True)

    def download(self, array: Tensor, host: Floats) -> None:
        torch.from_numpy(host).copy_(array, non_blocking=True)

    def launch(self, kernel: str, blocks: int, *arguments: Any) -> None:
        values = [ctypes.c_int64(a.data_ptr() if isinstance(a, Tensor) else a) for a in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        shape = blocks, 1, 1, THREADS, 1, 1
        _check(self._cuda.cuLaunchKernel(self._kernels[kernel], *shape, 0, stream, pointers, None), kernel)
