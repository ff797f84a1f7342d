"""Times a PyTorch loop's steps, for pscluster and its peers alike, and finds where that time goes."""

import statistics
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

WARM_UP, BLOCK, BLOCKS = 5, 10, 5
SAMPLE_SECONDS = 2e-4


def now():
    """Returns the time at which the GPU, if one is in use, has done all its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def block(step, count=BLOCK):
    """Seconds for each of `count` steps. The host waits for the GPU only before and after them."""
    began = now()
    for _ in range(count):
        step()
    return (now() - began) / count


def measure(step, blocks=BLOCKS):
    """Returns the median step and the memory. `other_bytes` is GPU memory that PyTorch's allocator lacks.

    That figure is for one of two like processes, which must have the GPU to themselves.
    """
    block(step, WARM_UP)
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(block(step) for _ in range(blocks))
    free, total = torch.cuda.mem_get_info() if on_gpu else (0, 0)
    return {
        "seconds": seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
        "other_bytes": (total - free) // 2 - torch.cuda.memory_reserved() if on_gpu else 0,
        "host_bytes": psutil.Process().memory_full_info().pss,
    }


def profile(step, count=3 * BLOCK):
    """Returns a tree of the lines on which this thread spends its time, in ms a step, waits included.

    Another thread samples the stack. cProfile would mix the threads, and slow the many small calls.
    """
    owner, spent, over = threading.get_ident(), Counter(), threading.Event()

    def sample():
        last = time.perf_counter()
        while not over.wait(SAMPLE_SECONDS):
            path, present = _path(sys._current_frames()[owner]), time.perf_counter()
            for depth in range(1, len(path) + 1):
                spent[path[:depth]] += (present - last) * 1e3 / count
            last = present

    sampler, interval = threading.Thread(target=sample), sys.getswitchinterval()
    sys.setswitchinterval(SAMPLE_SECONDS)
    sampler.start()
    try:
        seconds = block(step, count)
    finally:
        over.set()
        sampler.join()
        sys.setswitchinterval(interval)
    lines = [f"{seconds * 1e3:7.2f} a step, while it is sampled"]
    for path in sorted(path for path, ms in spent.items() if ms > seconds * 1e3 / 300):
        file, line, function = path[-1]
        lines.append(f"{spent[path]:7.2f} {' ' * len(path)}{function} {Path(file).name}:{line}")
    return "\n".join(lines)


def _path(frame):
    """Returns the calls from `block` inwards, as far as the first one into PyTorch."""
    calls = []
    while frame and frame.f_code is not block.__code__:
        code = frame.f_code
        if code.co_filename.startswith(torch.__path__[0]):
            calls.clear()
        calls.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(reversed(calls)) if frame else ()
