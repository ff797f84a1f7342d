import pytest

from pscluster.common.optim import kernels
from pscluster.deploy.placement.devices import look
from pscluster.worker.runtime.flat_optimizer import HostArithmetic


@pytest.fixture(params=["cpu", "cpu, streaming", pytest.param("gpu", marks=pytest.mark.gpu)])
def arithmetic(request):
    if request.param == "gpu":
        if not look().gpus or look().gpu_problem:
            pytest.skip("needs an NVIDIA GPU and a CUDA extra")
        from pscluster.worker.engine.cuda.update import CudaArithmetic
        from pscluster.worker.engine.devices import open_device

        return CudaArithmetic(open_device("cuda:0", 1))

    class Streaming(HostArithmetic):
        def update_kernel(self, rule):
            return kernels.update_kernel(rule, True)

    return HostArithmetic() if request.param == "cpu" else Streaming()
