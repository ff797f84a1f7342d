"""A stream with what the libraries need to work on it, and matrix products through cuBLAS.

CuPy's own products cannot be recorded in a CUDA graph, so cuBLAS is called directly.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np

from pscluster.common.errors import JobFailed
from pscluster.worker.engine.base.shapes import BF16, Array
from pscluster.worker.engine.cuda.libraries import import_cudnn, open_cublas

SUM_BLOCKS = 1024
"""The most blocks among which a sum of columns is shared. Each has at most 512 columns."""

_DATA_TYPES = {np.float32: 0, BF16: 14}
_COMPUTE_FP32, _COMPUTE_TF32, _ANY_ALGORITHM = 68, 77, -1
_FULL_PRECISION_SUMS = 16
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


@cache
def _cublas() -> Any:
    library = open_cublas()
    scalar, matrix = c_void_p, (c_void_p, c_int, c_int)
    shape, method = (c_int,) * 5, (c_int, c_int)  # Two flips and three sizes; a precision and an algorithm.
    library.cublasGemmEx.argtypes = [c_void_p, *shape, scalar, *matrix, *matrix, scalar, *matrix, *method]
    library.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
    library.cublasSetWorkspace_v2.argtypes = [c_void_p, c_void_p, c_size_t]
    library.cublasSetMathMode.argtypes = [c_void_p, c_int]
    return library


def _check(status: int) -> None:
    if status:
        why = ", for lack of GPU memory" if status == 3 else ""
        raise JobFailed(f"cuBLAS failed with status {status}{why}")


class CudaLane:
    """Owns one stream, and the handles and scratch memory that work on that stream needs."""

    def __init__(self, priority: int = 0) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=priority)
        self.workspace: Array = None
        self.tf32 = False

    def equip(self, tf32: bool, workspace: Array) -> None:
        self.tf32, self.workspace = tf32, workspace

    def timer(self) -> Callable[[], Callable[[], float]]:
        """Starts a `Device.timer` on this stream."""
        began = self.stream.record(cupy.cuda.Event())

        def stop() -> Callable[[], float]:
            ended = self.stream.record(cupy.cuda.Event())

            def seconds() -> float:
                ended.synchronize()
                return float(cupy.cuda.get_elapsed_time(began, ended)) / 1e3

            return seconds

        return stop

    @cached_property
    def sums(self) -> tuple[Array, Array]:
        """Returns room for partial sums, and for counters of the blocks that have finished."""
        return cupy.empty(SUM_BLOCKS * 512, np.float32), cupy.zeros(SUM_BLOCKS, np.uint32)

    @cached_property
    def cudnn_handle(self) -> Any:
        cudnn = import_cudnn()
        handle = cudnn.create_handle()
        cudnn.set_stream(handle=handle, stream=self.stream.ptr)
        return handle

    @cached_property
    def _cublas_handle(self) -> c_void_p:
        handle = c_void_p()
        _check(_cublas().cublasCreate_v2(ctypes.byref(handle)))
        _check(_cublas().cublasSetStream_v2(handle, self.stream.ptr))
        _check(_cublas().cublasSetMathMode(handle, _FULL_PRECISION_SUMS))
        return handle

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        """Multiplies matrices whose rows may lie any distance apart.

        cuBLAS counts by columns, so it is asked for the transpose.
        """
        library, handle = _cublas(), self._cublas_handle
        if self.workspace is not None:
            _check(library.cublasSetWorkspace_v2(handle, self.workspace.data.ptr, self.workspace.nbytes))
        (flip_a, of_a), (flip_b, of_b), (_, of_out) = _describe(a), _describe(b), _describe(out)
        compute = _COMPUTE_TF32 if self.tf32 and a.dtype == np.float32 else _COMPUTE_FP32
        sizes, one, zero = (b.shape[1], *a.shape), ctypes.byref(_ONE), ctypes.byref(_ZERO)
        product = flip_b, flip_a, *sizes, one, *of_b, *of_a, zero, *of_out
        _check(library.cublasGemmEx(handle, *product, compute, _ANY_ALGORITHM))


def _describe(matrix: Array) -> tuple[bool, tuple[int, int, int]]:
    """Returns whether a matrix is a transposed view, and its address, type and leading dimension."""
    (rows, columns), (down, across) = matrix.shape, (stride // matrix.itemsize for stride in matrix.strides)
    flipped = across != 1 and columns > 1
    leading = max(across, rows) if flipped else max(down, columns) if rows > 1 else columns
    return flipped, (matrix.data.ptr, _DATA_TYPES[matrix.dtype.type], leading)
