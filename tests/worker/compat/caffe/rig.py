"""Writes Caffe's files in short, and trains or runs them in this process."""

from pathlib import Path

import h5py
import numpy as np

from pscluster.common.model.plan import Layout
from pscluster.common.optim.rules import RULES
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer, HostArithmetic
from tests.worker.data.rig import prepared

SOLVER = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 4'


def layer(name, kind, bottoms="", more="", tops=None):
    blobs = [f'bottom: "{own}"' for own in bottoms.split()]
    blobs += [f'top: "{own}"' for own in (name if tops is None else tops).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {more} }}\n'


def dense(name, bottom, units, more="", inner=""):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.2 }'
    return layer(
        name,
        "InnerProduct",
        bottom,
        f"{more} inner_product_param {{ num_output: {units} {fillers} {inner} }}",
    )


def conv(name, bottom, filters, inner, kind="Convolution", more="", tops=None):
    block = f'convolution_param {{ num_output: {filters} weight_filler {{ type: "msra" }} {inner} }}'
    return layer(name, kind, bottom, f"{more} {block}", tops)


def inputs(**shapes):
    blocks = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return layer("input", "Input", "", f"input_param {{ {blocks} }}", " ".join(shapes))


def hdf5(batch, more="", file="set", **arrays):
    """Writes the arrays and their list, and returns the layer that reads them."""
    with h5py.File(f"{file}.h5", "w") as out:
        out.update({name: np.asarray(array, np.float32) for name, array in arrays.items()})
    Path(f"{file}.txt").write_text(f"{file}.h5\n")
    block = f'hdf5_data_param {{ source: "{file}.txt" batch_size: {batch} }} {more}'
    return layer(file, "HDF5Data", "", block, " ".join(arrays))


def write(net, solver=SOLVER):
    """Returns the solver's name."""
    Path("net.prototxt").write_text(net)
    Path("solver.prototxt").write_text(solver)
    return "solver.prototxt"


def values_of(graph, seed=0):
    return {t.name: value for t, value in zip(graph.tensors, graph.initial_values(seed), strict=True)}


def predict(graph, values, given, outputs=(), device=None):
    device = device or open_device("cpu", 1)
    params = [device.from_host(values[tensor.name]) for tensor in graph.tensors]
    return Net(graph, device, 0).predict(params, given, outputs)


class Trained:
    """The job's steps as one worker takes them, with the real engine, data and rules."""

    def __init__(self, job):
        spec = job.spec
        with job.located():
            info, self.graph, model = declare(spec)
        self.sets, self.net = (
            open_sets(spec.data, info),
            Net(self.graph, open_device("cpu", 1), spec.train.seed),
        )
        optimizer, layout = FlatOptimizer(model, HostArithmetic()), Layout(model.tensors)
        self.params, grads = layout.split(optimizer.version.weights), layout.split(optimizer.gradient)
        self.initial = values_of(self.graph, spec.train.seed)
        for target, value in zip(self.params, self.initial.values(), strict=True):
            target[...] = value
        self.losses, size = [], spec.train.micro_batch or model.batch
        for step in range(model.steps):
            for first in range(0, model.batch, size):
                given = self.batch("train", step * model.batch + first, size)
                position = Position(step, first, 1 / model.batch, self._counted(given))
                self.net.begin(self.params, grads, given, position, accumulate=first > 0).finish()
            totals = self.net.take_totals()
            self.losses.append(totals["loss"] / (totals.get("loss count") or totals["samples"]))
            rate = learning_rate(spec.optimizer, step, model.steps)
            assert optimizer.apply((RULES[model.rule].pack(spec.optimizer.options() | {"lr": rate}),), ())
        self.weights = dict(zip(self.initial, self.params, strict=True))

    def _counted(self, given):
        nodes = (
            node for node in self.graph.phases["train"].nodes if getattr(node.layer, "counts_vary", False)
        )
        return {
            node.layer.name: float(np.mean(given[node.inputs[-1]] != node.layer.ignore)) for node in nodes
        }

    def batch(self, phase, start, size):
        data = self.sets[phase]
        rows = np.arange(start, start + size) % len(data)
        return {name: prepared(data, rows, name) for name in self.net.schedule(phase).loads}

    def test(self, phase, size):
        self.net.evaluate(self.params, self.batch(phase, 0, size), phase)
        return {name: total / size for name, total in self.net.take_totals(phase).items()}
