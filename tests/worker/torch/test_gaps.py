"""Time in which a script waits for its GPU is computing."""

import time

import torch

from pscluster.common.protocol.messages import Use
from pscluster.worker.protocol.wall_clock import WallClock
from pscluster.worker.torch.loop.gaps import GpuGaps


class Stream:
    """Stands in for a GPU that is at work until `busy_until`. Its events are passed no sooner."""

    busy_until = 0.0

    def event(self):
        stream = self

        class Event:
            def record(self):
                self.at = max(time.perf_counter(), stream.busy_until)

            def query(self):
                return time.perf_counter() >= self.at

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return 1000 * (later.at - self.at)

        return Event()

    def queue(self):
        self.busy_until = time.perf_counter() + 0.1

    def wait(self):
        time.sleep(max(0, self.busy_until - time.perf_counter()))


class Cuda:
    def event(self):
        return torch.cuda.Event(enable_timing=True)

    def queue(self):
        torch.cuda._sleep(200_000_000)

    def wait(self):
        torch.cuda.synchronize()


def test_only_the_time_after_the_gpu_has_finished_is_the_scripts(device):
    gpu, clock, waited = Cuda() if device == "cuda" else Stream(), WallClock(), 0.0
    gaps = GpuGaps(clock, gpu.event)
    gpu.wait()
    own = 0.0
    for _ in range(4):
        gpu.queue()
        clock.turn_to(Use.SCRIPT)
        gaps.open()
        began = time.perf_counter()
        gpu.wait()  # As `loss.item()` does.
        finished = time.perf_counter()
        time.sleep(0.03)
        waited, own = waited + finished - began, own + time.perf_counter() - finished
        clock.turn_to(Use.COMPUTING)
        gaps.close()
    gpu.wait()
    gaps.open()
    gaps.close()
    seconds = clock.seconds()
    assert seconds[Use.COMPUTING] > 0.1 and seconds[Use.SCRIPT] >= 4 * 0.03
    assert seconds[Use.SCRIPT] < own + waited - 0.1
