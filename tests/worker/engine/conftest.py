import pytest

from pscluster.worker.engine.cuda.libraries import cuda_problem
from pscluster.worker.engine.devices import open_device


@pytest.fixture(scope="session")
def gpu():
    if problem := cuda_problem():
        pytest.skip(problem)
    import cupy

    if not cupy.cuda.is_available():
        pytest.skip("no GPU")
    return open_device("cuda:0", 1)


@pytest.fixture(scope="session")
def cpu():
    return open_device("cpu", 1)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
