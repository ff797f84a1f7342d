"""What a script writes on other hosts comes back to the run, or stays where it is."""

import os
import re
import signal

import pytest

from tests.harness import ENDLESS, wait_until

SCRIPT = """
import os, pathlib, sys
import numpy as np
import pscluster
import helper
from pscluster.worker.script.participant import participant

me, steps = participant().session.me, int(sys.argv[1])
pathlib.Path("log.txt").write_text(f"{me.host} {steps}")
w, client = np.zeros(4, np.float32), pscluster.Client()
client.register({"w": w}, samples=60, batch=6, steps=steps)
while client.pull():
    client.push({"w": w})
if client.is_chief:
    os.makedirs("deep/er")
    pathlib.Path("deep/er/final.bin").write_bytes(bytes(range(256)) * 4000)
    pathlib.Path(os.fsdecode(b"caf\\xe9")).touch(0o755)
    pathlib.Path("../beside.txt").write_text("beside")
    os.symlink("deep/er/final.bin", "latest")
    with open("notes.json", "a") as file:
        file.write(" and more")
"""


def project(network, steps):
    folder = network.private / "project"
    folder.mkdir(exist_ok=True)
    for name, text in {"train.py": SCRIPT, "helper.py": "", "notes.json": "sent"}.items():
        (folder / name).write_text(text)
    (folder / "job.yaml").write_text(f"script: train.py\nargs: [{steps}]\ncluster: {{gpus: none}}\n")
    return folder / "job.yaml"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_come_back_with_the_chiefs_at_the_top_and_a_resume_replaces_none(network, launch_on):
    run = launch_on(["host1", "host2"], project(network, 5)).wait()
    outputs, large = run.out / "outputs", bytes(range(256)) * 4000
    expected = {"log.txt": b"host1 5", "host2/log.txt": b"host2 5", "notes.json": b"sent and more"}
    expected |= {"deep/er/final.bin": large, "latest": large, os.fsdecode(b"caf\xe9"): b""}
    expected["parent/beside.txt"] = b"beside"
    assert files_in(outputs) == expected
    assert (outputs / "latest").is_symlink() and os.access(outputs / os.fsdecode(b"caf\xe9"), os.X_OK)
    network.assert_clean()

    launch_on(["host1"], project(network, 9), "--resume", out=run.out).wait()
    assert files_in(outputs) == expected | {"log.txt": b"host1 9", "log.txt.old": b"host1 5"}
    network.assert_clean()


@pytest.mark.slow
def test_a_lost_supervisors_files_come_back_and_an_unreachable_hosts_stay(network, launch_on):
    one, two, _ = network.hosts
    run = launch_on(["host1 servers=0", "host2 servers=0", "host3 workers=0"], project(network, ENDLESS))
    run.until_steps()
    agents = [
        p
        for p in one.processes()
        if "pscluster.deploy.supervise.agent" in p.cmdline() and p.name() != "ps-worker"
    ]
    agents[0].kill()
    wait_until(lambda: run.events("restarted"), "host1's new worker")
    network.isolate(two)
    run.until(lambda status: [w["host"] for w in status["workers"] if w["share"]] == ["host1"])
    run.until_steps()
    run.process.send_signal(signal.SIGINT)
    run.wait(130)
    assert files_in(run.out / "outputs").keys() == {"log.txt", "host1-earlier-1/log.txt"}

    place = re.search(r"wrote on host2 was not all brought back .* it stays there in (.*)", run.output)[1]
    for process in two.processes():
        if "pscluster.deploy.supervise.agent" in process.cmdline():
            process.kill()
    wait_until(
        lambda: two.shell(f"find {place} -type f ! -name '*.pyc'").split() == [f"{place}/log.txt"], "tidying"
    )
    network.heal()
    launch_on(["host2"], "digits", train__steps=1).wait()
    assert two.shell(f"cat {place}/log.txt") == f"host2 {ENDLESS}"
