"""Ordinary scripts under default settings, through faults, against one plain PyTorch process."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pscluster.torch as ps
from tests.worker.torch import ordinary
from tests.worker.torch.ordinary import CASES, PlainJob

SCRIPT = Path(ordinary.__file__)
FAULTS = {
    "fine_tune": {"kill-chief": 7, "kill-server": 14, "await-all": 22, "interrupt": 35},
    "gan": {"kill-chief": 3, "kill-server": 7, "await-all": 10, "interrupt": 15},
    "noisy": {"kill-chief": 3, "kill-server": 7, "await-all": 10, "interrupt": 15},
    "sums": {"kill-chief": 3, "kill-server": 7, "await-all": 14, "interrupt": 19},
}


@pytest.fixture
def oracle(device, monkeypatch):
    monkeypatch.setattr(ordinary, "DEVICE", device)

    def run(name, join=None):
        _, model, more = CASES[name](join or (ps.join if name == "noisy" else PlainJob))
        return {name: own.cpu().as_subclass(torch.Tensor) for name, own in model.state_dict().items()}, more

    return run


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=1e-5, check_device=False)


@pytest.mark.parametrize("name", ["fine_tune", "gan", "sums"])
def test_plain_python_gives_the_plain_result(name, oracle):
    for found, expected in zip(oracle(name, ps.join), oracle(name), strict=True):
        assert_same(dict(found), expected)


@pytest.mark.parametrize(
    "name", ["fine_tune", "gan", *(pytest.param(n, marks=pytest.mark.slow) for n in ("noisy", "sums"))]
)
def test_a_killed_chief_a_killed_server_a_joiner_and_a_resume_on_fewer_workers(
    name, oracle, device, launch, script_job, tmp_path
):
    faults = [word for option, step in FAULTS[name].items() for word in (f"--{option}", step)]
    job = script_job(SCRIPT, [name, "--folder", tmp_path, *faults], device)
    first = launch(job, out=tmp_path / "run", cluster__workers=3, cluster__servers=1).wait(130, seconds=200)
    assert {event["member"] for event in first.events("left")} == {"worker-0", "server-0"}
    sources = [event["source"] for event in first.events("view")]
    assert "workers" in sources and "checkpoint" not in sources and sources.count("start") == 1
    assert first.events("view")[-1]["chief"] == "worker-1"
    began = sorted(int(path.read_text().split()[0]) for path in tmp_path.glob("passes-*"))
    assert began[2] <= 1 and FAULTS[name]["kill-chief"] <= began[3] < FAULTS[name]["interrupt"]

    earlier = {*tmp_path.glob("passes-*"), *tmp_path.glob("read-*")}
    run = launch(job, "--resume", out=first.out, cluster__workers=1).wait()
    (passes,) = set(tmp_path.glob("passes-*")) - earlier
    assert int(passes.read_text().split()[0]) >= FAULTS[name]["interrupt"], "past work was done again"
    for path in set(tmp_path.glob("read-*")) - earlier:
        assert len(path.read_text()) <= 115 - 50, "the stream was read from its start"
    weights, more = oracle(name)
    assert_same(load_file(run.out / "model.safetensors"), weights)
    assert_same(load_file(tmp_path / "results-chief.safetensors"), more)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_lone_worker_that_is_interrupted_and_then_joined_by_others(
    name, oracle, device, launch, script_job, tmp_path
):
    job = script_job(SCRIPT, [name, "--folder", tmp_path, "--interrupt", 9], device)
    first = launch(job, out=tmp_path / "run", cluster__workers=1).wait(130)
    run = launch(
        job, "--resume", out=first.out, cluster__workers=5, cluster__servers=2, cluster__transport="tcp"
    ).wait(seconds=200)
    weights, more = oracle(name)
    assert_same(load_file(run.out / "model.safetensors"), weights)
    results = list(tmp_path.glob("results-*"))
    assert len(results) == 5
    for path in results:
        assert_same(load_file(path), more)


OVERLAPPED = {"mode": "local", "overlap": True, "period": 4, "staleness": 4}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fine_tune", "gan", "sums"])
def test_one_workers_overlapped_steps_are_the_plain_ones(name, oracle, device, launch, script_job, tmp_path):
    faults = ["--kill-server", FAULTS[name]["kill-server"], "--interrupt", FAULTS[name]["interrupt"]]
    job = script_job(SCRIPT, [name, "--folder", tmp_path, *faults], device, sync=OVERLAPPED)
    first = launch(job, out=tmp_path / "run", cluster__workers=1).wait(130, seconds=200)
    assert [event["member"] for event in first.events("left")] == ["server-0"]
    run = launch(job, "--resume", out=first.out, cluster__workers=1).wait(seconds=200)
    weights, more = oracle(name)
    assert_same(load_file(run.out / "model.safetensors"), weights)
    assert_same(load_file(tmp_path / "results-chief.safetensors"), more)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fine_tune", "gan"])
def test_three_workers_overlapped_steps_stay_near_those(name, oracle, device, launch, script_job, tmp_path):
    steps = {option: step for option, step in FAULTS[name].items() if option != "await-all"}
    faults = [word for option, step in steps.items() for word in (f"--{option}", step)]
    job = script_job(SCRIPT, [name, "--folder", tmp_path, *faults], device, sync=OVERLAPPED)
    first = launch(job, out=tmp_path / "run", cluster__workers=3, cluster__servers=1).wait(130, seconds=200)
    assert {event["member"] for event in first.events("left")} >= {"worker-0", "server-0"}
    assert "checkpoint" not in [event["source"] for event in first.events("view")]
    run = launch(job, "--resume", out=first.out, cluster__workers=2).wait(seconds=200)
    found, (expected, _) = load_file(run.out / "model.safetensors"), oracle(name)
    assert 0 < max(float((found[key] - own).float().abs().mean()) for key, own in expected.items()) < 0.3
