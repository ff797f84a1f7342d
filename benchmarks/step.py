"""One worker's whole step, with its update, against PyTorch at its best.

python -m benchmarks.step [--ours] [--profile] [--json FILE] [--plot FILE] [lenet:tf32 lenet:cpu ...]

Every contestant is a process of its own. They compile side by side, and then each has the machine to itself.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import statistics
import time

from benchmarks.jobs import hardware
from benchmarks.nets import NETS

CASES = ["lenet:tf32", "cifar10_quick:tf32", "alexnet:tf32", "alexnet:bf16", "gru:tf32", "lenet:cpu"]
ROUNDS, ROUND_SECONDS, PATIENCE = 5, 0.15, 900


def variants(case):
    net, _, precision = case.partition(":")
    if net == "alexnet":
        return ["compiled", "compiled, shifted LRN"]
    return ["eager"] if net == "gru" or precision == "cpu" else ["eager", "compiled"]


def make_step(case, variant):
    net, _, precision = case.partition(":")
    if variant == "ours":
        from benchmarks.engine_step import make_step
    else:
        from benchmarks.peers.torch_step import make_step
    return make_step(NETS[net], *(("cpu", "fp32") if precision == "cpu" else ("cuda", precision)), variant)


def seconds(step, wait, steps):
    wait()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return (time.perf_counter() - began) / steps


def profile(step, wait):
    """The last of three steps' kernels: start and length in microseconds."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step, wait, 3)
    events = [e for e in profiler.events() if e.device_type.name == "CUDA" and "Memcpy DtoH" not in e.name]
    events = sorted(events, key=lambda event: event.time_range.start)[-(len(events) // 3) :]
    first = events[0].time_range.start
    return [
        f"{e.time_range.start - first:8.1f} {e.time_range.elapsed_us():7.1f} {e.name[:72]}" for e in events
    ]


def contestant(case, variant, pipe):
    # Choices that were timed on a crowded GPU must not outlast the first making.
    os.environ["TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE"] = "0"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    importlib.import_module("benchmarks.engine_step" if variant == "ours" else "torch._inductor.compile_fx")
    pipe.send("ready")
    order = pipe.recv()
    step, wait, peak = make_step(case, variant)
    if order == "compile":
        return pipe.send(None)
    steps = max(3, int(ROUND_SECONDS / min(seconds(step, wait, 3) for _ in range(2))))
    median = statistics.median(seconds(step, wait, steps) for _ in range(ROUNDS))
    return pipe.send((median, peak(), profile(step, wait) if order == "profile" else []))


def answer(pipe):
    if not pipe.poll(PATIENCE):
        raise TimeoutError(f"a contestant gave no answer for {PATIENCE} s")
    return pipe.recv()


@contextlib.contextmanager
def started(entries):
    """A pipe to each entry's process, once all of them are ready."""
    context, processes, pipes = multiprocessing.get_context("spawn"), [], {}
    try:
        for entry in entries:
            pipes[entry], far = context.Pipe()
            processes.append(context.Process(target=contestant, args=(*entry, far)))
            processes[-1].start()
            far.close()
        for pipe in pipes.values():
            answer(pipe)
        yield pipes
    finally:
        for process in processes:
            process.kill()


def plot(figures, path):
    """It needs matplotlib."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
    times = [
        (own["ours"]["ms"], min(v["ms"] for k, v in own.items() if k != "ours")) for own in figures.values()
    ]
    bars = axes.barh([case.replace(":", ", ") for case in figures], [ours / peer for ours, peer in times])
    axes.bar_label(
        bars,
        [f"{ours:.3g} ms against {peer:.3g}" for ours, peer in times],
        label_type="center",
        color="white",
    )
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.25), xlabel="A step's time, as a share of PyTorch's best")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--ours", action="store_true", help="leave out the peer")
    parser.add_argument("--profile", action="store_true", help="list a step's kernels")
    parser.add_argument("--json", help="also write the figures here")
    parser.add_argument("--plot", help="also draw them here")
    options = parser.parse_args()
    entries = [(c, v) for c in options.cases for v in ["ours", *(() if options.ours else variants(c))]]
    print(hardware())
    figures = {}
    with started([entry for entry in entries if "compiled" in entry[1]]) as pipes:
        for pipe in pipes.values():
            pipe.send("compile")
        for pipe in pipes.values():
            answer(pipe)
    with started(entries) as pipes:
        for (case, variant), pipe in pipes.items():
            pipe.send("profile" if options.profile and variant == "ours" and "cpu" not in case else "time")
            median, peak, kernels = answer(pipe)
            figures.setdefault(case, {})[variant] = {"ms": median * 1e3, "peak_mb": peak / 1e6}
            ratio = figures[case]["ours"]["ms"] / (median * 1e3)
            print(
                f"{case:20}{variant:24}{median * 1e3:9.3f} ms{peak / 1e6:8.0f} MB   ours takes {ratio:.2f}x"
            )
            print(*kernels, sep="\n", end="\n" * bool(kernels), flush=True)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(figures, file, indent=1)
    if options.plot:
        plot(figures, options.plot)


if __name__ == "__main__":
    main()
