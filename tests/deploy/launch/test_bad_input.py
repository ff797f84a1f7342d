"""Bad input ends with status 2 and a message that names the place, before anything is started."""

import os
import shutil

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.load import load_job
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.folder import Lease
from tests.harness import small_job


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


CASES = {
    "unknown key": (
        lambda job: edit(job, "momentum", "momentun"),
        {},
        ["job.yaml:", "momentun", "'momentum'"],
    ),
    "wrong type": (
        lambda job: edit(job, "batch: 32", "batch: many"),
        {},
        ["job.yaml:", "train.batch", "many"],
    ),
    "shape mismatch": (
        lambda job: edit(job, "- type: tanh", "- {type: conv, filters: 2, kernel: 3}"),
        {},
        ["job.yaml:", "model.layers.1", "768"],
    ),
    "label out of range": (
        lambda job: np.save(job.with_name("y.npy"), np.arange(101) // 25),
        {},
        ["y.npy", "100", "label"],
    ),
    "truncated file": (lambda job: truncate(job.with_name("x.npy")), {}, ["x.npy", "data.train.inputs"]),
    "missing file": (lambda job: job.with_name("y.npy").unlink(), {}, ["y.npy", "data.train.labels"]),
    "missing job": (lambda job: job.unlink(), {}, ["job.yaml", "digits"]),
    "no such GPU": (None, {"cluster__gpus": "[63]"}, ["cluster.gpus", "no GPU 63"]),
    "workers without a server": (None, {"cluster__servers": 0}, ["cluster.servers", "2 workers"]),
    "more copies than servers": (None, {"cluster__replicas": 3}, ["cluster.replicas", "3 copies"]),
    "another machine's address": (
        None,
        {"cluster__address": "203.0.113.9"},
        ["cluster.address", "127.0.0.1"],
    ),
    "no place for the status": (None, {"cluster__status_address": "203.0.113.9"}, ["cannot listen"]),
    "no ZooKeeper address": (None, {"cluster__zookeeper": "127.0.0.1:1:x"}, ["HOST:PORT"]),
    "missing weights": (None, {"model__weights": "absent.safetensors"}, ["absent.safetensors"]),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_input_starts_nothing(tmp_path, check, case):
    spoil, overrides, words = CASES[case]
    job = small_job(tmp_path)
    if spoil:
        spoil(job)
    run = check(job, **overrides)
    assert all(word in run.output for word in words), run.output
    assert "Traceback" not in run.output
    assert not run.out.exists()


def test_the_real_command_refuses_in_the_same_way(tmp_path, launch):
    run = launch(small_job(tmp_path), train__batch="many").wait(2)
    assert "train.batch" in run.output and "Traceback" not in run.output and not run.out.exists()


def test_an_existing_folder_is_never_overwritten(tmp_path, check, finished):
    job, out = finished
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert "--resume" in check(job, out=out).output
    assert "not a run's folder" in check(job, "--resume", out=tmp_path).output
    assert "Not a directory" in check(job, out=job).output
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.parametrize("what", ["out", "job", "weights", "data"])
def test_a_path_that_is_not_utf8_is_refused(tmp_path, check, what):
    job, odd = small_job(tmp_path), tmp_path / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    for name in (job.name, "x.npy", "y.npy"):
        shutil.copy(tmp_path / name, odd)
    run = {
        "out": lambda: check(job, out=odd / "run"),
        "job": lambda: check(odd / job.name),
        "weights": lambda: check(job, "--weights", str(odd / "x.npy")),
        "data": lambda: check(job, data__train__inputs=odd / "x.npy"),
    }[what]()
    assert all(word in run.output for word in ("caf?", "not UTF-8", "rename")), run.output
    assert "Traceback" not in run.output and not run.out.exists()


def test_a_dry_run_lists_the_processes_and_makes_no_folder(tmp_path, check):
    run = check(small_job(tmp_path), "--dry-run", status=0, cluster__workers=3)
    listed = [line.split()[0] for line in run.output.splitlines()]
    assert {"coordinator", "server-0", "server-1", "worker-0", "worker-1", "worker-2"} <= set(listed)
    assert not run.out.exists()


def test_a_model_that_cannot_fit_is_refused(tmp_path, check):
    job = small_job(tmp_path)
    edit(job, "- type: tanh", "- {type: dense, units: 2000000}")
    assert "need at least" in check(job, "--dry-run", cluster__workers=1024).output


def test_a_dangling_link_in_place_of_runs_is_not_taken_for_another_job(tmp_path):
    (tmp_path / "runs").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="cannot write"):
        Lease(RunFolder(tmp_path / "runs" / "a"), load_job("digits", []), "", resume=False)
