"""The device on which a subcommand works."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from pscluster.common.errors import InputError
from pscluster.common.host.limits import free_memory
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.placement import devices
from pscluster.deploy.placement.one_host import check_gpus, worker_devices
from pscluster.worker.tools.measure.workload import ChosenDevice


def device_name(text: str) -> str:
    """Returns the value of `--device` as `cpu` or `cuda:N`, or raises InputError."""
    if (given := text.strip().lower()) == "cpu":
        return given
    if not (named := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]{1,4}))?", given)):
        raise InputError(f"--device {text}: write cpu, cuda for the first GPU, or cuda:N")
    return f"cuda:{int(named[1] or 0)}"


def choose_device(
    cluster: ClusterSpec,
    device: str | None,
    threads: int | None,
    tell: Callable[[str], None],
    *,
    real: bool = True,
) -> ChosenDevice:
    """Returns the device that is asked for, or else that of the job's first worker.

    Unless it has to be `real`, a GPU need not exist.
    """
    name, notices = None if device is None else device_name(device), list[str]()
    found = devices.look(gpus=name != "cpu" if name else cluster.gpus != "none")
    if device and ":" not in device and name != "cpu" and found.usable:
        name = f"cuda:{found.usable[0]}"
    name = name or worker_devices(cluster.model_copy(update={"workers": None}), found, notices)[0]
    for notice in notices:
        tell(notice.replace("training", "running"))
    if name == "cpu":
        return ChosenDevice(name, threads or cluster.threads or found.cores, free_memory()[0])
    index = int(name.removeprefix("cuda:"))
    if real or found.gpus:
        check_gpus([index], found if real else replace(found, gpu_problem=None), "use --device cpu")
    return ChosenDevice(
        name, threads or 1, next((gpu.free_bytes for gpu in found.gpus if gpu.index == index), 0)
    )


def gpus_for(device: str) -> str | list[int]:
    """Returns the `cluster.gpus` that puts all workers on that device. A plain `cuda` stands for all GPUs."""
    if (name := device_name(device)) == "cpu":
        return "none"
    return [int(name.removeprefix("cuda:"))] if ":" in device else "only"
