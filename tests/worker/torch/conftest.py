import os
from pathlib import Path

import pytest
import yaml

pytest.importorskip("torch")

PRELOAD = Path(__file__).with_name("preload")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def script_job(tmp_path, monkeypatch):
    """`script_job(path or source, args, device, train={...})` writes a job, and returns its path.

    CPU workers are forked with PyTorch imported. With `preload=False` each imports it, as a user's does.
    """

    def write(script, args=(), device="cpu", preload=True, **sections):
        if preload and device == "cpu":
            monkeypatch.setenv("PYTHONPATH", str(PRELOAD), prepend=os.pathsep)
        if isinstance(script, str):
            (tmp_path / "script.py").write_text(script)
            script = tmp_path / "script.py"
        cluster = {"gpus": "none" if device == "cpu" else "only", "balance": "off", "session_timeout": 20}
        sections["cluster"] = cluster | sections.get("cluster", {})
        job = {"script": str(script), "args": [str(word) for word in args], **sections}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return tmp_path / "job.yaml"

    return write
