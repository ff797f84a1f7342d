"""What a job's gate costs: how soon a worker behind NAT trains, and how long a round takes through it.

    sudo .venv/bin/python -m benchmarks.gate [join] [round] [--values 1250000] [--steps 20] [--rate 100mbit]

In both parts the launcher's machine has a worker and the server, and one more worker is on another host. In
`round`, that host's card is limited to the rate, and it connects directly, through `cluster.listen`, or
through ssh's tunnel. A firewall drops all that a path does not need.
"""

import argparse
import contextlib
import functools
import os
import statistics
import time
from itertools import pairwise

from benchmarks.jobs import SyntheticRun, first_times, hardware, shaped
from tests.deploy.node.nodes import Node
from tests.harness import ENDLESS, wait_until

PORT = 7000
PATIENCE = 600
JOIN_STEP_SECONDS = 0.2


@contextlib.contextmanager
def job(folder, network, values, cluster, **options):
    switch = network.switch
    run = SyntheticRun(folder, values, ENDLESS, cluster, prefix=switch.prefix, **options)
    run.status = functools.partial(switch.call, run.status)
    with run:
        yield run


def guest(run, host, name):
    words = ["worker", "--run", run.out, "--name", name, "--threads", 1]
    return Node(words, run.folder, {"TMPDIR": str(run.folder)}, prefix=host.prefix)


def turns(folder, name, count):
    """Waits until the named worker has had a share in `count` steps, and returns when each began."""

    def enough():
        time.sleep(0.2)
        lines = [
            line for path in folder.glob(f"{name}-*.times") for line in path.read_text().split("\n")[:-1]
        ]
        times = [float(when) for when, _, share in map(str.split, lines) if int(share)]
        return len(times) >= count and times

    return wait_until(enough, f"{count} steps of {name}", PATIENCE)


def joining(values):
    """Prints three joins. The first also fills the caches."""
    with shaped(2, None, 0, sshd=False) as (folder, network):
        router, outsider = network.hosts
        network.behind_nat(outsider, router)
        network.switch.admit_only(PORT)
        cluster, pace = {"listen": f"{network.switch.address}:{PORT}"}, ["--step-seconds", JOIN_STEP_SECONDS]
        with job(folder, network, values, cluster, script_args=pace) as run:
            for name in ("first", "second", "third"):
                run.until_steps(10)
                began = time.time()
                with guest(run, outsider, name) as node:
                    own = turns(folder, name, 10)
                    times = sorted(when for when in first_times(folder).values() if began < when <= own[-1])
                    node.process.terminate()
                    node.wait()
                step = statistics.median(b - a for a, b in pairwise(own))
                pause = max(b - a for a, b in pairwise(times)) - step
                print(
                    f"{name} join: its first step after {own[0] - began:.1f} s; the others paused for "
                    f"{pause:.2f} s, and a step takes {step:.2f} s"
                )


def round_seconds(path, values, steps, rate):
    with shaped(1, rate, 0) as (folder, network), contextlib.ExitStack() as stack:
        host, cluster = network.hosts[0], {"balance": "off"}
        if path == "port":
            network.switch.admit_only(PORT)
            cluster["listen"] = f"{network.switch.address}:{PORT}"
            run = stack.enter_context(job(folder, network, values, cluster))
            run.until_steps(1)
            stack.enter_context(guest(run, host, "worker-1"))
        else:
            if path == "tunnel":
                network.switch.admit_only()
            hosts = ("--hosts", network.hosts_file("localhost", "host1 servers=0"), "--ssh", network.ssh)
            run = stack.enter_context(job(folder, network, values, cluster, launch_args=hosts))
        times = turns(folder, "worker-1", steps + 3)[2:]
        assert ("gets a tunnel" in run.output) == (path == "tunnel"), run.output
        return statistics.median(b - a for a, b in pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="join|round")
    parser.add_argument("--values", type=int, default=1_250_000)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", default="100mbit")
    options = parser.parse_args()
    if not (parts := set(options.parts) or {"join", "round"}) <= {"join", "round"}:
        parser.error("the parts are join and round")
    print(f"{hardware()}, load {os.getloadavg()[0]:.1f}; a model of {4 * options.values / 1e6:g} MB")
    if "join" in parts:
        joining(options.values)
    if "round" in parts:
        direct = None
        for path in ("direct", "port", "tunnel"):
            seconds = round_seconds(path, options.values, options.steps, options.rate)
            direct = direct or seconds
            print(f"{path:7} {seconds * 1e3:6.0f} ms a round at {options.rate}, {seconds / direct:.2f}x")


if __name__ == "__main__":
    main()
