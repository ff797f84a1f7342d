"""A step's time with workers of unlike speeds, beside DDP. Needs root.

python -m benchmarks.uneven [straggler] [adapters[=BATCH]]

`straggler`: one of four workers on one host is four times slower.
`adapters`: three hosts at 1 Gbit/s, with speeds of 1 : 2 : 4 and the gradients of `benchmarks.lora`.
"""

import statistics
import sys
import time
from itertools import pairwise

from benchmarks.jobs import (
    ADAPTERS,
    HERE,
    LORA_VALUES,
    first_times,
    hardware,
    median_step,
    on_hosts,
    peers_on_hosts,
    synthetic,
    torchrun,
)
from pscluster.psserver.coordinator.balance import Cost, apportion, quickest
from tests.harness import ENDLESS, wait_until

VALUES, BATCH, STEP_SECONDS = 100_000, 256, 0.05
SAMPLE_SECONDS = (0.32, 0.16, 0.08)
"""With 1,024 tokens in a sample, these are 3,200, 6,400 and 12,800 tokens a second."""
HOSTS, RATE, BITS, TIMED_STEPS = len(SAMPLE_SECONDS), "1gbit", 1e9, 8


def straggler():
    ideal = STEP_SECONDS * 4 / 3.25
    print(f"{VALUES:,} values, batch {BATCH}; the ideal step takes {ideal * 1e3:.1f} ms")
    arguments = ("--sample-seconds", STEP_SECONDS * 4 / BATCH, "--slow", "worker-3")
    with synthetic(VALUES, ENDLESS, {"workers": 4, "servers": 2}, arguments, batch=BATCH) as run:
        time.sleep(30)
        views, seconds = run.events("view"), run.median_step(skip=100)
    print(f"pscluster {seconds * 1e3:6.1f} ms, {seconds / ideal:.2f}x the ideal; ", end="")
    print(f"shares {views[-1]['shares']} from step {views[-1]['step']}, after {len(views) - 1} changes")
    with torchrun(VALUES, [STEP_SECONDS] * 3 + [4 * STEP_SECONDS]) as (folder, process):
        wait_until(lambda: time.sleep(1) or len(first_times(folder)) > 40, lambda: process.output)
        print(f"DDP       {median_step(folder) * 1e3:6.1f} ms, {median_step(folder) / ideal:.2f}x the ideal")


def adapters(*batches):
    for batch in map(int, batches or (14, 128, 256)):
        ideal = batch / sum(1 / seconds for seconds in SAMPLE_SECONDS)
        wire = 4 * LORA_VALUES * 2 * (HOSTS - 1) / HOSTS * 8 / BITS
        print(f"{LORA_VALUES:,} values, batch {batch}")
        show("the fastest worker alone", batch * min(SAMPLE_SECONDS), ideal)
        show("the summed solo speeds", ideal, ideal)
        show("the same and the wire's floor", ideal + wire, ideal)
        seconds, remark = our_adapters(batch)
        show("pscluster", seconds, ideal, remark)
        by_hand = quickest({str(rank): Cost(0, own) for rank, own in enumerate(SAMPLE_SECONDS)}, batch)
        for label, shares in (
            ("DDP", apportion([1] * HOSTS, batch)),
            ("DDP, split by hand", [*by_hand.values()]),
        ):
            show(label, ddp_adapters(shares), ideal, f"shares {shares}")


def show(label, seconds, ideal, remark=""):
    print(f"  {label:32} {seconds:6.2f} s  {ideal / seconds:4.0%}  {remark}", flush=True)


def our_adapters(batch):
    """Times the steps of the first view whose shares follow the speeds and that lasts long enough.

    Workers have one thread, as DDP's have, since the hosts share their cores.
    """
    options = {"script": ADAPTERS, "script_args": ("--sample-seconds", *SAMPLE_SECONDS), "batch": batch}
    with on_hosts(HOSTS, LORA_VALUES, {"threads": 1}, rate=RATE, **options) as (network, run):

        def settled():
            time.sleep(1)
            assert run.process.poll() is None, run.output
            view = (run.events("view") or [None])[-1]
            if not view or max(view["shares"]) - min(view["shares"]) <= 1:
                return None
            times = sorted(when for step, when in run.step_times().items() if step > view["step"])
            return len(times) > TIMED_STEPS and (view, times)

        view, times = wait_until(settled, lambda: run.output, 1800)
        sent = statistics.fmean(host.traffic()[1] for host in network.hosts) / max(run.step_times())
        remark = f"shares {view['shares']} from step {view['step']}, "
        remark += (
            f"after {view['time'] - run.events('view')[0]['time']:.0f} s; a card sends {sent / 1e6:.0f} MB"
        )
    return statistics.median(later - earlier for earlier, later in pairwise(times)), remark


def ddp_adapters(shares):
    arguments = LORA_VALUES, 3, *(",".join(map(str, own)) for own in (shares, SAMPLE_SECONDS))
    with peers_on_hosts(HOSTS, RATE, HERE / "peers/ddp_adapters.py", arguments) as folder:
        return float((folder / "seconds").read_text())


if __name__ == "__main__":
    print(hardware())
    for part in sys.argv[1:] or ("straggler", "adapters"):
        name, *arguments = part.split("=")
        globals()[name](*arguments)
