"""A language model on 4 hosts with slow links, beside post-local SGD, PowerSGD and torchft's DiLoCo.

python -m benchmarks.slow_links loss NAME --sync '{mode: local, overlap: true, period: 8, staleness: 0}'
python -m benchmarks.slow_links time NAME [--link 10mbit] [--kill 200 400]       # needs root
python -m benchmarks.slow_links summary [PLOT.png]                               # the plot needs matplotlib

The loss comes from real runs on one GPU, with the schedule that the link would give. The times come from
shaped links, with each step's compute as a sleep. The summary joins runs that have one NAME and link. A NAME
in PEERS runs that peer; torchft needs `pip install torchft-nightly opentelemetry-sdk==1.39.0`.
"""

import argparse
import json
import signal
from pathlib import Path

from benchmarks.jobs import gpu_name, hardware
from benchmarks.slow_links import loss, results, summary, task, timing

PEERS = {
    "torchft": "diloco period=60 fragments=6 delay=9 zeta=1 eta=0.5",
    "post-local SGD": "postlocal period=160",
    "PowerSGD": "powersgd rank=16 start=10",
}


def parser():
    whole = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kinds = whole.add_subparsers(dest="kind", required=True)
    parts = {kind: kinds.add_parser(kind) for kind in ("loss", "time", "summary")}
    for part in parts.values():
        part.add_argument("--results", type=Path, default=results.PATH)
    for part in (parts["loss"], parts["time"]):
        part.add_argument("name")
        part.add_argument("--link", choices=timing.LINKS, default="100mbit")
        part.add_argument("--steps", type=int, default=task.STEPS)
        part.add_argument("--peer", help="a peer with other settings than those in PEERS")
        part.add_argument("--sync", default="{mode: auto}", help="pscluster's section")
        part.add_argument(
            "--kill", type=int, nargs=2, default=[], help="the steps of a worker's and a server's"
        )
    parts["loss"].add_argument("--seed", type=int, default=0)
    parts["loss"].add_argument("--size", choices=task.SIZES, default="full")
    parts["summary"].add_argument("plot", nargs="?")
    return whole


def measure(given):
    peer = given.peer or PEERS.get(given.name)
    if peer and given.kill:
        raise SystemExit("only pscluster's runs take --kill")
    run = {"kind": given.kind, "link": given.link, "name": given.name, "settings": peer or given.sync}
    if given.kind == "time" and peer:
        return run | {"on": hardware()} | timing.theirs(peer, given.link, given.steps)
    if given.kind == "time":
        return run | {"on": hardware()} | timing.ours(given.sync, given.link, given.steps, given.kill)
    run |= {"seed": given.seed, "on": gpu_name() if given.size == "full" else given.size}
    if peer:
        return run | loss.theirs(peer, given.steps, given.seed, given.size)
    return run | loss.ours(given.sync, given.steps, given.seed, given.size, given.kill)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The runs' processes must end with this one.
    options = parser().parse_args()
    if options.kind == "summary":
        print(*summary.table(results.load(options.results)), sep="\n")
        if options.plot:
            summary.plot(results.load(options.results), options.plot)
    else:
        print(json.dumps(results.add(measure(options), options.results)))
