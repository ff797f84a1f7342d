import os
from pathlib import Path

import pytest
import yaml

from pscluster.common.spec.job import JobSpec
from pscluster.worker.runtime.offline_session import OfflineSession
from pscluster.worker.script.participant import Participant

pytest.importorskip("torch")

PRELOAD = Path(__file__).with_name("preload")
FAULTS = Path(__file__).with_name("example_faults.py")


def write_script_job(folder, script, args=(), device="cpu", **sections):
    """Writes a job for a script's path or source, and returns the job's path."""
    if isinstance(script, str):
        (folder / "script.py").write_text(script)
        script = folder / "script.py"
    cluster = {"gpus": "none" if device == "cpu" else "only", "balance": "off", "session_timeout": 20}
    sections["cluster"] = cluster | sections.get("cluster", {})
    job = {"script": str(script), "args": [str(word) for word in args], **sections}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def job_keys(monkeypatch):
    """After `job_keys(sync={...})`, each `join` begins a job of one worker with those keys."""

    def use(**keys):
        spec = JobSpec.model_validate({"script": "train.py", **keys})
        monkeypatch.setattr(
            "pscluster.worker.torch.join.participant", lambda: Participant(OfflineSession(), spec)
        )

    return use


def preload_torch(monkeypatch):
    """From now on, the test's jobs fork their CPU workers with PyTorch imported."""
    monkeypatch.setenv("PYTHONPATH", str(PRELOAD), prepend=os.pathsep)


@pytest.fixture
def script_job(tmp_path, monkeypatch):
    """`script_job(path or source, args, device, train={...})` writes a job, and returns its path.

    CPU workers are forked with PyTorch imported. With `preload=False` each imports it, as a user's does.
    """

    def write(script, args=(), device="cpu", preload=True, **sections):
        if preload and device == "cpu":
            preload_torch(monkeypatch)
        return write_script_job(tmp_path, script, args, device, **sections)

    return write


@pytest.fixture
def disturbed(device, tmp_path, launch, script_job):
    """`disturbed(script, args, kill, interrupt)` runs a script through faults, and returns the last run.

    The chief of three uneven workers is killed and comes back. The run is then interrupted, and resumed on 2.
    """

    from tests.worker.torch.compare import PATIENCE

    def first_steps(earlier=()):
        files = set(tmp_path.glob("passes-*")) - set(earlier)
        return sorted(int(path.read_text().split()[0]) for path in files)

    def run(script, args, kill, interrupt, has_turns=False, **sections):
        """If optimisers take turns, the run's steps are not its batches, and a batch may be cut short."""
        arguments = [tmp_path, kill, interrupt, script, *args]
        job = script_job(
            FAULTS,
            arguments,
            device,
            cluster={"start_timeout": PATIENCE} | sections.pop("cluster", {}),
            **sections,
        )
        first = launch(job, out=tmp_path / "run", cluster__workers=3).wait(130, PATIENCE)
        assert [event["member"] for event in first.events("left")] == ["worker-0"], first.output
        assert first.events("view")[-1]["chief"] == "worker-1"
        assert "checkpoint" not in [event["source"] for event in first.events("view")]
        *_, third, restarted = began = first_steps()
        assert len(began) == 4 and third <= 1 and kill <= restarted < interrupt
        stopped, earlier = first.result["steps"], list(tmp_path.glob("passes-*"))
        assert has_turns or interrupt <= stopped <= interrupt + 1

        last = launch(job, "--resume", out=first.out, cluster__workers=2).wait(seconds=PATIENCE)
        expected = range(interrupt - 1, interrupt + 2) if has_turns else [stopped]
        assert first_steps(earlier) in [[step, step] for step in expected]
        return last

    return run
