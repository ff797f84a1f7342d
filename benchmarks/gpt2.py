"""GPT-2 of 124M values with AdamW and clipping: two workers on one GPU, with pscluster's defaults.

python -m benchmarks.gpt2 [plain] [ddp] [ours] [host] [--model resnet] [--profile] [--device cpu --size small]

`plain` is two processes with no communication. `ddp` is that, and DDP with gloo at its best bucket size.
`host` is pscluster with the gradients going through host memory, as they do between hosts.
"""

import argparse
import time

import psutil

from benchmarks.jobs import ddp_on_one_device, gpu_name, hardware, measured, run_parts, script_run, show_step
from tests.harness import wait_until

WORKERS = 2
BATCHES = {"gpt2": 8, "resnet": 64}
OURS = {"ours": ("pscluster", {}), "host": ("pscluster, sum_on_gpus: false", {"sum_on_gpus": False})}
"""The parts that launch a job, each with its label and its keys of `cluster`."""
PARTS = ("plain", "ddp", *OURS)


def step_words(options):
    """Returns the module that has the model's `Step`, and the arguments of that."""
    return ["gpt2_step", options.device, options.size] if options.model == "gpt2" else ["resnet_step"]


def show_memory(found, host_bytes):
    on_gpu = f"{found['peak_bytes'] / 1e6:,.0f} MB of tensors and {found['other_bytes'] / 1e6:,.0f} MB else"
    print(f"    for each worker: on the GPU {on_gpu}; on the host {host_bytes / 1e6:,.0f} MB")


def peers(options, *, with_ddp):
    found = ddp_on_one_device(WORKERS, *step_words(options), *([] if with_ddp else ["--no-ddp"]))
    show_step("no communication", found["plain"])
    show_memory(found, found["host_bytes"])
    if not with_ddp:
        return {"no communication": found["plain"]}
    show_step("DDP with gloo", found["ddp"], f"{found['ddp'] / found['plain']:.3f}x no communication")
    show_memory(found["ddp_memory"], found["ddp_memory"]["host_bytes"])
    return {"no communication": found["plain"], "DDP's step": found["ddp"]}


def ours(part, options, theirs):
    label, keys = OURS[part]
    arguments = [*step_words(options), *(["--profile"] if options.profile else [])]
    cluster = {"workers": WORKERS, "gpus": "none" if options.device == "cpu" else "only", **keys}
    sections = {"train": {"batch": WORKERS * BATCHES[options.model]}, "cluster": cluster}
    sets = [word for setting in options.set for word in ("--set", setting)]
    with script_run("gpt2_worker.py", arguments, *sets, **sections) as run:

        def has_measured():
            time.sleep(0.2)
            assert run.process.poll() is None, run.output
            return "\n" in run.output.partition("measured ")[2]

        wait_until(has_measured, lambda: run.output, 120)
        found, status = measured(run.output), run.until(bool)
        ratios = [f"{found['seconds'] / other:.3f}x {name}" for name, other in theirs.items()]
        show_step(label, found["seconds"], ", ".join(ratios))
        workers, servers = (
            sum(psutil.Process(own["pid"]).memory_full_info().pss for own in status[role]) / WORKERS
            for role in ("workers", "servers")
        )
        show_memory(found, workers + servers)
        shares, size = [worker["share"] for worker in status["workers"]], 4 * found["values"] / 1e6
        served = f"{servers / 1e6:,.0f} MB of that are the {len(status['servers'])} servers'"
        print(f"    {served}; the gradient has {size:,.0f} MB")
        place = "the GPU" if all(worker["sums_on_gpu"] for worker in status["workers"]) else "the host"
        print(f"    summed on {place}; shares {shares} in view {status['view']}\n{found['profile']}".rstrip())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS[1:], help=", ".join(PARTS))
    parser.add_argument("--model", choices=BATCHES, default="gpt2")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=["full", "small"], default="full")
    parser.add_argument("--profile", action="store_true", help="show where the chief's time goes")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for ps-launch")
    options, theirs = parser.parse_args(), {}
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if options.model == "resnet" and (options.device, options.size) != ("cuda", "full"):
        parser.error("--device and --size go only with GPT-2")
    print(f"{options.model}; {gpu_name() if options.device == 'cuda' else 'no GPU'}; {hardware()}")

    def measure(part):
        if part in OURS:
            ours(part, options, theirs)
        else:
            theirs.update(peers(options, with_ddp=part == "ddp"))

    run_parts(options.parts, measure)


if __name__ == "__main__":
    main()
