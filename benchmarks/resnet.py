"""ResNet-50 on one GPU, 64 images a worker in bf16: pscluster beside DDP with gloo and the plain loop.

python -m benchmarks.resnet [memory] [1] [2] [4] [--servers 6 ...] [--update workers servers]
"""

import argparse
import itertools

from benchmarks.jobs import ddp_on_one_device, gpu_name, hardware, measured, script_run, show_step

BATCH = 64
SITES = ("workers", "servers")


def ours(workers, servers, *arguments, update="auto"):
    cluster = {"workers": workers, "servers": servers, "gpus": "only", "balance": "off", "update": update}
    sections = {"train": {"batch": BATCH * workers}, "cluster": cluster, "checkpoint": {"every": 0}}
    with script_run("resnet_worker.py", arguments, **sections) as run:
        return measured(run.wait(seconds=300).output)


def alone():
    lone = ours(1, 0, "--beside-plain")
    show_step("plain loop, taking turns with the next", lone["plain_seconds"])
    low, middle, high = (f"{ratio - 1:+.1%}" for ratio in lone["ratios"])
    show_step(
        "pscluster, no servers", lone["seconds"], f"{middle} in the median pair; quartiles {low} and {high}"
    )


def memory(servers):
    before = ddp_on_one_device(1, "resnet_step", "adamw")["peak_bytes"]
    after = ours(1, servers, "--optimizer", "adamw", update="servers")["peak_bytes"]
    print(f"peak GPU memory with AdamW: plain {before / 1e6:.0f} MB, with servers {after / 1e6:.0f} MB")


def together(workers, servers, sites):
    theirs = ddp_on_one_device(workers, "resnet_step")
    show_step("no communication", theirs["plain"])
    show_step("DDP with gloo", theirs["ddp"])
    for count, site in itertools.product(servers, sites):
        seconds = ours(workers, count, update=site)["seconds"]
        label = f"pscluster, {count or 'default'} servers, update: {site}"
        show_step(label, seconds, f"{theirs['ddp'] / seconds:.2f}x as fast as DDP")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "1", "2", "4"], help="or numbers of workers")
    parser.add_argument("--servers", type=int, nargs="+", default=[None], help="by default the job chooses")
    parser.add_argument("--update", nargs="+", choices=SITES, default=SITES, help="where the optimiser runs")
    options = parser.parse_args()
    print(f"{gpu_name()}; {hardware()}")
    for part in options.parts:
        if part == "memory":
            memory(options.servers[0] or 6)
        else:
            print(f"{part} at work, time for a step:")
            alone() if part == "1" else together(int(part), options.servers, options.update)


if __name__ == "__main__":
    main()
