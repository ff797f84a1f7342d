"""What the launcher's own machine must offer, checked while nothing has been started."""

from pscluster.common.errors import InputError
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts import addresses


def check_status(cluster: ClusterSpec) -> None:
    key = "status_port" if cluster.status_port else "status_address"
    cure = "change cluster.status_address or cluster.status_port"
    try:
        addresses.check_listening(cluster.status_address, cluster.status_port, "the status", cure)
    except InputError as error:
        raise InputError(str(error), key=("cluster", key)) from None


def check_zookeeper(cluster: ClusterSpec, *, contact: bool) -> None:
    if cluster.zookeeper:
        from pscluster.common.registry.znodes import check_address

        try:
            check_address(cluster.zookeeper)
        except InputError as error:
            raise InputError(str(error), key=("cluster", "zookeeper")) from None
        if contact and (problem := addresses.zookeeper_problem(cluster.zookeeper)):
            raise InputError(problem, key=("cluster", "zookeeper"))
