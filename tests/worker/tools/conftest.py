import json
import signal
import sys
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from pscluster.deploy.cli import model as cli
from pscluster.deploy.placement import devices
from tests.harness import small_job
from tests.worker.engine.conftest import gpu  # noqa: F401


class Ran(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ps_model(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in a new folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "usable_cores", lambda: 1)  # Tests run side by side.
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["ps-model", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        ran = Ran(*capsys.readouterr())
        assert ended.value.code == status, ran.err
        return ran

    return run


@pytest.fixture
def samples(shared_data):
    return shared_data.parent / "samples"


class Trained(NamedTuple):
    job: object
    weights: object
    x: np.ndarray
    y: np.ndarray
    logits: np.ndarray


def trained_job(folder, count=101, **sections):
    """`small_job`, tested on its training set, with weights and what NumPy makes of them."""
    job = small_job(folder, count, data={"test": {"inputs": "x.npy", "labels": "y.npy"}}, **sections)
    random = np.random.default_rng(1)
    shapes = {"fc1.weight": (768, 96), "fc1.bias": (768,), "fc2.weight": (4, 768), "fc2.bias": (4,)}
    w = {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(w, folder / "w.safetensors")
    x, y = np.load(folder / "x.npy"), np.load(folder / "y.npy")
    logits = np.tanh(x @ w["fc1.weight"].T + w["fc1.bias"]) @ w["fc2.weight"].T + w["fc2.bias"]
    return Trained(job, folder / "w.safetensors", x, y, logits)


@pytest.fixture
def trained(tmp_path):
    return trained_job(tmp_path)
