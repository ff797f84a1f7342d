"""A resume goes on with the run that was meant, as that run would have, or leaves it alone."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.harness import ENDLESS, Process, assert_close, command, pid_of, small_job
from tests.oracle import oracle

ALONE = {"workers": 1, "servers": 0}


def contents(folder, but=()):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in files if p.relative_to(folder).parts[0] not in but
    }


def test_a_project_with_files_of_the_same_names_is_not_taken_for_the_run(
    tmp_path, finished, started, ps_launch
):
    project = small_job(tmp_path / "project", cluster=ALONE, train={"steps": 10}).parent
    (project / "logs").mkdir()
    shutil.copytree(finished[1] / "checkpoints", project / "checkpoints")
    for name in ("data.json", "result.json", "events.jsonl"):
        (project / name).write_text('{"mine": true}\n')
    run = shutil.copytree(finished[1], tmp_path / "runs" / "small-20260101-120000")
    before = contents(project)

    resume = [project / "job.yaml", "--resume", "--set", "train.steps=20"]
    started.append(Process([*command("launch"), *resume], tmp_path).wait())
    assert json.loads((run / "result.json").read_text())["steps"] == 20
    assert "is not a run's folder" in ps_launch(*resume, "--out", project)
    assert contents(project) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("train.batch=16", "batches of 32, not batches of 16"),
        ("train.seed=4", "the seed 3, not the seed 4"),
        ("train.shuffle=false", "shuffle=True, not shuffle=False"),
        ("train.wrap=true", "a short batch"),
        ("data.holdout=0.2", "101 training samples, not 81"),
        ("train.steps=5", "is past the job's 5 steps"),
        ("optimizer.lr=0.5", "no step left"),
        ("train.test_at_start=true", "acts only at step 0"),
        ("model.weights=copy/model.safetensors", "acts only at step 0"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_and_changes_nothing(check, finished, change, words):
    _, run = finished
    before = contents(run)
    assert words in check(run, "--resume", "--set", change, out=run).output
    assert contents(run) == before


def test_a_checkpoint_of_format_1_gets_its_order_from_the_runs_job(check, tmp_path):
    run = shutil.copytree(os.path.join(os.path.dirname(__file__), "../../formats/run-1"), tmp_path / "old")
    output = check(run, "--resume", out=run, train__steps=20, train__shuffle=False).output
    assert "train.shuffle: the run had true" in output


@pytest.mark.slow
def test_a_new_rate_takes_effect(launch, finished):
    _, run = finished
    before = load_file(run / "model.safetensors")
    resumed = launch(run, "--resume", out=run, train__steps=20, optimizer__lr=0).wait()
    assert resumed.result["steps"] == 20
    assert_close(resumed.weights, before, 0)


def test_a_resume_that_fails_leaves_the_run_as_it_was(launch, finished):
    _, run = finished
    before = contents(run, but=("logs", "events.jsonl", "report.html"))
    failed = launch(
        run, "--resume", out=run, train__steps=100, optimizer__lr=3e38, optimizer__weight_decay=1e6
    ).wait(1)
    assert "not finite" in failed.output and "as it was before this resume" in failed.output
    assert contents(run, but=("logs", "events.jsonl", "report.html")) == before
    assert '"state":"failed"' in (run / "report.html").read_text()


def test_weights_that_are_not_finite_are_not_saved_and_not_finished(launch, tmp_path):
    diverging = {"type": "sgd", "lr": 1e30, "weight_decay": 1e12}
    run = launch(small_job(tmp_path, cluster=ALONE, train={"steps": 1}, optimizer=diverging)).wait(1)
    assert "is not finite at step 1" in run.result["reason"]
    assert not list(run.out.rglob("*.safetensors"))


def test_a_copy_of_only_the_job_and_the_checkpoints_goes_on(launch, finished, tmp_path):
    job, run = finished
    shutil.copytree(run / "checkpoints", tmp_path / "bare" / "checkpoints")
    shutil.copy(run / "job.yaml", tmp_path / "bare")
    resumed = launch(tmp_path / "bare", "--resume", out=tmp_path / "bare", train__steps=20).wait()
    assert resumed.events("view")[0]["step"] == 10
    assert_close(resumed.weights, oracle(job, 20))


def test_a_run_follows_its_folder_and_the_tools_use_its_newest_weights(launch, finished, tmp_path, started):
    job, old = finished
    run = launch(old, "--resume", out=old, train__steps=ENDLESS)
    status = run.until_steps()
    run.out = old.rename(tmp_path / "renamed")
    os.kill(pid_of(status, "coordinator"), signal.SIGKILL)
    run.until(lambda now: now["coordinator"] != status["coordinator"] and now["state"] == "running")
    step, weights = run.interrupt()
    assert step > 10 and not old.exists() and not (run.out / "ticket.json").exists()

    def predictions(*options):
        inputs = ["--input", job.with_name("x.npy"), "--output", tmp_path / f"{len(started)}.npy"]
        started.append(Process([*command("model"), "predict", run.out, *inputs, *options], tmp_path).wait())
        return np.load(inputs[-1])

    newest = predictions("--weights", run.out / "checkpoints" / f"step-{step:08d}")
    assert np.array_equal(predictions(), newest)
    assert not np.array_equal(predictions("--weights", run.out / "model.safetensors"), newest)
    assert_close(launch(run.out, "--resume", out=run.out, train__steps=step).wait().weights, weights, 0)


def test_a_full_disk_at_the_start_leaves_nothing_in_the_way(finished, tmp_path, started):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("cannot mount a small disk here")
    job, run = finished
    (tmp_path / "disk").mkdir()
    lines = f"""
        mount -t tmpfs -o size=4m none disk; cp -r {run} disk/old; cat /dev/zero > disk/filler
        "$@" {job} --out disk/new; [ $? = 2 ] && [ ! -e disk/new ] || exit 10
        "$@" disk/old --resume --set train.steps=20; [ $? = 2 ] && diff -r {run} disk/old || exit 11
        rm disk/filler
        "$@" disk/old --resume --set train.steps=20
    """
    started.append(Process(["unshare", "-rm", "sh", "-c", lines, "sh", *command("launch")], tmp_path).wait())
    assert started[-1].output.count("No space left on device") == 3  # Once from cat.
    assert "finished at step 20" in started[-1].output


def table_job(folder, names, header="a,b,kind", first="0.1", **data):
    rows = [f"{2 * number}.{row},1,{name}" for row in range(10) for number, name in enumerate(names)]
    (folder / "d.csv").write_text("\n".join([header, f"{first},2,{names[0]}", *rows]))
    job = {
        "model": {"layers": [{"type": "dense", "units": 3}]},
        "data": {"train": {"path": "d.csv", "label": "kind", "standardize": True}, **data},
        "train": {"steps": 5, "batch": 8},
        "cluster": {"gpus": "none"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def test_inputs_and_outputs_keep_their_meaning(launch, check, tmp_path):
    run = launch(table_job(tmp_path, ["cat", "dog", "fox"])).wait().out
    before = contents(run)

    def resume(*options, how=check):
        return how(run, "--resume", "--set", "train.steps=10", *options, out=run)

    for names in (["cat", "dog", "ant"], ["z", "y", "x"]):
        table_job(tmp_path, names)
        assert "output 0 of the run stands for 'cat'" in resume().output
    table_job(tmp_path, ["cat", "dog", "fox"], header="b,a,kind")
    assert "the column 'b' is where the run had 'a'" in resume().output
    table_job(tmp_path, ["cat", "dog", "ant"], first="50")
    assert "stands for 'cat'" in resume("--set", "data.train.classes=[dog,cat,ant]").output
    assert contents(run) == before

    resume("--set", "data.train.classes=[cat,dog,ant]", how=launch).wait()
    old, new = (json.loads(text)["data"] for text in (before["data.json"], (run / "data.json").read_bytes()))
    assert new["known"]["classes"] == ["cat", "dog", "ant"]
    assert (new["mean"], new["std"]) == (old["mean"], old["std"])


def test_rows_that_were_trained_on_are_not_held_out_later(launch, check, tmp_path):
    run = launch(table_job(tmp_path, ["cat", "dog", "fox"], holdout=0.2)).wait().out
    header, *rows = (tmp_path / "d.csv").read_text().split("\n")
    (tmp_path / "d.csv").write_text("\n".join([header, *reversed(rows)]))
    assert "data.holdout might test on" in check(run, "--resume", out=run, train__steps=10).output
