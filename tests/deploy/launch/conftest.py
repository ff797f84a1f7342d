import shutil

import pytest

from pscluster.deploy.placement.devices import look
from tests.harness import Run, small_job


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def job_gpus(request):
    """A value for `cluster.gpus`."""
    if request.param == "cpu":
        return "none"
    devices = look()
    if not devices.gpus or devices.gpu_problem:
        pytest.skip(devices.gpu_problem or "needs an NVIDIA GPU")
    return [0]


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    job = small_job(folder, cluster={"workers": 1, "servers": 0}, train={"steps": 10})
    return job, Run(job, folder / "run", cwd=folder).wait().out


@pytest.fixture
def finished(_finished, tmp_path):
    """A job, and a copy of its run of 10 steps."""
    return _finished[0], shutil.copytree(_finished[1], tmp_path / "copy")
