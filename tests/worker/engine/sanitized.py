"""Launches every kernel of ours, for compute-sanitizer."""

import re
import sys
from pathlib import Path

import numpy as np

from pscluster.common.optim.rules import RULES
from pscluster.worker.engine import cuda
from tests.worker.engine.rig import ALEXNET, LENET, RESIDUAL, Rig

KERNELS = {
    name
    for path in Path(cuda.__file__).with_name("kernels").glob("*.cu")
    for name in re.findall(r"^KERNEL (\w+)", path.read_text(), re.MULTILINE)
} | {"average"}
FRONT = {"type": "conv", "filters": 3, "kernel": 1}
WORDS = [{"type": "embedding", "vocabulary": 11, "units": 37}, {"type": "gru", "units": 9}]


def zeros(result, finish):
    def run(lane, arrays):
        getattr(arrays, result).fill(0)
        finish(arrays.y, arrays.finish)

    return run


def sum_and_update(gpu):
    """Takes a pool's step, on a span that is no multiple of a kernel's block of threads."""
    from pscluster.common.model.tensors import Model, TensorSpec
    from pscluster.worker.engine.cuda.update import CudaArithmetic
    from pscluster.worker.engine.devices import open_shared
    from pscluster.worker.engine.train.own_version import OwnVersion

    shared, values = open_shared(gpu), 2064
    blocks = [shared.allocate(values)[0] for _ in range(3)]
    for number, block in enumerate(blocks):
        shared.upload(np.full(values, number, np.float32), block)
    assert shared.average(blocks, [1 / 3] * 3, blocks) is None
    model = Model((TensorSpec("weight", (values,)),), "sgd", 1, 1, clip_norm=1e6)
    version = OwnVersion(model, gpu, CudaArithmetic(gpu))
    options = dict.fromkeys(RULES["sgd"].options, 0.0) | {"lr": 0.5}
    version.apply(shared.array(blocks[1]), (tuple(options.values()),))
    np.testing.assert_allclose(gpu.to_host(version.weights), -0.5, rtol=1e-6)


def main():
    import cupy

    from benchmarks.engine_step import make_step
    from benchmarks.nets import Case
    from pscluster.worker.data.samples.form import Form, Input
    from pscluster.worker.engine.cuda import compiler, convolution, operations, update
    from pscluster.worker.engine.devices import open_device
    from pscluster.worker.engine.execute.memory import Buffer

    launched, get = set(), cupy.RawModule.get_function

    class Module(cupy.RawModule):
        def get_function(self, name):
            launched.add(name)
            return get(self, name)

    compiler.cupy.RawModule = Module
    if sys.argv[1:] == ["memcheck"]:  # It knows only the ends of allocations.
        Buffer.within = lambda self, block, offset: cupy.empty(self.shape, self.dtype)
        cupy.cuda.set_allocator(None)
    if sys.argv[1:] == ["racecheck"]:
        # NVIDIA's own kernels fault under this tool. Zeros stand for cuDNN's, and our product for cuBLAS's.
        convolution._Search.build = lambda self, choice: zeros(self._problem.result, self._finish)
        operations.SMALL_PRODUCT = operations.SMALL_DEPTH = 2**31
    gpu = open_device("cuda:0", 1)
    words = {"data": Input((5,), integer=True), "label": Input((5,), integer=True)}
    rigs = [Rig(gpu, ALEXNET, (3, 67, 67), precision=precision) for precision in ("tf32", "bf16")]
    rigs += [Rig(gpu, [FRONT, *RESIDUAL], (3, 10, 10)), Rig(gpu, WORDS, (5,), inputs=words)]
    rigs += [Rig(gpu, [FRONT, {"type": "stochastic_pool", "kernel": 2}], (2, 5, 7), "mse")]
    for rig in rigs:
        batch = rig.batch(7)
        assert all(np.isfinite(value).all() for value in rig.gradients(batch, parts=[5, 2]).values())
        rig.net.evaluate(rig.params, batch)
    form = Form(
        (3, 9, 11), np.uint8, np.ones(297, np.float32), np.ones(3, np.float32), (5, 6), "random", True
    )
    table, out = cupy.zeros((4, *form.stored), np.uint8), cupy.empty((99, 5, 6, 3), np.float32)
    gpu.load_input(form, table, cupy.arange(99) % 4, cupy.ones(2, np.uint64), out)
    gpu.synchronize()
    step, wait, _ = make_step(Case(LENET, (1, 28, 28), 10, 13), "cuda", "tf32", "ours", tune=False)
    step()
    wait()
    arithmetic = update.CudaArithmetic(gpu)
    weights, gradient, state = arithmetic.zeros(2064), arithmetic.zeros(2064), arithmetic.zeros(2, 2064)
    coefficients = np.ones(RULES["adam"].coefficient_count, np.float32)
    arithmetic.update_kernel("adam")(weights, gradient, state, weights, state, coefficients, 16, 2064)
    assert arithmetic.squares(gradient) == 0
    sum_and_update(gpu)
    launched.add("average")
    print("not launched:", sorted(KERNELS - launched))


if __name__ == "__main__":
    main()
