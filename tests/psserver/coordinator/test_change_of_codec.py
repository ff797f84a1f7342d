"""A running job goes on when a view brings another codec."""

import numpy as np

from tests.harness import ENDLESS, small_job
from tests.oracle import oracle

# Nothing in the product decides on a change, so here the coordinator proposes one whenever it can.
SITE = """
from msgspec.structs import replace
from pscluster.psserver.coordinator.proposer import Proposer

def better(self, view, found, model, now):
    codecs = ["none", "bf16", "onebit"]
    sync = replace(view.sync, codec=codecs[(codecs.index(view.sync.codec) + 1) % 3])
    return replace(view, number=view.number + 1, sync=sync), f"the codec is now {sync.codec}"

Proposer.better = better
"""


def test_a_job_changes_its_codec_between_steps(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    job = small_job(tmp_path, train={"steps": ENDLESS}, cluster={"replicas": 2})
    run = launch(job, env={"PYTHONPATH": str(tmp_path)})
    for codec in ("bf16", "onebit", "none"):
        status = run.until(lambda status, codec=codec: status["codec"] == codec, f"the codec {codec}")
    step, weights = run.interrupt()

    found, exact, start = (own["fc1.weight"] for own in (weights, oracle(job, step), oracle(job, 0)))
    assert 1e-4 < np.linalg.norm(found - exact) / np.linalg.norm(exact - start) < 0.2
    assert status["refused"] == 0
    assert run.events("restarted") == []
