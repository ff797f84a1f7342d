"""Scripts for Accelerate, against the same script with Accelerate's own class in one process."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import Process
from tests.worker.torch.compare import PATIENCE, gap
from tests.worker.torch.conftest import FAULTS
from tests.worker.torch.restless import assert_walked, make_restless

pytest.importorskip("accelerate")
pytestmark = pytest.mark.timeout(PATIENCE)
slow = pytest.mark.slow

SCRIPT = Path(__file__).with_name("accelerate_script.py")
LOOPS = SCRIPT.with_name("accelerate_loops.py")
THREE = {"workers": 3, "servers": 1, "start_timeout": PATIENCE}


@pytest.fixture(autouse=True)
def preload(monkeypatch):
    monkeypatch.setenv("PSCLUSTER_TEST_PRELOAD", "accelerate")


def tensors_of(path):
    return torch.load(path, "cpu") if path.suffix == ".pt" else load_file(path)


def outcome(folder):
    return SimpleNamespace(
        weights=load_file(folder / "final" / "model.safetensors")
        | {"average": torch.load(folder / "average.pt", "cpu")},
        log=[json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()],
        saved={
            str(path.relative_to(folder)): tensors_of(path)
            for path in (*folder.glob("**/model.safetensors"), *folder.glob("epoch_*.pt"))
        },
    )


@pytest.fixture
def plain(device, tmp_path, started):
    """`plain(options)` starts the script in one process, and returns a function that gives its outcome."""

    def start(options, name="plain", stock="1"):
        (folder := tmp_path / name).mkdir()
        environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
        process = Process(
            [sys.executable, SCRIPT, json.dumps(options)], folder, environment | {"PLAIN": stock}
        )
        started.append(process)
        return lambda: process.wait(seconds=PATIENCE) and outcome(folder)

    return start


@pytest.fixture
def arguments(tmp_path):
    """`arguments(options)` are those of a job's script, which writes into the folder `job`."""
    (tmp_path / "job").mkdir()
    return lambda options: [json.dumps(options | {"folder": str(tmp_path / "job")})]


def assert_same(found, expected, tolerance=1e-5):
    assert gap(found.weights, expected.weights) < tolerance
    assert found.saved.keys() == expected.saved.keys()
    assert max(gap(found.saved[name], own) for name, own in expected.saved.items()) < tolerance
    for own, other in zip(found.log, expected.log, strict=True):
        assert own == pytest.approx(other, rel=tolerance, abs=tolerance, nan_ok=True)


@pytest.mark.parametrize(
    ("options", "kill", "interrupt"),
    [
        pytest.param({}, 2, 10, id="accumulate"),
        pytest.param({"style": "by_hand", "overlap": True}, 14, 30, id="by_hand", marks=slow),
        pytest.param({"stream": True, "optimizers": 2, "overlap": True}, 5, 11, id="stream", marks=slow),
        pytest.param({"accumulate": 1, "most_steps": 40}, 11, 26, id="single", marks=slow),
    ],
)
def test_one_process_through_faults(disturbed, plain, arguments, tmp_path, options, kill, interrupt):
    expected = plain(options)
    run = disturbed(SCRIPT, arguments(options), kill, interrupt)
    found, expected = outcome(tmp_path / "job"), expected()
    # The resumed script evaluates its untrained model again, as it would have in one process.
    found.log = [own for number, own in enumerate(found.log) if own["at"] or not number]
    assert_same(found, expected)
    assert gap(load_file(run.out / "model.safetensors"), expected.saved["final/model.safetensors"]) < 1e-5
    assert "eval_loss" in (run.out / "metrics.jsonl").read_text()


@slow
@pytest.mark.parametrize(
    ("options", "cluster"),
    [
        pytest.param({}, {}, id="lone"),
        pytest.param({"style": "by_hand"}, {}, id="lone_by_hand"),
        pytest.param({"span_epochs": True, "reload": True}, THREE, id="steps_span_epochs"),
        pytest.param({"batch": 2, "epochs": 1, "overlap": True}, THREE, id="fewer_samples_than_workers"),
    ],
)
def test_one_process(device, plain, arguments, script_job, launch, tmp_path, options, cluster):
    expected = plain(options)
    launch(script_job(SCRIPT, arguments(options), device, cluster=cluster)).wait(seconds=PATIENCE)
    assert_same(outcome(tmp_path / "job"), expected())


@slow
def test_plain_python_is_unchanged(plain):
    assert_same(plain({}, "ours", stock="")(), plain({})(), tolerance=1e-9)


@slow
def test_a_checkpoint_of_one_process_goes_on_in_a_job(device, plain, arguments, script_job, launch, tmp_path):
    plain({}, "first")()
    options = {"resume": str(tmp_path / "first" / "checkpoints" / "checkpoint_0")}
    expected = plain(options)
    launch(script_job(SCRIPT, arguments(options), device, cluster=THREE)).wait(seconds=PATIENCE)
    assert_same(outcome(tmp_path / "job"), expected())


@slow
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(device, plain, arguments, script_job, launch, tmp_path, precision, workers):
    options = {"precision": precision, "scale": 2.0**40, "backoff": 2.0**-30}
    expected, cluster = plain(options), THREE if workers > 1 else {}
    launch(script_job(SCRIPT, arguments(options), device, cluster=cluster)).wait(seconds=PATIENCE)
    found, expected = outcome(tmp_path / "job"), expected()
    skipped = [own["at"] for own in found.log if own.get("skipped")]
    assert skipped == ([1] if precision == "fp16" else [])
    for own in (*found.log, *expected.log):
        own["norm"] = 0 if own.get("skipped") else own.get("norm", 0)
    assert_same(found, expected, tolerance=1e-2)


@slow
@pytest.mark.parametrize("workers", [1, 3])
def test_servers_clip_and_schedule(device, plain, arguments, script_job, launch, tmp_path, workers):
    expected, cluster = plain({}), THREE | {"workers": workers, "update": "servers"}
    launch(script_job(SCRIPT, arguments({}), device, cluster=cluster)).wait(seconds=PATIENCE)
    found, expected = outcome(tmp_path / "job"), expected()
    for own in (*found.log, *expected.log):  # There a worker has only its own part's figures.
        own.update(loss=0, total=0, norm=0)
    assert_same(found, expected)


@slow
@pytest.mark.parametrize(
    ("sync", "workers", "tolerance"),
    [
        ({"mode": "async"}, 1, 1e-5),
        ({"mode": "async"}, 2, 0.2),
        ({"mode": "local", "period": 2}, 2, 0.2),
        ({"mode": "local", "overlap": True, "period": 2, "outer": "average"}, 2, 0.2),
        ({"codec": "bf16"}, 2, 1e-2),
    ],
)
def test_modes(device, plain, arguments, script_job, launch, sync, workers, tolerance):
    options = {"own_order": True}  # These modes draw the orders ahead, so no evaluation can move them.
    expected, cluster = plain(options), THREE | {"workers": workers}
    if workers > 1 and "mode" in sync and "overlap" not in sync:
        options["epochs"] = 5  # The fifth has no batch for anybody.
    job = script_job(SCRIPT, arguments(options), device, cluster=cluster, sync=sync, train={"steps": 14})
    run = launch(job).wait(seconds=PATIENCE)
    assert run.result["steps"] == 14
    found, expected = load_file(run.out / "model.safetensors"), expected().saved
    assert gap(found, expected["final/model.safetensors"]) < tolerance
    assert gap(found, expected["checkpoints/checkpoint_0/model.safetensors"]) > 0.05


@pytest.mark.slow
def test_it_goes_on_through_autos_changes(plain, arguments, script_job, launch, tmp_path, monkeypatch):
    options = {"epochs": 14}  # From step 14 on, each epoch ends with a `break`.
    expected = plain(options)
    make_restless(tmp_path, monkeypatch)
    job = script_job(SCRIPT, arguments(options), cluster=THREE | {"workers": 2}, sync={"mode": "auto"})
    assert_walked(run := launch(job).wait(seconds=PATIENCE))
    found, expected = load_file(run.out / "model.safetensors"), expected().saved
    final = expected["final/model.safetensors"]
    assert gap(found, final) < gap(expected["checkpoints/checkpoint_0/model.safetensors"], final) / 2


def gap_of_loop(name, folder, device):
    (folder / "plain").mkdir()
    environment = {"PLAIN": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    with Process([sys.executable, LOOPS, name, folder / "plain"], folder, environment) as process:
        process.wait(seconds=PATIENCE)
    return gap(tensors_of(folder / "weights.pt"), tensors_of(folder / "plain" / "weights.pt"))


@slow
@pytest.mark.parametrize("name", ["endless", "picky", "pretrained", "best_in_memory"])
def test_other_loops_through_faults(device, disturbed, tmp_path, monkeypatch, name):
    if name == "pretrained":
        pytest.importorskip("peft")
        monkeypatch.setenv("PSCLUSTER_TEST_PRELOAD", "accelerate peft")
    run = disturbed(LOOPS, [name, tmp_path], 7, 19)
    assert gap_of_loop(name, tmp_path, device) < 1e-5
    saved = [path.relative_to(tmp_path / "plain") for path in tmp_path.glob("plain/**/*.safetensors")]
    assert len(saved) == {"picky": 5, "pretrained": 4}.get(name, 0)
    for path in saved:
        assert gap(load_file(tmp_path / path), load_file(tmp_path / "plain" / path)) < 1e-5
    if name == "pretrained":
        assert all("lora" in key for key in load_file(run.out / "model.safetensors"))


@slow
def test_optimisers_take_turns_through_a_kill_and_a_late_joiner(device, script_job, launch, tmp_path):
    job = script_job(FAULTS, [tmp_path, 7, 25, LOOPS, "gan", tmp_path], device, cluster=THREE)
    run = launch(job, out=tmp_path / "run").wait(seconds=PATIENCE)
    assert [event["member"] for event in run.events("left")] == ["worker-0"]
    assert (tmp_path / "wait.fired").exists() and run.result["steps"] >= 36  # A turn may be taken back.
    assert gap_of_loop("gan", tmp_path, device) < 1e-5


@slow
@pytest.mark.parametrize(
    ("name", "steps", "restart"),
    [
        ("void_at_the_end", 4, "a step that must be done again"),
        ("lost_save", 24, "SIGKILL"),
        ("own_log", 24, "became the chief without"),
        ("own_folders", 24, "it asked to leave"),
    ],
)
def test_faults_at_the_worst_moment(device, script_job, launch, tmp_path, name, steps, restart):
    run = launch(script_job(LOOPS, [name, tmp_path], device, cluster=THREE)).wait(seconds=PATIENCE)
    assert restart in run.output + json.dumps(run.events())
    assert run.result["steps"] == steps
    assert gap_of_loop(name, tmp_path, device) < 1e-5
