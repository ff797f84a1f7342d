"""LoRA of rank 16 on 1.2G frozen bf16 values, with two workers on one GPU, beside DDP with gloo.

python -m benchmarks.lora [peers] [trained] [all] [--profile] [--device cpu --size small]

`trained` and `all` are pscluster with that `export`, and otherwise with its defaults.
"""

import argparse
import contextlib
import json
import statistics
import time

import psutil

from benchmarks.jobs import ddp_on_one_device, gpu_name, hardware, run_parts, script_run, show_step
from tests.harness import wait_until

WORKERS, BATCH, BLOCKS = 2, 4, 3
PARTS = ("peers", "trained", "all")


def megabytes(paths):
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # A file that is being written will be renamed.
            total += path.stat().st_size
    return total / 1e6


def noted(run, key):
    """Returns the workers' lines that have this key."""
    assert run.process.poll() is None, run.output
    lines = (line for path in run.out.parent.glob("*.jsonl") for line in path.read_text().split("\n")[:-1])
    return [figures for figures in map(json.loads, lines) if key in figures]


def until(run, condition, seconds=45):
    return wait_until(lambda: time.sleep(0.1) or condition(), lambda: run.output, seconds)


def steps_since(run, since):
    """Waits for enough blocks of steps that began after that time, and returns their median step."""

    def blocks():
        return [own["seconds"] for own in noted(run, "seconds") if own["began"] > since]

    until(run, lambda: len(blocks()) >= WORKERS * BLOCKS)
    return statistics.median(blocks())


def store_frozen(run, patience):
    """Shows the steps that run while the frozen file is written. Returns whether it is complete."""
    began, folder = time.time(), run.out / "checkpoints"
    until(run, lambda: any(folder.glob("frozen-*")) or time.time() > began + patience, 2 * patience)
    stored, seconds = any(folder.glob("frozen-*")), time.time() - began
    size = megabytes(folder.glob("frozen-*" if stored else "*frozen-*/*"))
    state = "whole" if stored else "unfinished"
    print(f"  the frozen file is {state} with {size:,.1f} MB, {seconds:.1f} s after the first step")
    if during := [own["seconds"] for own in noted(run, "seconds")]:
        show_step("a step meanwhile", statistics.median(during))
    return stored


def ours(export, options, theirs):
    arguments = ["--figures", "{}", "--device", options.device, "--size", options.size, "--export", export]
    cluster = {"workers": WORKERS, "gpus": "none" if options.device == "cpu" else "only"}
    sets = [word for setting in options.set for word in ("--set", setting)]
    with script_run(
        "lora_worker.py", arguments, *sets, train={"batch": WORKERS * BATCH}, cluster=cluster
    ) as run:
        until(run, lambda: len(noted(run, "first")) >= WORKERS)
        late, *_, early = sorted(noted(run, "first"), key=lambda own: own["first"])
        print(
            f'pscluster, export="{export}"; {late["trained"]:,} values train, {late["frozen"]:,} are frozen'
        )
        print(f"  from join to the first step's end: {late['first']:.2f} s", end="")
        print(f" on the worker that joined last, {early['first']:.2f} s on the first")
        if export == "all" and not store_frozen(run, options.patience):
            return
        seconds = steps_since(run, time.time())
        ratios = [f"{seconds / other:.3f}x {name}" for name, other in theirs.items()]
        show_step("a step", seconds, ", ".join(ratios))
        status = run.until(bool)
        held = [psutil.Process(own["pid"]).memory_info().rss / 1e6 for own in status["servers"]]
        print(f"  the servers' memory: {' + '.join(f'{own:.0f}' for own in held)} MB", end="")
        print(f"; shares {run.events('view')[-1]['shares']}")
        if options.profile:
            options.profile = False
            (run.out.parent / "profile").touch()
            print(until(run, lambda: noted(run, "profile"))[0]["profile"])
        step, _ = run.interrupt()
        checkpoint = megabytes(run.out.glob(f"checkpoints/step-{step:08d}/*"))
        print(f"  a checkpoint: {checkpoint:,.1f} MB", end="")
        print(f"; the frozen file: {megabytes(run.out.glob('checkpoints/frozen-*')):,.1f} MB")


def peers(options):
    found = ddp_on_one_device(WORKERS, "lora_step", options.device, options.size)
    print("PyTorch")
    print(f"  the first step, with no communication: {found['first']:.2f} s")
    show_step("no communication", found["plain"])
    show_step("DDP with gloo", found["ddp"], f"{found['ddp'] / found['plain']:.3f}x no communication")
    return {"no communication": found["plain"], "DDP's step": found["ddp"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=["full", "small"], default="full")
    parser.add_argument("--profile", action="store_true", help="show where the chief's time goes, once")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for ps-launch")
    parser.add_argument("--patience", type=float, default=15, help="seconds to wait for the frozen file")
    options, theirs = parser.parse_args(), {}
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"{gpu_name() if options.device == 'cuda' else 'No GPU'}; {hardware()}")
    run_parts(
        options.parts,
        lambda part: theirs.update(peers(options)) if part == "peers" else ours(part, options, theirs),
    )


if __name__ == "__main__":
    main()
