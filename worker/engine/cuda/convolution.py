"""Convolutions through cuDNN or, for a 1x1 kernel, cuBLAS: the fastest plan that is exact and repeatable."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from pscluster.common.errors import JobFailed
from pscluster.worker.engine.base.operations import ConvPass, Finish
from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.cuda import choices
from pscluster.worker.engine.cuda.compiler import kernels
from pscluster.worker.engine.cuda.cudnn_graph import BIAS, FILTERS, Problem, X, Y, describe
from pscluster.worker.engine.cuda.lanes import CudaLane
from pscluster.worker.engine.cuda.libraries import import_cudnn

log = logging.getLogger(__name__)

MAX_CANDIDATES, WAY_SECONDS = 10, 0.25
"""No more plans of one way are tried once either limit is reached. cuDNN takes a second to compile some."""
TIMED_RUNS, HOPELESS = 4, 10
MAX_PARTS = 4

Run = Callable[[CudaLane, ConvPass], None]
Finisher = Callable[[Array, Finish], None]
"""Adds the bias and applies the ReLU, where a plan is not fused."""


class Way(NamedTuple):
    """How a pass is put to a library."""

    product: bool = False
    """The pass goes to cuBLAS as a matrix product."""
    apart: bool = False
    """There is one call for each group, since cuDNN's best kernels know no groups."""
    fused: bool = False
    """The library also adds the bias and applies the ReLU."""


PLAIN, PRODUCT, APART = Way(), Way(product=True), Way(apart=True)
WAYS = (PRODUCT, APART, PLAIN, Way(fused=True), Way(apart=True, fused=True))
"""The likeliest to win come first, so that slow plans are soon given up."""


class Choice(NamedTuple):
    way: Way
    plan: int
    """A place in cuDNN's list."""

    def pack(self) -> int:
        return self.plan * len(WAYS) + WAYS.index(self.way)

    @classmethod
    def unpack(cls, number: int) -> "Choice":
        return cls(WAYS[number % len(WAYS)], number // len(WAYS))


class Convolutions:
    """Owns the plan of each convolution for `CudaOperations`."""

    def __init__(self, gpu: str, finish: Finisher) -> None:
        cudnn = import_cudnn()
        self._versions, self._finish = (gpu, cudnn.__version__, cudnn.backend_version(), WAYS), finish
        self._plans: dict[tuple[Problem, bool], Run] = {}
        self._best_ways: dict[Problem, Way] = {}

    def run(self, lane: CudaLane, conv: ConvPass) -> None:
        """Runs a planned pass. Its arrays must start on 16-byte boundaries, as a memory plan's do."""
        self._plans[_key(lane, conv)](lane, conv)

    def plan(self, lane: CudaLane, conv: ConvPass, *, tune: bool) -> None:
        """Chooses a plan for a pass.

        Without `tune` or a choice on disk, it takes the first plan of the way that was best at another batch
        size.
        """
        problem, _ = key = _key(lane, conv)
        if key in self._plans:
            return
        search, question = _Search(lane, conv, self._finish), (self._versions, key)
        number = choices.recall(question)
        if number is None and tune:
            number = choices.decide_once(question, lambda: search.fastest().pack())
        kin = problem._replace(shapes=tuple(shape[1:] for shape in problem.shapes), workspace_bytes=0)
        if number is not None and (run := search.build(Choice.unpack(number))):
            self._best_ways[kin] = Choice.unpack(number).way
        else:
            run = search.first(self._best_ways.get(kin, APART if problem.groups > 1 else PRODUCT))
        self._plans[key] = run


def _key(lane: CudaLane, conv: ConvPass) -> tuple[Problem, bool]:
    """Returns the problem, and whether cuDNN can read the bias where it lies."""
    shapes, (bias, relu) = tuple(array.shape for array in conv.arrays), conv.finish
    sizes = conv.x.itemsize, lane.tf32, lane.workspace.nbytes
    problem = Problem(conv.result, conv.window, shapes, *sizes, bias is not None, relu)
    return problem, bias is None or not bias.data.ptr % 16


class _Search:
    """Searches for one problem's plan, for `Convolutions`. Trials overwrite the images and the filters."""

    def __init__(self, lane: CudaLane, conv: ConvPass, finish: Finisher) -> None:
        self._lane, self._finish = lane, finish
        self._problem, self._aligned = _key(lane, conv)
        bias = cupy.empty(len(conv.filters), np.float32) if self._problem.bias else None
        self._conv = conv._replace(finish=Finish(bias, self._problem.relu))
        self._refusals = (import_cudnn().cudnnGraphNotSupportedError, RuntimeError, ValueError)
        self._graph = cache(self._describe)
        self._expected: int | None = None
        self._trials: dict[Choice, tuple[Run, float] | None] = {}
        """Holds each plan that has been tried, with its milliseconds, or None if it gave wrong answers."""

    def first(self, way: Way) -> Run:
        if way.product and (run := self.build(Choice(way, 0))):
            return run
        plain = self._plain()
        return (plain if way is PLAIN else next(self._candidates(way), plain))[1]

    def fastest(self) -> Choice:
        times: dict[Choice, float] = {}
        self._plain()
        for way in WAYS:
            deadline = time.monotonic() + WAY_SECONDS
            for count, (choice, run) in enumerate(self._candidates(way), 1):
                best, trial = min(times.values(), default=math.inf), self._trials[choice]
                assert trial is not None
                hopeless = trial[1] > HOPELESS * best + 5
                times[choice] = trial[1] if hopeless else self._time(run, best)
                if count == MAX_CANDIDATES or time.monotonic() > deadline:
                    break
        log.debug("%s: %s", self._problem, {choice.pack(): round(ms * 1e3) for choice, ms in times.items()})
        return min(times, key=times.__getitem__)

    def build(self, choice: Choice) -> Run | None:
        (way, plan), problem, finish = choice, self._problem, self._finish
        if way.product:
            return self._product() if problem.is_matrix_product and not plan else None
        graph = self._graph(way)
        if graph is None or not 0 <= plan < graph.get_execution_plan_count():
            return None
        try:
            graph.build_plan_at_index(plan)
        except self._refusals:
            return None
        if graph.get_workspace_size_plan_at_index(plan) > problem.workspace_bytes:
            return None
        parts, (depth, outputs) = problem.groups if way.apart else 1, (s[3] for s in problem.shapes[::2])
        strides = {X: depth, FILTERS: math.prod(problem.shapes[1]), Y: outputs}
        strides = {uid: values // parts * problem.itemsize for uid, values in strides.items()}
        strides |= {BIAS: outputs // parts * 4} if way.fused and problem.bias else {}

        def run(lane: CudaLane, conv: ConvPass) -> None:
            given = {X: conv.x, FILTERS: conv.filters, Y: conv.y, BIAS: conv.finish.bias}
            for part in range(parts):
                pointers = {uid: given[uid].data.ptr + part * stride for uid, stride in strides.items()}
                graph.execute_plan_at_index(pointers, lane.workspace.data.ptr, plan, handle=lane.cudnn_handle)
            if not way.fused:
                finish(conv.y, conv.finish)

        return run

    def _describe(self, way: Way) -> Any:
        problem, groups = self._problem, self._problem.groups
        whole_words = not any(shape[3] // groups * problem.itemsize % 16 for shape in problem.shapes[::2])
        if way.apart and not (1 < groups <= MAX_PARTS and whole_words):
            return None
        if way.fused and not (self._aligned and (problem.bias or problem.relu)):
            return None
        try:
            return describe(self._lane, problem, groups if way.apart else 1, way.fused)
        except self._refusals:
            return None

    def _product(self) -> Run:
        result, finish = self._problem.result, self._finish

        def run(lane: CudaLane, conv: ConvPass) -> None:
            x, filters, y = (array.reshape(-1, array.shape[3]) for array in conv.arrays)
            lane.matmul(*{"y": (x, filters.T, y), "x": (y, filters, x), "filters": (y.T, x, filters)}[result])
            finish(conv.y, conv.finish)

        return run

    def _plain(self) -> tuple[Choice, Run]:
        """Fills the arrays for the trials, and finds the answer that all other ways must give."""
        conv = self._conv
        for key, array in enumerate((*conv.arrays, conv.finish.bias)):
            if array is not None:
                kernels("probe", array, T=array.dtype).each("fill_with_whole_numbers", array.size, key, array)
        for way in (PRODUCT, PLAIN):
            if found := next(self._candidates(way), None):
                return found
        raise JobFailed(
            f"cuDNN has no exact, repeatable plan for filters {conv.filters.shape} on images "
            f"{conv.x.shape}; try a smaller train.micro_batch, another train.precision, or the CPU"
        )

    def _candidates(self, way: Way) -> Iterator[tuple[Choice, Run]]:
        graph = None if way.product else self._graph(way)
        for plan in range(1 if graph is None else graph.get_execution_plan_count()):
            if (choice := Choice(way, plan)) not in self._trials:
                self._trials[choice] = self._try(choice)
            if trial := self._trials[choice]:
                yield choice, trial[0]

    def _try(self, choice: Choice) -> tuple[Run, float] | None:
        """Returns a plan and its time if it is exact, which means that whole numbers give whole numbers.

        The notes are not enough: cuDNN 9.19 has a filter-gradient engine that carries none, yet is off
        by up to 1% of the largest value on 5x5 kernels.
        """
        if not (run := self.build(choice)):
            return None
        found, result = cupy.zeros(2, np.uint64), getattr(self._conv, self._conv.result)
        probe = kernels("probe", result, T=result.dtype)
        probe.each("fill_with_halves", result.size, result)
        stop = self._lane.timer()
        run(self._lane, self._conv)
        seconds = stop()
        probe.each("examine", result.size, int(self._problem.bias), result, found)
        fraction, checksum = found.get().tolist()
        if self._expected is None and not fraction:
            self._expected = checksum
        sound = not fraction and (checksum == self._expected or choice.way in (PLAIN, PRODUCT))
        return (run, 1e3 * seconds()) if sound else None

    def _time(self, run: Run, best: float) -> float:
        """Returns the milliseconds that a plan takes within a CUDA graph, which is how it will run."""
        stream, least = self._lane.stream, math.inf
        stream.begin_capture()
        for _ in range(TIMED_RUNS):
            run(self._lane, self._conv)
        graph = stream.end_capture()
        for _ in range(3):
            stop = self._lane.timer()
            graph.launch(stream)
            seconds = stop()
            least = min(least, 1e3 * seconds() / TIMED_RUNS)
            if least > 2 * best + 0.03:
                break
        return least
