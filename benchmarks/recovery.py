"""Seconds from a fault to the next finished step, beside torchrun and torchft. Needs root.

python -m benchmarks.recovery [servers] [silent[=TRIALS]] [workers[=VALUES]] [launcher] [peers]

`servers` and `workers` say where pscluster's optimiser runs.
"""

import functools
import importlib.util
import os
import random
import signal
import statistics
import sys
import time
from itertools import pairwise

from safetensors.numpy import load_file

from benchmarks.adapters import in_one_process
from benchmarks.jobs import ADAPTERS, HERE, LORA_VALUES, first_times, hardware, on_hosts, peer, torchrun
from tests.faults.audit import hit, until_whole
from tests.harness import Process, command, wait_until

VALUES, WORKERS, STEP_SECONDS, BATCH = 1_000_000, 3, 0.05, 60
SAMPLE = ("--sample-seconds", STEP_SECONDS * WORKERS / BATCH)
"""A step of ours takes longer when a worker is missing, since the others take over its samples."""
OUTAGE_SECONDS = 5.0
"""This is longer than a session. Repeated shorter outages teach a job to wait for the member instead."""


def pause_after(folder, fault):
    """A step under way may end without the victim, so this takes the longer of the next two gaps."""
    time.sleep(1 + random.random() * STEP_SECONDS)
    began = time.time()
    fault()

    def since():
        return sorted(when for when in first_times(folder).values() if when > began)

    times = wait_until(lambda: time.sleep(0.3) or (len(since()) >= 2 and [began, *since()[:2]]), "steps", 180)
    return max(pairwise(times), key=lambda gap: gap[1] - gap[0])[1] - began


def show(label, seconds):
    print(
        f"{label:36} median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s of {len(seconds)}"
    )


def trial(run, fault, cure=lambda _: None, lasts=0.0):
    status, fired = until_whole(run, WORKERS, WORKERS), []
    seconds = pause_after(run.folder, lambda: fired.append(fault(status)))
    time.sleep(max(0.0, lasts - seconds))
    cure(fired[0])
    until_whole(run, WORKERS, WORKERS, status["view"])
    return seconds


def servers():
    with on_hosts(WORKERS, VALUES, script_args=SAMPLE, batch=BATCH) as (_, run):
        for name in ("worker-1", "server-1", "coordinator"):
            kill = functools.partial(hit, name=name, number=signal.SIGKILL)
            show(f"pscluster, kill -9 of {name}", [trial(run, kill) for _ in range(7)])
        throughput(run)


def silent(trials="3"):
    """The faults that close no connection."""
    with on_hosts(WORKERS, VALUES, script_args=SAMPLE, batch=BATCH) as (network, run):
        host, faults = network.hosts[1], {}
        for name in ("worker-1", "server-1"):
            freeze = functools.partial(hit, name=name, number=signal.SIGSTOP)
            faults[f"SIGSTOP of {name}"] = freeze, lambda pid: os.kill(pid, signal.SIGCONT)
        faults["a host is cut off"] = lambda _: network.isolate(host), lambda _: network.heal()
        faults["a host is frozen"] = (
            lambda _: host.signal(signal.SIGSTOP),
            lambda _: host.signal(signal.SIGCONT),
        )
        for label, (fault, cure) in faults.items():
            show(f"pscluster, {label}", [trial(run, fault, cure, OUTAGE_SECONDS) for _ in range(int(trials))])


def workers(*sizes):
    for values in map(int, sizes or (VALUES, LORA_VALUES)):
        print(f"update: workers, with {values:,} values")
        options = {"script": ADAPTERS, "script_args": SAMPLE, "batch": BATCH}
        with on_hosts(WORKERS, values, {"update": "workers", "threads": 1}, **options) as (_, run):
            until_whole(run, WORKERS, WORKERS, copies=1)
            run.until_steps(20)
            print(f"an undisturbed step takes {run.median_step():.2f} s")
            for victim in ("a worker", "the chief", "a server"):
                pauses, returns = zip(*(kill_and_return(run, victim) for _ in range(5)), strict=True)
                show(f"kill -9 of {victim}", pauses)
                show("  the longest step as it returns", returns)
            redone = max(view["redone"] for view in run.events("view"))
            steps, weights = run.interrupt()
        expected = in_one_process(values, BATCH, steps)
        worst = max(abs(weights[name] - own).max() for name, own in expected.items())
        print(f"after {steps} steps, the weights are within {worst:.1e} of one process's; ", end="")
        print(f"the most steps that one view change gave up: {redone}")


def launcher(trials="3"):
    """The launcher's machine loses power: once as a mere launcher, and once with a worker and a server."""
    apart, among = ("host1", "host2", "host3"), ("localhost", "host2", "host3")
    for label, lines in (("the launcher's machine", apart), ("the same, if it trains", among)):
        pauses, errors = zip(*(power_cut(lines) for _ in range(int(trials))), strict=True)
        show(f"power cut of {label}", pauses)
        print(f"  the weights that came home are within {max(errors):.1e} of one process's")


def power_cut(lines):
    """Returns the longest step until the standby leads, and how far the fetched weights are off."""
    options = {"script": ADAPTERS, "script_args": SAMPLE, "batch": BATCH, "lines": lines}
    with on_hosts(WORKERS, VALUES, {"update": "workers", "threads": 1}, **options) as (network, run):
        until_whole(run, WORKERS, WORKERS, copies=1)
        wait_until(lambda: run.events("standby"), "the standby")
        network.isolate(network.switch)
        began = time.time()
        assert run.process.pid in network.switch.kill()
        leads = "host*/home/.local/state/pscluster/*/status_url"
        wait_until(lambda: any(network.folder.glob(leads)), "the standby to lead")
        led = time.time()

        def since():
            return sorted(when for when in first_times(run.folder).values() if when > began)

        wait_until(lambda: time.sleep(0.3) or sum(when > led for when in since()) > 20, "steps", 180)
        pause = max(later - earlier for earlier, later in pairwise([began, *since()]))
        network.heal()
        Process([*network.switch.prefix, *command("launch"), "--stop", run.out], run.folder).wait()
        steps = run.result["steps"]
        weights = load_file(run.out / "checkpoints" / f"step-{steps:08d}" / "model.safetensors")
    expected = in_one_process(VALUES, BATCH, steps)
    return pause, max(abs(weights[name] - own).max() for name, own in expected.items())


def kill_and_return(run, victim):
    """Returns the pause after the kill, and the longest step from then until the victim is at work again."""
    status = until_whole(run, WORKERS, WORKERS, copies=1)
    chief = run.events("view")[-1]["chief"]
    other = next(own["id"] for own in status["workers"] if own["id"] != chief)
    name, killed = {"a worker": other, "the chief": chief, "a server": "server-1"}[victim], []
    pause = pause_after(run.folder, lambda: (killed.append(time.time()), hit(status, name, signal.SIGKILL)))
    until_whole(run, WORKERS, WORKERS, status["view"], copies=1)
    times = sorted(when for when in run.step_times().values() if when > killed[0] + pause - 1e-3)
    return pause, max(later - earlier for earlier, later in pairwise(times))


def throughput(run):
    def steps_in_a_minute(victims):
        began = time.time()
        for index, victim in enumerate(victims, 1):
            if victim:
                hit(run.status(), victim, signal.SIGKILL)
            time.sleep(began + 15 * index - time.time())
        return sum(began < when <= began + 60 for when in run.step_times().values())

    calm, rough = (
        steps_in_a_minute([None] * 4),
        steps_in_a_minute(["worker-0", "server-0", "worker-2", "server-2"]),
    )
    print(f"pscluster, a kill every 15 s: {rough} steps a minute against {calm}, {rough / calm:.1%}")


def theirs(label, start):
    for fault, number in (("kill -9", signal.SIGKILL), ("SIGSTOP", signal.SIGSTOP)):
        seconds = []
        for _ in range(3):
            with start() as (folder, process):

                def all_at_work(folder=folder):
                    return (
                        sum(path.read_text().count("\n") > 10 for path in folder.glob("*.times")) >= WORKERS
                    )

                wait_until(all_at_work, lambda process=process: process.output[-3000:])
                (victim,) = (int(path.stem.split("-")[2]) for path in folder.glob("worker-1-*.times"))
                seconds.append(pause_after(folder, lambda pid=victim, number=number: os.kill(pid, number)))
        show(f"{label}, {fault} of a worker", seconds)


def peers():
    theirs("torchft", lambda: peer(HERE / "peers/torchft_steps.py", "{}", VALUES, STEP_SECONDS, WORKERS))
    theirs("torchrun", lambda: torchrun(VALUES, [STEP_SECONDS] * WORKERS))


if __name__ == "__main__":
    parts = sys.argv[1:] or ("servers", "silent", "workers", "launcher", "peers")
    if "peers" in parts and not importlib.util.find_spec("torchft"):
        raise SystemExit("first: pip install torchft-nightly opentelemetry-sdk==1.39.0")
    print(
        f"{hardware()}; {WORKERS} workers, {VALUES:,} values, {STEP_SECONDS * 1e3:.0f} ms of compute a step"
    )
    for part in parts:
        name, *arguments = part.split("=")
        globals()[name](*arguments)
