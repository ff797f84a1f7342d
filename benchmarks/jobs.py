"""Starts jobs through `ps-launch` and their peers, and reads when its steps happened."""

import contextlib
import functools
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from itertools import pairwise
from pathlib import Path

import yaml

from tests.harness import ENDLESS, Process, Run, wait_until
from tests.testbed.network import Network

RESNET_VALUES, LORA_VALUES = 25_557_032, 11_272_192
HERE = Path(__file__).parent
SYNTHETIC, ADAPTERS = ("synthetic.py",), ("adapters_worker.py", "adapters.py")
"""The scripts that a `SyntheticRun` can have, each followed by the files that it imports."""


def hardware():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else platform.machine()}"


def gpu_name():
    argv = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(argv, capture_output=True, text=True).stdout.partition("\n")[0]


def show_step(label, seconds, remark=""):
    print(f"  {label:44} {seconds * 1e3:6.1f} ms  {remark}", flush=True)


def run_parts(parts, measure):
    """Calls `measure` for each part, and exits with an error at the end if any has failed."""
    sys.stdout.reconfigure(line_buffering=True)
    failed = []
    for part in parts:
        began = time.time()
        try:
            measure(part)
        except Exception:  # The other parts are still worth their time on the GPU.
            traceback.print_exc()
            failed.append(part)
        print(f"  (measured in {time.time() - began:.0f} s)")
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


def measured(output):
    """Returns the figures that a script has printed as JSON, after the word "measured"."""
    return json.loads(output.partition("measured ")[2].splitlines()[0])


def ddp_on_one_device(workers, module, *arguments):
    argv = [sys.executable, "-m", "benchmarks.peers.ddp_one_device", str(workers), module, *arguments]
    return measured(subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout)


@contextlib.contextmanager
def script_run(script, arguments, *launch_args, **sections):
    """Launches one of the benchmarks' scripts on this host. `{}` in `arguments` is the folder of the job."""
    with tempfile.TemporaryDirectory() as name:
        job = {"script": str(HERE / script), "args": [name if word == "{}" else word for word in arguments]}
        Path(name, "job.yaml").write_text(yaml.safe_dump(job | sections))
        with Run(Path(name, "job.yaml"), Path(name, "run"), *launch_args, cwd=name) as run:
            yield run


class SyntheticRun(Run):
    def __init__(
        self,
        folder,
        values,
        steps,
        cluster,
        script_args=(),
        launch_args=(),
        batch=64,
        every=0,
        script=SYNTHETIC,
        **options,
    ):
        self.folder = Path(folder)
        job = {
            "script": script[0],
            "args": ["--values", values, "--times", str(folder), *script_args],
            "train": {"steps": steps, "batch": batch},
            "cluster": {"gpus": "none", **cluster},
            "checkpoint": {"every": every, "keep": 1},
        }
        shutil.copytree(HERE, self.folder / "job", ignore=lambda _, names: set(names) - set(script))
        (self.folder / "job/job.yaml").write_text(yaml.safe_dump(job))
        super().__init__(
            self.folder / "job/job.yaml", self.folder / "run", *launch_args, cwd=folder, **options
        )

    def step_times(self):
        return first_times(self.folder)

    def median_step(self, skip=5):
        return median_step(self.folder, skip)


def first_times(folder):
    """{step: when the first worker had that version}, from the workers' `.times` files."""
    times = {}
    for path in Path(folder).glob("*.times"):
        for line in path.read_text().split("\n")[:-1]:
            when, step = line.split()[:2]
            times[int(step)] = min(float(when), times.get(int(step), float("inf")))
    return times


@contextlib.contextmanager
def synthetic(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        run = SyntheticRun(folder, *arguments, **options)
        try:
            yield run
        finally:
            run.kill()


@contextlib.contextmanager
def shaped(hosts, rate, round_trip, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(Path(folder, "network"), hosts, **options) as network,
    ):
        if rate:
            network.shape(rate)
        if round_trip:
            network.delay(round_trip)
        yield Path(folder), network


@contextlib.contextmanager
def peers_on_hosts(hosts, rate, script, arguments, round_trip=0):
    """Runs `script FOLDER RANK ARGUMENTS...` on each host to its end, and yields the folder."""
    with shaped(hosts, rate, round_trip, sshd=False) as (folder, network):
        path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
        environment = {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": path}
        ranks = [
            Process([*host.prefix, sys.executable, script, folder, rank, *arguments], folder, environment)
            for rank, host in enumerate(network.hosts)
        ]
        wait_until(lambda: time.sleep(1) or any(r.process.poll() is not None for r in ranks), "a peer", 1800)
        for rank in sorted(ranks, key=lambda rank: rank.process.poll() is None):
            rank.wait()
        yield folder


@contextlib.contextmanager
def on_hosts(hosts, values, cluster=(), *, rate=None, round_trip=0, lines=(), **options):
    """An endless synthetic job over ssh on namespace hosts, by default each with a worker and a server."""
    with shaped(hosts, rate, round_trip) as (folder, network):
        arguments = ("--hosts", network.hosts_file(*lines), "--ssh", network.ssh)
        prefix = network.switch.prefix
        run = SyntheticRun(
            folder, values, ENDLESS, dict(cluster), launch_args=arguments, prefix=prefix, **options
        )
        run.status = functools.partial(network.switch.call, run.status)
        try:
            yield network, run
        finally:
            run.kill()


@contextlib.contextmanager
def peer(*command):
    """Runs a peer in a network namespace of its own. `{}` in `command` is its folder, which is yielded."""
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder, "network"), 0, sshd=False) as network:
        words = [folder if word == "{}" else word for word in command]
        process = Process(
            [*network.switch.prefix, sys.executable, *words], folder, {"GLOO_SOCKET_IFNAME": "lo"}
        )
        try:
            yield Path(folder), process
        finally:
            process.kill()


def torchrun(values, seconds):
    """DDP under torchrun, which looks at its workers ten times a second and restarts them."""
    options = [
        "--standalone",
        f"--nproc-per-node={len(seconds)}",
        "--max-restarts=9",
        "--monitor-interval=0.1",
    ]
    options.append("--shutdown-timeout=1")
    return peer("-m", "torch.distributed.run", *options, HERE / "peers/ddp_steps.py", "{}", values, *seconds)


def median_step(folder, skip=5):
    times = sorted(first_times(folder).items())[skip:]
    return statistics.median(later - earlier for (_, earlier), (_, later) in pairwise(times))
