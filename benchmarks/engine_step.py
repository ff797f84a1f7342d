"""One of the benchmark's nets in the layer engine, stepped as a lone worker steps it."""

import contextlib
import itertools

import numpy as np

from benchmarks.nets import SGD
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Model
from pscluster.common.optim.rules import choose_rule
from pscluster.common.spec.model import ModelSpec
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.feed import Resident, Samples
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer, HostArithmetic


def make_step(case, device, precision, variant, tune=True):
    """As the peer's. Unlike the peer, each step also gathers and prepares its batch from a resident set."""
    gpu, n, random = device != "cpu", case.batch, np.random.default_rng(0)
    device = open_device("cuda:0" if gpu else "cpu", 1)
    text = len(case.shape) == 1
    pixels = Form(case.shape, np.uint8, np.float32([128]), np.float32([1 / 74]))
    forms = dict.fromkeys(("data", "label"), Form(case.shape, np.int64)) if text else {"data": pixels}
    forms.setdefault("label", Form((1,), np.int64))
    graph = build_graph(ModelSpec(layers=case.layers), {"train": {k: f.input for k, f in forms.items()}})
    options = OptimizerSpec(**SGD).options()
    rule = choose_rule("sgd", options)
    model, hyper = Model(tuple(graph.tensors), rule.name, 1, n, n, 0, None), (rule.pack(options),)

    def read(_, out):
        for array in out.values():
            array[...] = random.integers(256 if array.dtype == np.uint8 else case.classes, size=array.shape)

    net, feed = Net(graph, device, 0, precision), Resident(device, forms, read, n)
    if gpu:
        from pscluster.worker.engine.cuda.update import MAX_STEPS, CudaArithmetic, GraphUpdate

    optimizer = FlatOptimizer(model, CudaArithmetic(device) if gpu else HostArithmetic())
    params, grads = map(Layout(graph.tensors).split, (optimizer.version.weights, optimizer.gradient))
    for param, value in zip(params, graph.initial_values(0), strict=True):
        device.upload(value, param)
    update = GraphUpdate(device, model, optimizer.version, optimizer.gradient, 1) if gpu else None
    numbers, queued, rows = itertools.count(), [], np.arange(n)

    def step():
        tail = update and (update, update.next_values(hyper))
        net.begin(params, grads, Samples(feed, rows), Position(next(numbers), 0, 1 / n), tail=tail).finish()
        if not gpu:
            assert optimizer.apply(hyper, ())
        elif queued.append(1) or len(queued) == MAX_STEPS:
            wait()

    def wait():
        assert not gpu or len(update.collect()) == len(queued), "a gradient was not finite"
        queued.clear()

    def peak():
        return (
            device.xp.get_default_memory_pool().total_bytes() + device.temporaries.total_bytes() if gpu else 0
        )

    with device.tuning() if tune else contextlib.nullcontext():
        step()
    return step, wait, peak
