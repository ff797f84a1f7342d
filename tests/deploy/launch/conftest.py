import pytest

from pscluster.deploy.placement.devices import look


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def job_gpus(request):
    """A value for `cluster.gpus`."""
    if request.param == "cpu":
        return "none"
    devices = look()
    if not devices.gpus or devices.gpu_problem:
        pytest.skip(devices.gpu_problem or "needs an NVIDIA GPU")
    return [0]
