"""The codecs' speed on 25.6M values, on one core and on a GPU, beside a plain copy.

python -m benchmarks.codec

Encoding reads the gradient and the residual, and writes the residual and the packed words.
"""

import importlib.util
import time

import numpy as np

from benchmarks.jobs import RESNET_VALUES, hardware
from pscluster.common.codec.feedback import Attempt
from pscluster.common.codec.gpu import GpuCodec
from pscluster.common.codec.host import HostCodec
from pscluster.common.codec.runs import FORMATS
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import TensorSpec

PLAN = Plan([TensorSpec("w", (RESNET_VALUES,))], 1 << 19)
ATTEMPT = Attempt(1, 0)


def best(action, repeats, synchronize=None):
    """On a CPU it counts this thread's own time, so that other processes disturb it less."""
    times, clock = [], time.perf_counter if synchronize else time.thread_time
    synchronize = synchronize or (lambda: None)
    for _ in range(10):
        synchronize()
        began = clock()
        for _ in range(repeats):
            action()
        synchronize()
        times.append((clock() - began) / repeats)
    return min(times)


def show(label, seconds, words):
    print(f"  {label:16} {seconds * 1e3:7.3f} ms  {4 * words / seconds / 1e9:7.1f} GB/s")


def on_cpu(values):
    print(hardware())
    other = np.zeros_like(values)
    show("copy", best(lambda: np.copyto(other, values), 1), 2 * PLAN.size)
    for name in FORMATS:
        codec = HostCodec(PLAN, name)
        encoder, packed = codec.encoder(), np.zeros(codec.offsets[-1], np.float32)
        places = [(chunk, PLAN.span(chunk), packed[codec.span(chunk)]) for chunk in PLAN.chunks]

        def encode(encoder=encoder, places=places):
            for chunk, span, out in places:
                encoder.encode(ATTEMPT, chunk, values[span], (), out)

        def advance(codec=codec, places=places):
            for chunk, span, change in places:
                codec.advance(chunk, change, values[span], other[span])

        show(f"{name}, encode", best(encode, 1), 3 * PLAN.size + len(packed))
        show(f"{name}, decode", best(advance, 1), 2 * PLAN.size + len(packed))


def on_gpu(values):
    import cupy

    from pscluster.worker.engine.train.gpu_transfer import CupyGpu

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    gradient, other, wait = (
        cupy.asarray(values),
        cupy.empty(PLAN.size, np.float32),
        cupy.cuda.Device().synchronize,
    )
    show(
        "copy",
        best(lambda: other.data.copy_from_device_async(gradient.data, other.nbytes), 50, wait),
        2 * PLAN.size,
    )
    for name in FORMATS:
        packing = HostCodec(PLAN, name)
        codec = GpuCodec(CupyGpu(), packing)
        seconds = best(lambda codec=codec: codec.encode(ATTEMPT, PLAN.chunks, gradient, (), None), 50, wait)
        show(f"{name}, encode", seconds, 3 * PLAN.size + packing.offsets[-1])


if __name__ == "__main__":
    noise = np.random.default_rng(0).standard_normal(PLAN.size, np.float32)
    on_cpu(noise)
    if importlib.util.find_spec("cupy"):
        on_gpu(noise)
