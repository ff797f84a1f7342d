"""The workers' script: a recipe, with faults that strike at given steps, once in all of a job's runs."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from recipes import RECIPES, Training
from safetensors.torch import save_file

import pscluster.torch as ps
from pscluster.deploy.status.client import fetch_status
from pscluster.worker.script.participant import participant

parser = argparse.ArgumentParser()
parser.add_argument("recipe")
parser.add_argument("--folder", type=Path, required=True)
for option in ("kill-worker", "kill-server", "await-all", "stop"):
    parser.add_argument(f"--{option}", type=int)
options = parser.parse_args()
recipe, me = RECIPES[options.recipe], participant().session.me.name


def due(fault, step):
    marker = options.folder / f"{fault}.fired"
    if step != getattr(options, fault) or marker.exists():
        return False
    marker.touch()
    return True


def status():
    return fetch_status((options.folder / "run" / "status_url").read_text().strip(), 30)


# Only the first worker has the oracle's initial values. The others must get them from the job.
run = Training(recipe, "cuda" if torch.cuda.is_available() else "cpu", seed=me not in ("worker-0", "alone"))
model = torch.compile(run.net, backend=recipe.compiled) if recipe.compiled else run.net
job = ps.join(
    model,
    run.optimizer,
    scheduler=run.scheduler,
    clip_norm=recipe.clip_norm,
    scaler=run.scaler,
    overlap=recipe.overlap,
)
first_pass, has_begun, awaits_all = True, False, False
for batch in job.batches(run.data, **recipe.data):
    step = job.steps_done
    assert job.epoch == step // recipe.steps_per_epoch
    if not has_begun:
        has_begun = True
        (options.folder / f"{me}-began-{step}-on-{run.device}").touch()
    if first_pass:
        run.begin_step(step)
    loss, count = run.loss(model, batch, step, faulty=job.is_chief)
    if recipe.overlap:
        job.weigh(count)
    run.scaler.scale(loss).backward()
    if me == "worker-1" and due("kill_worker", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if job.is_chief and due("kill_server", step):
        os.kill(status()["servers"][0]["pid"], signal.SIGKILL)
    turn = job._participant.loop.turn
    stepped = job.step(loss, weight=None if recipe.overlap else count)
    first_pass = job._participant.loop.turn is not turn
    assert stepped == (job.steps_done > step)
    awaits_all = awaits_all or (stepped and job.is_chief and due("await_all", job.steps_done))
    # A view for the returning server may come first. No worker can join until the chief has entered that.
    while awaits_all and not participant().session.has_news:
        time.sleep(0.1)
        awaits_all = sum(worker["share"] > 0 for worker in status()["workers"]) < 3
    if stepped and job.is_chief and due("stop", job.steps_done):
        break

job.save(options.folder / "saved.safetensors")
own = {
    name: value.cpu().clone(memory_format=torch.contiguous_format)
    for name, value in run.net.state_dict().items()
}
save_file(own, options.folder / f"{me}-{job.steps_done}.safetensors")
if not (job._participant.loop.turn.view.solo or job._participant.model.updates_on_workers):
    assert not run.optimizer.state, "the optimiser's state belongs on the servers"
with torch.no_grad():
    run.net.gain.zero_()  # What a script does to its model after the loop must not reach the export.
