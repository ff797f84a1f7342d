"""CUDA's driver and its compiler through ctypes, for the few kernels that run beside a framework's own."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def _compile(source: str, capability: tuple[int, int], cuda_major: str) -> Any:
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{cuda_major}")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(nvrtc, name)(*arguments):
            raise OSError(f"{name} failed with status {status}")

    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"pscluster.cu", 0, None, None)
    try:
        options = (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability)
        call("nvrtcCompileProgram", program, 1, options)
        call("nvrtcGetCUBINSize", program, ctypes.byref(size))
        binary = ctypes.create_string_buffer(size.value)
        call("nvrtcGetCUBIN", program, binary)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return binary


class Driver:
    """Calls the driver in one GPU's primary context, which PyTorch and CuPy use too. It raises OSError."""

    def __init__(self, index: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(self._device), index)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)

    def call(self, name: str, *arguments: Any) -> None:
        """Plain integers are passed as 32 bits, so addresses and sizes must come as ctypes values."""
        if status := getattr(self._library, name)(*arguments):
            words = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(words))
            raise OSError(f"{name}: {words.value.decode() if words.value else f'status {status}'}")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context that of the calling thread."""
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def build(self, source: str, cuda_major: str, *names: str) -> list[ctypes.c_void_p]:
        """Returns these kernels of the source. The framework must have loaded its NVRTC of that version."""
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, self._device)
        self.call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, self._device)
        binary, module = _compile(source, (major.value, minor.value), cuda_major), ctypes.c_void_p()
        kernels = [ctypes.c_void_p() for _ in names]
        with self.current():
            self.call("cuModuleLoadData", ctypes.byref(module), binary)
            for name, kernel in zip(names, kernels, strict=True):
                self.call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
        return kernels

    def launch(self, kernel: ctypes.c_void_p, blocks: int, threads: int, stream: int, *values: Any) -> None:
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = blocks, 1, 1, threads, 1, 1
        self.call("cuLaunchKernel", kernel, *shape, 0, ctypes.c_void_p(stream), pointers, None)
