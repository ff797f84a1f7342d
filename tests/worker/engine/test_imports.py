"""Start-up time depends on what is not imported, so these run in fresh interpreters."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT

HEAVY = {"numba", "cupy", "cudnn", "torch"}


def run(code):
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def heavy_imports(code):
    prelude = "import sys\nfrom tests.worker.engine.rig import *\n"
    prelude += "from pscluster.worker.engine.devices import *\n"
    return HEAVY & set(run(f"{prelude}{code}\nprint(*sys.modules)").split())


def test_checking_a_model_and_training_dense_layers_load_no_compiler():
    code = """
build_graph(ModelSpec(layers=RESIDUAL), (3, 10, 10))
cuda_problem()
rig = Rig(open_device("cpu", 1), LENET[4:], (28, 28))
rig.gradients(rig.batch(2))
"""
    assert heavy_imports(code) == set()


@pytest.mark.gpu
def test_the_gpu_needs_neither_pytorch_nor_numba(gpu):
    code = """
rig = Rig(open_device("cuda:0", 1), RESIDUAL, (3, 10, 10))
assert all(np.isfinite(value).all() for value in rig.gradients(rig.batch(2)).values())
"""
    assert heavy_imports(code) == {"cupy", "cudnn"}


def test_a_missing_cuda_package_is_named_with_its_cure():
    code = """
import sys
sys.modules["cupy"] = None
from pscluster.worker.engine.cuda.libraries import cuda_problem
print(cuda_problem())
"""
    message = run(code)
    assert "needs CuPy" in message
    assert "pip install 'pscluster[cuda13]'" in message
