"""Opens a device by its name. Importing this module loads neither Numba nor CuPy."""

import logging
import re
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from pscluster.common.errors import InputError
from pscluster.common.host.gpus import confine
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.cuda.libraries import cuda_problem

if TYPE_CHECKING:
    from pscluster.worker.engine.cuda.shared import CupyDevice

log = logging.getLogger(__name__)


def open_device(name: str, threads: int) -> Device:
    """Opens "cpu" or "cuda:N". That GPU, and the limit of `threads`, then hold for the whole process."""
    if name != "cpu" and not re.fullmatch(r"cuda:[0-9]+", name):
        raise InputError(f"unknown device {name!r}; use 'cpu', or 'cuda:0' for the first GPU")
    if threads < 1:
        raise InputError(f"a device needs at least 1 thread, not {threads}")
    threadpool_limits(threads, user_api="blas")
    if name == "cpu":
        from pscluster.worker.engine.cpu.device import CpuDevice

        return CpuDevice()
    if problem := cuda_problem() or cuda_problem(confine(int(name.removeprefix("cuda:")))):
        raise InputError(problem)
    from pscluster.worker.engine.cuda.device import CudaDevice

    return CudaDevice(name)


def open_shared(device: Device) -> "CupyDevice | None":
    """Returns what a pool needs of the device, or None if its worker cannot be in one."""
    if device.name == "cpu":
        return None
    from pscluster.worker.engine.cuda.shared import CupyDevice

    try:
        return CupyDevice()
    except OSError as error:
        log.warning("cannot sum on the GPU (%s), so gradients go through host memory, which is slower", error)
        return None
