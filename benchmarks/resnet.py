"""ResNet-50 on one GPU, 64 images a worker in bf16: pscluster beside DDP with gloo and the plain loop.

python -m benchmarks.resnet [memory] [1] [2] [4] [--servers 6 ...] [--no-overlap]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.jobs import HERE, hardware
from tests.harness import Run

BATCH = 64


def measured(output):
    return json.loads(output.partition("measured ")[2].splitlines()[0])


def peer(workers):
    argv = [sys.executable, "-m", "benchmarks.peers.ddp_resnet", str(workers)]
    return measured(subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout)


def ours(workers, servers, *arguments):
    job = {
        "script": str(HERE / "resnet_worker.py"),
        "args": list(arguments),
        "train": {"batch": BATCH * workers},
        "cluster": {"workers": workers, "servers": servers, "gpus": "only", "balance": "off"},
        "checkpoint": {"every": 0},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        run = Run(folder / "job.yaml", folder / "run", cwd=folder)
        try:
            return measured(run.wait(seconds=300).output)
        finally:
            run.kill()


def show(label, seconds, remark=""):
    print(f"  {label:44} {seconds * 1e3:6.1f} ms  {remark}", flush=True)


def alone():
    lone = ours(1, 0, "--beside-plain")
    show("plain loop, taking turns with the next", lone["plain_seconds"])
    low, middle, high = (f"{ratio - 1:+.1%}" for ratio in lone["ratios"])
    show("pscluster, no servers", lone["seconds"], f"{middle} in the median pair; quartiles {low} and {high}")


def memory(servers, *arguments):
    before, after = peer(1)["adamw_bytes"], ours(1, servers, "--optimizer", "adamw", *arguments)["peak_bytes"]
    print(f"peak GPU memory with AdamW: plain {before / 1e6:.0f} MB, with servers {after / 1e6:.0f} MB")


def together(workers, servers, *arguments):
    theirs = peer(workers)
    show("no communication", theirs["plain"])
    show("DDP with gloo", theirs["ddp"])
    for count in servers:
        seconds = ours(workers, count, *arguments)["seconds"]
        show(f"pscluster, {count} servers", seconds, f"{theirs['ddp'] / seconds:.2f}x as fast as DDP")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "1", "2", "4"], help="or numbers of workers")
    parser.add_argument("--servers", type=int, nargs="+", default=[6])
    parser.add_argument("--no-overlap", action="store_true")
    options = parser.parse_args()
    arguments = () if options.no_overlap else ("--overlap",)
    gpus = subprocess.run(
        ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True
    )
    print(f"{gpus.stdout.splitlines()[0]}; {hardware()}")
    for part in options.parts:
        if part == "memory":
            memory(options.servers[0], *arguments)
        else:
            print(f"{part} at work, time for a step:")
            alone() if part == "1" else together(int(part), options.servers, *arguments)


if __name__ == "__main__":
    main()
