"""What one plain PyTorch process makes of a job: its own layers, autograd, optimisers and clipping."""

import pytest

from pscluster.common.spec.learning_rate import learning_rate
from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.training.sample_order import BatchOrder
from tests.worker.data.rig import open_data

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "rmsprop": "RMSprop"}


def torch_optimizer(kind, groups, options):
    torch = pytest.importorskip("torch")
    options = {k: bool(v) if k in ("nesterov", "amsgrad", "centered") else v for k, v in options.items()}
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    return getattr(torch.optim, OPTIMIZERS.get(kind, "Adadelta"))(groups, **options)


def oracle(job, steps=None, skip=(), overrides=()):
    """The weights after `steps` (by default, all). The steps in `skip` change nothing."""
    torch = pytest.importorskip("torch")
    from tests.worker.engine.twin import Twin

    torch.set_num_threads(1)
    spec = load_job(str(job), overrides).spec
    info, graph, model = declare(spec)
    data, _ = open_data(spec.data, info, graph.classes is not None)
    tensors = {tensor.name: tensor for tensor in graph.tensors}
    initial = dict(zip(tensors, graph.initial_values(spec.train.seed), strict=True))
    twin = Twin(spec.model.model_dump(), info.input_shape, initial, spec.train.seed)
    options = spec.optimizer.options()
    groups = [
        {"params": [value], "weight_decay": options["weight_decay"] * tensors[name].decay_mult, "name": name}
        for name, value in twin.named_parameters()
    ]
    optimizer = torch_optimizer(spec.optimizer.type, groups, options)
    order = BatchOrder(len(data), spec.train.batch, spec.train.seed, spec.train.shuffle)
    for step in range(model.steps if steps is None else steps):
        if step in skip:
            continue
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(spec.optimizer, step, model.steps) * tensors[group["name"]].lr_mult
        optimizer.zero_grad()
        twin.loss(*data.take(order.indices(step)), step).backward()
        if spec.optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), spec.optimizer.clip_norm)
        optimizer.step()
    return {name: value.numpy() for name, value in twin.state_dict().items() if name in tensors}
