"""A worker's steps on made-up samples, with the arrays and the code that a job uses."""

import contextlib
import resource
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import JobFailed
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Model
from pscluster.common.optim.rules import choose_rule
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.feed import Resident, Samples, Staging
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.execute.program import Program
from pscluster.worker.engine.train.loader import DeviceLoader
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer, HostArithmetic
from pscluster.worker.tools.measure.footprint import Workload

_ENDLESS = 1 << 40
_DRAWN_VALUES = 1 << 16


class MadeUpData:
    """Stands in for a data set. Labels and indices are in range, so that no layer takes a short cut."""

    def __init__(self, work: Workload, phase: str) -> None:
        source = work.sources[phase]
        self.forms = {name: source.forms[name] for name in work.schedule(phase).loads}
        self._samples = source.samples or _ENDLESS
        self._classes: dict[str, int] = {}
        for demand in work.graph.phases[phase].demands:
            if classes := demand.classes:
                self._classes[demand.input] = min(classes, self._classes.get(demand.input, classes))

    def __len__(self) -> int:
        return self._samples

    def read(self, _: NDArray[np.int64], out: Mapping[str, NDArray[Any]]) -> None:
        random = np.random.default_rng(0)
        for name, array in out.items():
            flat, count = array.reshape(-1), min(array.size, _DRAWN_VALUES)
            if name in self._classes or array.dtype.kind != "f":
                high = self._classes.get(name, 256 if array.itemsize == 1 else 2)
                drawn: Any = random.integers(0, high, count)
            else:
                drawn = random.random(count, np.float32)
            for start in range(0, flat.size, count):
                flat[start : start + count] = drawn[: flat.size - start]


class Rehearsal:
    """Owns the net, the weights and the optimiser of a worker without servers, and takes its steps.

    The stopwatch and `measure` call it. The learning rate is 0, so every step does the same work.
    """

    def __init__(self, work: Workload, device: Device) -> None:
        self.work, self.device, graph = work, device, work.graph
        self.net = Net(graph, device, work.train.seed, work.train.precision or "fp32")
        self._suppliers: dict[str, Callable[[int], Samples]] = {}
        self._update: Any = None
        layout = Layout(graph.tensors)
        if work.trains:
            weights, gradient = self._make_optimizer()
            self.grads = layout.split(gradient)
        else:
            weights, self.grads = device.xp.zeros(layout.size, np.float32), []
        self.params = layout.split(weights)

    def _make_optimizer(self) -> tuple[Any, Any]:
        work, optimizer = self.work, self.work.optimizer
        rule = choose_rule(optimizer.type, optimizer.options())
        model = Model(tuple(work.graph.tensors), rule.name, 1, work.share, clip_norm=optimizer.clip_norm)
        self._hyper = (rule.pack({**optimizer.options(), "lr": 0.0}),)
        if not work.gpu:
            self._optimizer = own = FlatOptimizer(model, HostArithmetic())
        else:
            from pscluster.worker.engine.cuda.update import CudaArithmetic, GraphUpdate

            own = FlatOptimizer(model, CudaArithmetic(self.device))
            scores = len(self.net.schedule(TRAIN).scores)
            self._update = GraphUpdate(self.device, model, own.version, own.gradient, scores)
        return own.version.weights, own.gradient

    def load(self, values: Iterator[NDArray[np.float32]]) -> None:
        for param, value in zip(self.params, values, strict=True):
            self.device.upload(value, param)

    def samples(self, phase: str, n: int) -> Samples:
        """Returns `n` made-up samples, which reach the device in the way that real ones do."""
        if phase not in self._suppliers:
            self._suppliers[phase] = self._supplier(phase)
        return self._suppliers[phase](n)

    def _supplier(self, phase: str) -> Callable[[int], Samples]:
        data: Any = MadeUpData(self.work, phase)
        size = self.work.pass_size(phase)
        if self.work.outputs:
            staging = Staging(self.device, data.forms, size)
            return lambda n: staging.load(data.read, np.arange(n))
        loader = DeviceLoader[int](self.net, phase, data, lambda n: np.arange(n) % len(data))
        return lambda n: loader.get(n, size)

    def held(self, phase: str, n: int) -> Samples:
        """Returns samples that stay on the device, for any number of passes."""
        data = MadeUpData(self.work, phase)
        return Samples(Resident(self.device, data.forms, data.read, n), np.arange(n))

    def run(self, phase: str, samples: Samples, *, first: bool = True, update: bool = False) -> Program:
        """Queues one pass."""
        if phase != TRAIN:
            return self.net.infer(self.params, samples, phase, self.work.outputs, 0)[0]
        tail = (self._update, self._update.next_values(self._hyper)) if update and self._update else None
        position = Position(scale=1 / self.work.share)
        own = self.net.begin(self.params, self.grads, samples, position, accumulate=not first, tail=tail)
        own.finish()
        return own.program

    def step(self, held: Samples | None = None) -> None:
        """Takes a whole step, with its update. On a GPU, `settle` must follow within a few hundred steps."""
        size, share = self.work.pass_size(TRAIN), self.work.share
        for start in range(0, share, size):
            n = min(size, share - start)
            samples = Samples(held.feed, held.rows[:n]) if held else self.samples(TRAIN, n)
            self.run(TRAIN, samples, first=not start, update=start + size >= share)
        if not self._update:
            self._optimizer.apply(self._hyper, ())

    def settle(self) -> None:
        if self._update:
            self._update.collect()
        self.device.synchronize()

    def run_each_phase(self) -> None:
        for phase in self.work.sources:
            if phase == TRAIN:
                self.step()
            elif self.work.schedule(phase).stages:
                self.run(phase, self.samples(phase, self.work.pass_size(phase)))
        self.settle()


@contextlib.contextmanager
def short_of_memory(cure: str) -> Iterator[None]:
    """Turns a MemoryError, which CuPy raises too, into a JobFailed that names the cure."""
    try:
        yield
    except MemoryError as error:
        raise JobFailed(f"out of memory ({str(error).rstrip('.')}); {cure}") from None


class Measured(NamedTuple):
    peak: int
    """The high-water mark of the arrays: on a GPU, all that the allocator took from the driver."""
    overhead: int
    """What else the process held: on a GPU, as the driver reports it; on a CPU, as the kernel does."""


def measure(work: Workload, name: str, threads: int, free: int = 0) -> Measured:
    """Takes two steps and tests. `free` is the GPU's free memory before this process used it."""
    device = open_device(name, threads)
    if not work.gpu:
        Rehearsal(work.with_batch(1).in_passes_of(1), device).run_each_phase()  # Loads the kernels.
        device = open_device(name, threads)
        tracemalloc.start()
        try:
            _twice(Rehearsal(work, device))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        return Measured(peak, max(0, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak))
    pools = device.xp.get_default_memory_pool(), device.temporaries  # type: ignore[attr-defined]
    device.allocate(0)
    before = sum(pool.total_bytes() for pool in pools)
    rehearsal = _twice(Rehearsal(work, device))
    held = sum(pool.total_bytes() for pool in pools)  # A pool gives back only for a larger block.
    used = free - device.xp.cuda.runtime.memGetInfo()[0]
    del rehearsal
    return Measured(held - before, max(0, used - held))


def _twice(rehearsal: Rehearsal) -> Rehearsal:
    """A later phase may outgrow the block, so the first must run again in the larger one."""
    for _ in range(2):
        rehearsal.run_each_phase()
    return rehearsal
