"""Convolutions through cuDNN or, for a 1x1 kernel, cuBLAS: the fastest plan that is exact and repeatable."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from pscluster.common.errors import JobFailed
from pscluster.worker.engine.cuda import choices
from pscluster.worker.engine.cuda.compiler import kernels
from pscluster.worker.engine.cuda.lanes import Lane
from pscluster.worker.engine.cuda.libraries import import_cudnn
from pscluster.worker.engine.operations import ConvResult
from pscluster.worker.engine.shapes import Array, Shape, Window

MAX_CANDIDATES = 12
TIMED_RUNS = 4
MATRIX_PRODUCT = -1
"""The choice of cuBLAS. Any other is a place in cuDNN's list."""
_ROUNDS_INPUTS = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")
_BARRED = (
    "REDUCED_PRECISION_REDUCTION",
    "NONDETERMINISTIC",
    # These transforms lose a digit or two.
    "FFT",
    "WINOGRAD",
    "WINOGRAD_TILE_4x4",
    "WINOGRAD_TILE_6x6",
    "WINOGRAD_TILE_13x13",
)


class Arrays(NamedTuple):
    """cuDNN knows each by its place here, from 1."""

    x: Array
    filters: Array
    y: Array


Run = Callable[[Lane, Arrays], None]


class Problem(NamedTuple):
    result: ConvResult
    window: Window
    shapes: tuple[Shape, ...]
    itemsize: int
    tf32: bool
    workspace_bytes: int

    @classmethod
    def of(cls, lane: Lane, result: ConvResult, window: Window, arrays: Arrays) -> "Problem":
        shapes = tuple(array.shape for array in arrays)
        return cls(result, window, shapes, arrays.x.itemsize, lane.tf32, lane.workspace.nbytes)

    @property
    def is_matrix_product(self) -> bool:
        return self.window == Window(1, 1) and self.shapes[0][3] == self.shapes[1][3]


class Convolutions:
    def __init__(self, gpu: str) -> None:
        self._gpu, self._cudnn = gpu, import_cudnn()
        self._plans: dict[Problem, Run] = {}

    def run(self, lane: Lane, result: ConvResult, window: Window, arrays: Arrays) -> None:
        """The arrays must start on 16-byte boundaries, as a memory plan's do."""
        self._plans[Problem.of(lane, result, window, arrays)](lane, arrays)

    def plan(self, lane: Lane, result: ConvResult, window: Window, arrays: Arrays, *, tune: bool) -> None:
        """Without `tune` or a choice on disk, it takes the first plan that will do."""
        problem = Problem.of(lane, result, window, arrays)
        if problem in self._plans:
            return
        question = (self._gpu, self._cudnn.__version__, self._cudnn.backend_version(), problem)
        choice = choices.recall(question)
        if problem.is_matrix_product and (choice == MATRIX_PRODUCT or (choice is None and not tune)):
            self._plans[problem] = _product(result)
            return
        graph = self._describe(lane, problem)
        candidates = self._candidates(lane, problem, graph, arrays)
        if choice is None and tune:
            choice = choices.decide_once(question, lambda: _fastest(lane, arrays, candidates))
        run = None if choice is None else self._build(problem, graph, choice)
        self._plans[problem] = run or next(self._candidates(lane, problem, graph, arrays))[1]

    def _build(self, problem: Problem, graph: Any, choice: int) -> Run | None:
        if choice == MATRIX_PRODUCT:
            return _product(problem.result) if problem.is_matrix_product else None
        if not 0 <= choice < graph.get_execution_plan_count():
            return None
        try:
            graph.build_plan_at_index(choice)
        except (self._cudnn.cudnnGraphNotSupportedError, RuntimeError):
            return None
        if graph.get_workspace_size_plan_at_index(choice) > problem.workspace_bytes:
            return None

        def run(lane: Lane, arrays: Arrays) -> None:
            pointers = {uid: array.data.ptr for uid, array in enumerate(arrays, 1)}
            graph.execute_plan_at_index(pointers, lane.workspace.data.ptr, choice, handle=lane.cudnn_handle)

        return run

    def _candidates(
        self, lane: Lane, problem: Problem, graph: Any, arrays: Arrays
    ) -> Iterator[tuple[int, Run]]:
        """At least one. Whole numbers must give whole numbers, as they do under plain sums in any order.

        The notes are not enough: cuDNN 9.19 has a filter-gradient engine that carries none, yet is off
        by up to 1% of the largest value on 5x5 kernels.
        """
        probe, result, count = kernels("probe", *arrays, T=arrays.x.dtype), getattr(arrays, problem.result), 0
        for key, array in enumerate(arrays):
            probe.each("fill_with_whole_numbers", array.size, key, array)
        for choice in range(MATRIX_PRODUCT, graph.get_execution_plan_count()):
            if count < MAX_CANDIDATES and (run := self._build(problem, graph, choice)):
                found = cupy.zeros(1, np.int32)
                run(lane, arrays)
                probe.each("find_fraction", result.size, result, found)
                if not found.get()[0]:
                    count += 1
                    yield choice, run
        if not count:
            raise JobFailed(
                f"cuDNN has no exact, repeatable plan for filters {arrays.filters.shape} on images "
                f"{arrays.x.shape}; try a smaller train.micro_batch, another train.precision, or the CPU"
            )

    def _describe(self, lane: Lane, problem: Problem) -> Any:
        """A cuDNN graph of the one pass, with its candidate plans listed but not built."""
        cudnn, window = self._cudnn, problem.window
        float32 = cudnn.data_type.FLOAT
        stored = float32 if problem.itemsize == 4 else cudnn.data_type.BFLOAT16
        graph = cudnn.pygraph(
            handle=lane.cudnn_handle,
            io_data_type=stored,
            intermediate_data_type=float32,
            compute_data_type=float32,
        )
        places = {
            name: (uid, _layout(shape))
            for uid, (name, shape) in enumerate(zip(Arrays._fields, problem.shapes, strict=True), 1)
        }
        given = {
            name: graph.tensor(*layout, data_type=stored, name=name, uid=uid)
            for name, (uid, layout) in places.items()
            if name != problem.result
        }
        stride, padding, dilation = list(window[2:4]), list(window[4:6]), list(window[6:])
        geometry = {"stride": stride, "pre_padding": padding, "post_padding": padding, "dilation": dilation}
        if problem.result == "y":
            output = graph.conv_fprop(image=given["x"], weight=given["filters"], **geometry)
        elif problem.result == "x":
            output = graph.conv_dgrad(loss=given["y"], filter=given["filters"], **geometry)
        else:
            output = graph.conv_wgrad(image=given["x"], loss=given["y"], **geometry)
        uid, (sizes, strides) = places[problem.result]
        output.set_output(True).set_dim(sizes).set_stride(strides).set_uid(uid)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        barred = _BARRED if problem.tf32 else (*_BARRED, *_ROUNDS_INPUTS)
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        graph.deselect_workspace_greater_than(problem.workspace_bytes)
        return graph


def _product(result: ConvResult) -> Run:
    def run(lane: Lane, arrays: Arrays) -> None:
        x, filters, y = (array.reshape(-1, array.shape[3]) for array in arrays)
        lane.matmul(*{"y": (x, filters.T, y), "x": (y, filters, x), "filters": (y.T, x, filters)}[result])

    return run


def _fastest(lane: Lane, arrays: Arrays, candidates: Iterator[tuple[int, Run]]) -> int:
    """Each is timed within a CUDA graph, as it will run."""
    times: dict[int, float] = {}
    for choice, run in candidates:
        lane.stream.begin_capture()
        for _ in range(TIMED_RUNS):
            run(lane, arrays)
        graph = lane.stream.end_capture()
        for _ in range(3):
            began = lane.stream.record(cupy.cuda.Event())
            graph.launch(lane.stream)
            ended = lane.stream.record(cupy.cuda.Event())
            ended.synchronize()
            times[choice] = min(times.get(choice, math.inf), cupy.cuda.get_elapsed_time(began, ended))
            if times[choice] > 2 * min(times.values()) + 0.1:
                break
    return min(times, key=times.__getitem__)


def _layout(shape: Shape) -> tuple[list[int], list[int]]:
    """cuDNN lists sizes and strides in N, C, H, W order, whatever the order in memory."""
    n, height, width, channels = shape
    return [n, channels, height, width], [height * width * channels, 1, width * channels, channels]
