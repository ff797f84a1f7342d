"""Start-up time and the coordinator's load, as a job over ssh grows from 3 to 30 hosts.

    sudo .venv/bin/python -m benchmarks.startup [--hosts 3 10 20 30] [--repeats 3] [--json]

The hosts are namespaces with real sshd, each with a worker and a server, and ZooKeeper is the launcher's
private one. They all share this machine's cores, so the wall time grows with the work of all hosts, which
real ones would do side by side. The CPU seconds show who did that work.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from pscluster.deploy.placement.devices import usable_cores
from pscluster.worker.tools.terminal import table
from tests.testbed import network as testbed
from tests.testbed import zookeeper

PATIENCE = 900
POLL_SECONDS = 0.1
COLUMNS = {
    "hosts": "HOSTS",
    "first_step_seconds": "FIRST STEP (s)",
    "host_cpu_seconds": "CPU s: EACH HOST",
    "launcher_cpu_seconds": "LAUNCHER+SSH+ZK",
    "coordinator_cpu_seconds": "COORDINATOR",
    "coordinator_cores": "THEN: COORDINATOR CORES",
    "coordinator_megabytes": "MB",
    "steps_per_second": "STEPS/s",
}


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """With that of the children that they have waited for."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def hosts_cpu_seconds(network: testbed.Network) -> float:
    return sum(cpu_seconds([psutil.Process(host.sshd.pid), *host.processes()]) for host in network.hosts)


def first_step(run: testbed.NetworkRun) -> dict:
    deadline = time.monotonic() + PATIENCE
    while not ((status := run.status()) and status["step"]):
        if run.process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"the job took no step:\n{run.output}")
        time.sleep(POLL_SECONDS)
    return status


def measure(hosts: int, window: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, testbed.Network(Path(folder, "net"), hosts) as network:
        # Dozens of processes that start on a few cores would miss the default session's pings.
        options = {"cluster__session_timeout": 60, "cluster__start_timeout": PATIENCE, "train__steps": 10**9}
        options |= {"train__test_every": 0, "checkpoint__every": 0}
        idle, began = hosts_cpu_seconds(network), time.monotonic()
        run = network.launch(
            "digits", Path(folder, "run"), "--hosts", network.hosts_file(), cwd=folder, **options
        )
        try:
            status = first_step(run)
            seconds = time.monotonic() - began
            assert len(status["workers"]) == len(status["servers"]) == hosts
            coordinator = psutil.Process(status["coordinator"]["pid"])
            own, on_switch = cpu_seconds([coordinator]), cpu_seconds(network.switch.processes())
            on_hosts = hosts_cpu_seconds(network) - idle
            step, before, began = first_step(run)["step"], cpu_seconds([coordinator]), time.monotonic()
            time.sleep(window)
            steps = first_step(run)["step"] - step
            spent, elapsed = cpu_seconds([coordinator]) - before, time.monotonic() - began
            return {
                "hosts": hosts,
                "first_step_seconds": seconds,
                "host_cpu_seconds": on_hosts / hosts,
                "launcher_cpu_seconds": on_switch - own,
                "coordinator_cpu_seconds": own,
                "coordinator_cores": spent / elapsed,
                "coordinator_megabytes": coordinator.memory_info().rss / 1e6,
                "steps_per_second": steps / elapsed,
            }
        finally:
            run.process.kill()
            run.process.wait()
            deadline = time.monotonic() + 10  # For the private ZooKeeper's keeper to remove its folder.
            while network.switch.processes() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--hosts", type=int, nargs="+", default=[3, 10, 20, 30], choices=range(1, 65), metavar="N"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, choices=range(1, 100), metavar="N", help="gives medians"
    )
    parser.add_argument("--window", type=float, default=5.0, help="seconds of training to take the load over")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if reason := testbed.missing() or zookeeper.missing():
        parser.error(reason)
    load = psutil.getloadavg()[0]
    measure(1, 0.1)  # Fills Numba's cache and the page cache, as any earlier job on a host has.
    rows = []
    for hosts in options.hosts:
        runs = [measure(hosts, options.window) for _ in range(options.repeats)]
        rows.append({key: round(statistics.median(run[key] for run in runs), 3) for key in COLUMNS})
        print(f"{hosts} hosts: {rows[-1]['first_step_seconds']:.1f} s", file=sys.stderr)
    if options.json:
        print(json.dumps({"cores": usable_cores(), "load_before": load, "rows": rows}))
    else:
        print(f"{usable_cores()} cores in all; load {load:.1f} before; medians of {options.repeats}")
        print(table([[*COLUMNS.values()], *([f"{value:.3g}" for value in row.values()] for row in rows)]))


if __name__ == "__main__":
    main()
