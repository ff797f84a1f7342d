"""The layer engine's workers run the update by default only where no gradient then leaves the GPUs."""

import pytest

from pscluster.common.model.tensors import Model
from pscluster.common.spec.load import load_job
from pscluster.deploy.placement.devices import Devices, Gpu
from pscluster.deploy.placement.memory_check import check_fit
from pscluster.deploy.placement.one_host import on_this_host
from pscluster.deploy.placement.update_site import suits_a_pool
from pscluster.worker.engine.graph.build import build_graph

GIB = 1 << 30


def pools(*overrides, gpu_memory=16 * GIB):
    spec = load_job("alexnet", overrides).spec
    graph = build_graph(spec.model)
    host = Devices("box", 8, 64 * GIB, tuple(Gpu(i, "small", gpu_memory, gpu_memory) for i in (0, 1)), None)
    deployment = on_this_host(spec.cluster, host, needs_servers=spec.sync.needs_servers)
    facts = spec, graph, Model(tuple(graph.tensors), "sgd", 1, 1), deployment, {"box": host}
    check_fit(*facts)
    return suits_a_pool(*facts)


def test_the_gpus_of_one_host_pool_if_they_have_room_for_the_optimiser():
    assert pools() and not pools(gpu_memory=2 * GIB)


@pytest.mark.parametrize(
    "overrides",
    [
        "cluster.update=servers",
        "cluster.sum_on_gpus=false",
        "cluster.transport=tcp",
        "cluster.replicas=2",
        "cluster.cpu_workers=1",
        "cluster.workers=1 cluster.servers=1",
        "sync.codec=bf16",
        "sync.mode=local",
    ],
)
def test_other_jobs_keep_the_update_on_the_servers(overrides):
    assert not pools(*overrides.split())
