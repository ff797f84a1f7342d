"""Real runs of four workers on this host's GPU, which give the held-out loss along the run and at its end."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from benchmarks.slow_links import task
from benchmarks.slow_links.launch import HERE, PATIENCE, kill_at, write_job
from tests.harness import Process, Run


def ours(sync, steps, seed, size, kills):
    """`curve` is of the agreed weights, `own` of the chief's, and `loss` of the run's model.safetensors."""
    batch = task.SIZES[size].batch
    teams = [task.WORKERS, task.WORKERS - 1] if kills else [task.WORKERS]
    shares = {share for workers in teams for share in (batch // workers, -(-batch // workers))}
    arguments = [steps, "--seed", seed, "--size", size, "--shares", *shares]
    cluster = {"workers": task.WORKERS, "servers": task.WORKERS, "balance": "off"}
    cluster["gpus"] = "only" if torch.cuda.is_available() else "none"
    cluster["sum_on_gpus"] = False  # Workers that sum there would leave out a codec in sync mode.
    cluster["start_timeout"] = PATIENCE  # Runs side by side start slowly.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = write_job(folder, arguments, cluster=cluster, sync=yaml.safe_load(sync))
        with Run(job, folder / "run", cwd=folder) as run:
            died = kill_at(run, kills)
            run.wait(seconds=PATIENCE)
        tests = [json.loads(line) for line in (run.out / "metrics.jsonl").read_text().splitlines()]
        curve, own = (
            sorted({test["step"]: test[name] for test in tests if name in test}.items())
            for name in ("held_out", "own")
        )
        final = loss_of(run.out / "model.safetensors", size)
        return {"curve": curve, "own": own, "loss": final, "died": died, "took": run.result["seconds"]}


@torch.no_grad()
def loss_of(path, size):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, (_, held_out) = task.GPT(task.SIZES[size], 0), task.rows(task.SIZES[size])
    model.load_state_dict(load_file(path))
    return model.to(device)(held_out.to(device)).item()


def theirs(method, steps, seed, size):
    with tempfile.TemporaryDirectory() as folder:
        arguments = [folder, "all", method, steps, "--seed", seed, "--size", size]
        with Process(
            [sys.executable, "-m", "benchmarks.slow_links.peer", *arguments], folder, _path()
        ) as peer:
            peer.wait(seconds=PATIENCE)
        return json.loads(Path(folder, "curve").read_text())


def _path():
    return {"PYTHONPATH": ":".join([str(HERE.parents[1]), *sys.path[1:]])}
