"""A running job goes on when a view brings another codec."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.harness import ENDLESS, small_job
from tests.oracle import oracle

# Here the coordinator proposes another codec whenever it can.
SITE = """
from msgspec.structs import replace
from pscluster.psserver.coordinator.proposer import Proposer

def better(self, view, found, model, now):
    sync = replace(view.sync, codec=codecs[(codecs.index(view.sync.codec) + 1) % len(codecs)])
    return replace(view, number=view.number + 1, sync=sync), f"the codec is now {sync.codec}"

Proposer.better = better
"""


def changing_codecs(folder, codecs):
    """Returns the environment for such a job. Python runs only one such file, so this includes any other."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    others = [own.read_text() for path in paths for own in Path(path).glob("sitecustomize.py")]
    (folder / "sitecustomize.py").write_text("\n".join([*others, f"codecs = {codecs}", SITE]))
    return {"PYTHONPATH": os.pathsep.join([str(folder), *paths])}


def test_a_job_changes_its_codec_between_steps(job_gpus, launch, tmp_path):
    job = small_job(tmp_path, train={"steps": ENDLESS}, cluster={"replicas": 2, "gpus": job_gpus})
    run = launch(job, env=changing_codecs(tmp_path, ["none", "bf16", "onebit"]))
    for codec in ("bf16", "onebit", "none"):
        status = run.until(lambda status, codec=codec: status["codec"] == codec, f"the codec {codec}")
    step, weights = run.interrupt()

    found, exact, start = (own["fc1.weight"] for own in (weights, oracle(job, step), oracle(job, 0)))
    assert 1e-4 < np.linalg.norm(found - exact) / np.linalg.norm(exact - start) < 0.2
    assert status["refused"] == 0
    assert run.events("restarted") == []


CLIENT = """
import time
import numpy as np
import pscluster

w, client = np.zeros(5000, np.float32), pscluster.Client()
client.register({"w": w}, samples=60, batch=6, steps=60, optimizer={"type": "sgd", "lr": 0.05})
while client.pull():
    time.sleep(0.05)
    client.push({"w": w - np.sin(np.arange(5000, dtype=np.float32))})
"""


@pytest.mark.slow
def test_a_client_follows_too(launch, script_job, tmp_path):
    job = script_job(CLIENT, preload=False, cluster={"workers": 2})
    run = launch(job, env=changing_codecs(tmp_path, ["none", "int8", "int4"])).wait()
    assert all(f"the codec is now {codec}" in run.output for codec in ("int8", "int4", "none"))
    assert 1e-6 < np.abs(run.weights["w"] - np.sin(np.arange(5000)) * (1 - 0.95**60)).max() < 0.005
