"""A job that cannot fit is refused before it starts, with a cure that works."""

from unittest import mock

import pytest

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model
from pscluster.common.spec.load import load_job
from pscluster.deploy.placement.devices import Devices, Gpu
from pscluster.deploy.placement.member_memory import check_member_fit
from pscluster.deploy.placement.memory_check import check_fit, member_needs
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


def fit_member(role, memory, gpu_memory, *overrides, workers=1, late=False):
    """The check of one `ps-node`, on a host without swap."""
    spec = load_job("alexnet", overrides).spec
    graph = build_graph(spec.model)
    needs = member_needs(spec, graph, Model(tuple(graph.tensors), "sgd", 1, 1, None), workers, 1)
    host = Devices("box", 2, memory, (Gpu(0, "small", gpu_memory, gpu_memory),), None)
    with mock.patch("psutil.swap_memory", return_value=mock.Mock(total=0)):
        return check_member_fit(needs, role, 0 if gpu_memory else None, host, late=late)


@pytest.mark.parametrize(
    ("memory", "gpu_memory", "where"), [(64 * GIB, 2 * GIB, "GPU 0 of box"), (GIB, 0, "box has")]
)
def test_a_node_that_cannot_fit_is_told_a_micro_batch_that_does(memory, gpu_memory, where):
    with pytest.raises(InputError, match=where) as refusal:
        fit_member("worker", memory, gpu_memory)
    advice = next(word for word in str(refusal.value).split() if word.startswith("train.micro_batch="))
    assert fit_member("worker", memory, gpu_memory, advice.rstrip(",")) is None


def test_a_node_whose_part_may_be_smaller_than_planned_is_only_warned():
    assert "may run out of memory" in fit_member("worker", GIB, 0, late=True)
    assert "may run out of memory" in fit_member("worker", GIB, 0, "train.batch=1024", workers=2)
    assert "may run out of memory" in fit_member("server", GIB // 4, 0, late=True)
    assert fit_member("server", GIB, 0) is None
    with pytest.raises(InputError, match="even for one sample"):
        fit_member("worker", GIB // 4, 0, late=True)
