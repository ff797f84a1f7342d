"""Where the layer engine's update runs, if the job does not say."""

from collections.abc import Mapping

from pscluster.common.model.tensors import Model
from pscluster.common.spec.job import JobSpec
from pscluster.deploy.placement.devices import Devices
from pscluster.deploy.placement.memory_check import has_room
from pscluster.deploy.placement.one_host import Deployment
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.train.declare import need_for_servers


def updating_on_workers(spec: JobSpec) -> JobSpec:
    return spec.model_copy(update={"cluster": spec.cluster.model_copy(update={"update": "workers"})})


def suits_a_pool(
    spec: JobSpec, graph: Graph, model: Model, deployment: Deployment, hosts: Mapping[str, Devices]
) -> bool:
    """Returns whether the workers should run the update, which they do if no gradient then leaves the GPUs.

    The servers keep it for a single worker, whose death would otherwise cost all steps since the last
    checkpoint, and for a job that asks them to hold several copies of the model.
    """
    cluster, workers = spec.cluster, deployment.of("worker")
    if cluster.update != "auto" or need_for_servers(spec, model) or (cluster.replicas or 1) > 1:
        return False
    if not cluster.sum_on_gpus or cluster.transport != "auto" or len(workers) < 2:
        return False
    if any(slot.device == "cpu" or slot.host != workers[0].host for slot in workers):
        return False
    return has_room(updating_on_workers(spec), graph, model, deployment, hosts)
