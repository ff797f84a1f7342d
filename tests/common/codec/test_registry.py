"""A new codec is one file, `toy.py`, and one line in the registry."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.harness import small_job
from tests.oracle import oracle

THE_LINE = 'CODECS["toy"] = Codec("toy", "toy", ratio=1 / 4, chunk_bytes=1 << 20)'


def test_a_job_trains_with_a_codec_that_is_one_file_and_one_line(launch, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    shutil.copy(Path(__file__).with_name("toy.py"), site)
    imports = "from pscluster.common.codec.registry import CODECS, Codec"
    (site / "sitecustomize.py").write_text(f"{imports}\n{THE_LINE}\n")  # Every process runs this first.
    job = small_job(tmp_path, cluster={"servers": 1, "transport": "tcp"})

    run = launch(job, env={"PYTHONPATH": str(site)}, sync__codec="toy").wait()

    found, exact, start = (weights["fc1.weight"] for weights in (run.weights, oracle(job), oracle(job, 0)))
    assert 1e-5 < np.linalg.norm(found - exact) / np.linalg.norm(exact - start) < 0.01
    status = json.loads((run.out / "status.json").read_text())
    assert status["codec"] == "toy"
    plain_bytes = 4 * sum(tensor.size for tensor in run.weights.values()) * 2 * status["steps"]
    assert status["servers"][0]["bytes_received"] < 0.3 * plain_bytes
