"""Scripts under ps-launch and under plain `python`, against one plain PyTorch process."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import Process
from tests.worker.torch.plain import assert_same, train_plainly
from tests.worker.torch.recipes import RECIPES

SCRIPT = Path(__file__).with_name("train.py")
TEAM = {"cluster__workers": 3, "cluster__servers": 2}
PAIR = {"cluster__workers": 2, "cluster__servers": 2}
SERVED = {"cluster__workers": 1, "cluster__servers": 2}
PAIR_SERVED = PAIR | {"cluster__update": "servers"}
ALONE = {"cluster__workers": 1, "cluster__servers": 0}
PATIENCE = 500
"""With a cold cache, inductor compiles for minutes on shared cores."""


def cases(*quick):
    pairs = [(name, site) for name in RECIPES for site in ("servers", "workers")]
    return [pair if pair in quick else pytest.param(*pair, marks=pytest.mark.slow) for pair in pairs]


def check(run, name, device, tmp_path):
    """The export, the workers' own models, `job.save` and the loss curve."""
    recipe = RECIPES[name]
    net, losses = train_plainly(recipe, device)
    exported = load_file(run.out / "model.safetensors")
    assert_same(exported, net, recipe)
    copies = list(tmp_path.glob(f"worker-*-{recipe.steps}.safetensors"))
    assert copies
    for path in (*copies, tmp_path / "saved.safetensors"):
        torch.testing.assert_close(load_file(path), exported, rtol=0, atol=0)
    points = [json.loads(line) for line in (run.out / "metrics.jsonl").read_text().splitlines()]
    assert points[-1]["step"] == recipe.steps
    assert points[-1]["loss"] == pytest.approx(losses[recipe.steps], abs=10 * recipe.tolerance)
    assert (tmp_path / f"worker-0-began-0-on-{device}").exists()
    return losses


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "site"), cases(("sgd", "servers")))
def test_a_killed_worker_a_killed_server_a_late_joiner_and_a_resume(
    name, site, device, launch, script_job, tmp_path
):
    recipe = RECIPES[name]
    worker, server, joiner, stop = (recipe.steps - left for left in (36, 28, 22, 12))
    faults = ["--kill-worker", worker, "--kill-server", server, "--await-all", joiner, "--stop", stop]
    cluster = {"replicas": 2, "update": site, "transport": "tcp" if name in ("adamw", "adagrad") else "auto"}
    job = script_job(SCRIPT, [name, "--folder", tmp_path, *faults], device, cluster=cluster)
    first = launch(job, out=tmp_path / "run", **TEAM).wait(seconds=PATIENCE)
    assert first.result["steps"] == stop
    assert {event["member"] for event in first.events("left")} == {"worker-1", "server-0"}
    assert {event["source"] for event in first.events("view")} | {site} == {"start", "servers", site}
    began = sorted(int(path.name.split("-")[3]) for path in tmp_path.glob("worker-1-began-*"))
    assert worker <= began[-1] < stop
    run = launch(job, "--resume", out=first.out, **TEAM).wait(seconds=PATIENCE)
    assert (tmp_path / f"worker-0-began-{stop}-on-{device}").exists()
    losses = check(run, name, device, tmp_path)
    skipped = {event["step"]: event["workers"] for event in run.events("skipped")}
    assert skipped == {step: ["worker-0"] for step in range(recipe.steps) if step + 1 not in losses}
    assert bool(skipped) == (recipe.scaler or recipe.poisoned is not None)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("adam", ALONE, PAIR_SERVED),
        ("adagrad", SERVED, ALONE),
        pytest.param("rmsprop", SERVED, ALONE, marks=pytest.mark.slow),
        pytest.param(
            "adadelta", ALONE, {"cluster__workers": 4, "cluster__servers": 2}, marks=pytest.mark.slow
        ),
        pytest.param("bf16", ALONE, PAIR, marks=pytest.mark.slow),
        pytest.param("sgd", PAIR_SERVED, TEAM, marks=pytest.mark.slow),
        pytest.param("adagrad", TEAM, PAIR_SERVED, marks=pytest.mark.slow),
        pytest.param("adam", ALONE | {"cluster__update": "servers"}, PAIR, marks=pytest.mark.slow),
        pytest.param("adamw", TEAM, ALONE, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_passes_between_the_servers_and_the_workers_optimisers(
    name, before, after, device, launch, script_job, tmp_path
):
    stop = RECIPES[name].steps - 27
    job = script_job(SCRIPT, [name, "--folder", tmp_path, "--stop", stop], device)
    first = launch(job, out=tmp_path / "run", **before).wait()
    assert first.result["steps"] == stop
    check(launch(job, "--resume", out=first.out, **after).wait(), name, device, tmp_path)


def test_a_lone_worker_skips_a_step_that_is_not_finite(launch, script_job, tmp_path):
    run = launch(script_job(SCRIPT, ["sgd", "--folder", tmp_path])).wait()
    check(run, "sgd", "cpu", tmp_path)
    assert [event["step"] for event in run.events("skipped")] == [RECIPES["sgd"].poisoned]


def test_plain_python_trains_alone(device, started, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    started.append(Process([sys.executable, SCRIPT, "adamw", "--folder", tmp_path], tmp_path, env))
    started[0].wait()
    recipe = RECIPES["adamw"]
    assert_same(load_file(tmp_path / "saved.safetensors"), train_plainly(recipe, device)[0], recipe)
