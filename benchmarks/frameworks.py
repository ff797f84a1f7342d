"""A step of LoRA in each framework: a lone worker beside the plain script, and two beside torchrun with gloo.

python -m benchmarks.frameworks [trainer] [lightning] [accelerate] [--ways plain 1] [--size small]

All of a framework's runs start together, and then have the GPU one at a time.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import HERE, gpu_name, hardware, run_parts, script_run, show_step
from tests.harness import Process, wait_until
from tests.testbed.zookeeper import free_port

FRAMEWORKS = ("trainer", "lightning", "accelerate")
WAYS = {
    "plain": "the plain script",
    "1": "a lone worker",
    "torchrun": "torchrun with gloo",
    "2": "two workers",
}
PEERS = {"1": "plain", "2": "torchrun"}
SCRIPT = "frameworks_worker.py"


def start(stack, framework, way, options):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    arguments = [framework, way, str(folder), options.size]
    if way in PEERS:
        sets = [word for setting in options.set for word in ("--set", setting)]
        cluster = {"workers": int(way), "gpus": "only" if options.size == "full" else "none"}
        return folder, stack.enter_context(script_run(SCRIPT, arguments, *sets, cluster=cluster))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    argv = [sys.executable, *(torchrun if way == "torchrun" else []), HERE / SCRIPT, *arguments]
    return folder, stack.enter_context(Process(argv, folder))


def texts(folder, process, pattern, count):
    """Waits for so many of a run's files, and returns what is in them."""

    def found():
        has_ended, own = (
            process.process.poll() is not None,
            [path.read_text() for path in folder.glob(pattern)],
        )
        is_whole = len(own) >= count and (pattern == "ready-*" or all(own))
        assert is_whole or not has_ended, process.output
        return is_whole and own

    return wait_until(found, lambda: process.output, 150)


def measure(framework, options):
    print(framework)
    with contextlib.ExitStack() as stack:
        runs, seconds = {way: start(stack, framework, way, options) for way in options.ways}, {}
        for way, run in runs.items():
            texts(*run, "ready-*", 2 if way in ("torchrun", "2") else 1)
        for way, (folder, process) in runs.items():
            (folder / "go").touch()
            seconds[way] = float(texts(folder, process, "seconds-*", 1)[0])
            process.kill()
            peer = seconds.get(PEERS.get(way))
            show_step(
                WAYS[way], seconds[way], f"{seconds[way] / peer:.3f}x {WAYS[PEERS[way]]}" if peer else ""
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=FRAMEWORKS, help=", ".join(FRAMEWORKS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--size", choices=["full", "small"], default="full", help="small is for the CPU")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for ps-launch")
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(FRAMEWORKS):
        parser.error(f"there is no framework {unknown.pop()}")
    print(f"{gpu_name() if options.size == 'full' else 'No GPU'}; {hardware()}")
    run_parts(options.frameworks, lambda framework: measure(framework, options))


if __name__ == "__main__":
    main()
