"""A job that cannot fit is refused before it starts, with a cure that works."""

import pytest

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model
from pscluster.common.spec.load import load_job
from pscluster.deploy.placement.devices import Devices, Gpu
from pscluster.deploy.placement.memory_check import check_fit
from pscluster.deploy.placement.one_host import on_this_host
from pscluster.worker.engine.graph.build import build_graph

GIB = 1 << 30


def fit(memory, gpu_memory, *overrides, samples=None):
    spec = load_job("alexnet", overrides).spec
    graph = build_graph(spec.model)
    gpus = (Gpu(0, "small", gpu_memory, gpu_memory),) if gpu_memory else ()
    host = Devices("box", 2, memory, gpus, None)
    deployment = on_this_host(spec.cluster, host, needs_servers=False)
    model = Model(tuple(graph.tensors), "sgd", 1, 1, samples)
    check_fit(spec, graph, model, deployment, {"box": host, "other": host})


@pytest.mark.parametrize(
    ("memory", "gpu_memory", "workers", "where"),
    [
        (64 * GIB, 2 * GIB, 1, "GPU 0 of box"),
        (64 * GIB, 5 * GIB // 2, 2, "GPU 0 of box"),
        (GIB, 0, 1, "box has"),
    ],
)
def test_a_job_that_cannot_fit_is_told_a_micro_batch_that_does(memory, gpu_memory, workers, where):
    team = f"cluster.workers={workers}"
    with pytest.raises(InputError, match=where) as refusal:
        fit(memory, gpu_memory, team)
    advice = next(word for word in str(refusal.value).split() if word.startswith("train.micro_batch="))
    fit(memory, gpu_memory, team, advice.rstrip(","))
    fit(16 * memory, 4 * gpu_memory, team)


def test_a_batch_that_wraps_around_a_small_set_counts_in_full():
    fit(3 * GIB, 0, "train.batch=4096", "train.wrap=false", "cluster.workers=1", samples=4)
    with pytest.raises(InputError, match="passes of 4,096 samples"):
        fit(3 * GIB, 0, "train.batch=4096", "train.wrap=true", "cluster.workers=1", samples=4)


def test_no_micro_batch_is_suggested_if_the_parameters_do_not_fit():
    with pytest.raises(InputError, match=r"60,965,224 parameters.*make the model smaller"):
        fit(GIB // 2, 0)
