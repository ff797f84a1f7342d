"""Writes confs and their data, and trains them in this process."""

from pathlib import Path

import numpy as np

from pscluster.common.model.plan import Layout
from pscluster.common.optim.rules import RULES
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.worker.compat.open import open_job
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.formats.write import numbered, singa_record, write_kvfile
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer, HostArithmetic
from pscluster.worker.training.sample_order import BatchOrder

SGD = "updater { type: kSGD learning_rate { type: kFixed base_lr: 0.1 } }"


def param(name, more="", init="type: kUniform low: -0.4 high: 0.4"):
    return f'param {{ name: "{name}" {more} init {{ {init} }} }}'


def layer(name, kind, *sources, more=""):
    read = " ".join(f'srclayers: "{source}"' for source in sources)
    return f'layer {{ name: "{name}" type: {kind} {read} {more} }}'


def dense(name, source, units, more=""):
    params = param(f"{name}_w") + param(f"{name}_b")
    return layer(
        name, "kInnerProduct", source, more=f"innerproduct_conf {{ num_output: {units} }} {params} {more}"
    )


def records(store="batchsize: 12 shape: 6", more="", path="train.bin", name="data"):
    return layer(
        name, "kRecordInput", more=f'store_conf {{ backend: "kvfile" path: "{path}" {store} }} {more}'
    )


def classifier(data=None):
    return [data or records(), dense("ip", "data", 3), layer("loss", "kSoftmaxLoss", "ip", "data")]


def conf(layers=None, top="", *, updater=SGD, alg="alg: kBP", net="", steps=4):
    """Writes job.conf. `top` is on line 2, the updater on line 3, and the layers from line 5 on."""
    head = [f"train_steps: {steps} train_one_batch {{ {alg} }}", top, updater, f"neuralnet {{ {net}"]
    Path("job.conf").write_text("\n".join([*head, *(layers or classifier()), "}\n"]))
    return "job.conf"


def write_records(path, samples, labels=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    labels = [0] * len(samples) if labels is None else labels
    write_kvfile(path, numbered(singa_record(x, int(y)) for x, y in zip(samples, labels, strict=True)))


def random_records(path, count, shape, classes=3):
    random = np.random.default_rng(count)
    samples, labels = random.integers(0, 256, (count, *shape), np.uint8), random.integers(0, classes, count)
    write_records(path, samples, labels)
    return samples, labels


class Training:
    """A job's own data, order, net and rule, without the processes."""

    def __init__(self, path, *overrides):
        self.job = open_job(str(path), overrides)
        self.spec = spec = self.job.spec
        with self.job.located():
            info, self.graph, self._model = declare(spec)
            initial = list(self.graph.initial_values(spec.train.seed))
        self.sets, layout = open_sets(spec.data, info), Layout(self._model.tensors)
        self._net = Net(self.graph, open_device("cpu", 1), spec.train.seed)
        self._optimizer = FlatOptimizer(self._model, HostArithmetic())
        self._params = layout.split(self._optimizer.version.weights)
        self._grads = layout.split(self._optimizer.gradient)
        for target, values in zip(self._params, initial, strict=True):
            target[...] = values

    @property
    def weights(self):
        return {t.name: values.copy() for t, values in zip(self.graph.tensors, self._params, strict=True)}

    def samples(self, phase, rows):
        """As the net gets them, but that a random crop is the centre."""
        data = self.sets[phase]
        stored = {name: np.empty((len(rows), *form.stored), form.dtype) for name, form in data.forms.items()}
        data.read(np.asarray(rows), stored)
        return {name: data.forms[name].apply(values) for name, values in stored.items()}

    def run(self, steps=None):
        """Returns each step's loss."""
        train, options, losses = self.spec.train, self.spec.optimizer.options(), []
        order = BatchOrder(len(self.sets["train"]), train.batch, train.seed, train.shuffle, wrap=train.wrap)
        for step in range(steps or train.steps):
            batch = self.samples("train", order.indices(step))
            self._net.begin(self._params, self._grads, batch, Position(step, 0, 1 / train.batch)).finish()
            losses.append(self._net.take_totals()["loss"] / train.batch)
            rate = learning_rate(self.spec.optimizer, step, train.steps)
            assert self._optimizer.apply((RULES[self._model.rule].pack({**options, "lr": rate}),), ())
        return losses

    def test(self, count, phase="test"):
        self._net.evaluate(self._params, self.samples(phase, range(count)), phase)
        return {name: total / count for name, total in self._net.take_totals(phase).items()}
