"""Saving and resuming, and what a bad disk can and cannot do."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.faults.audit import audited_job, check_checkpoint
from tests.harness import Run, assert_close, small_job, wait_until
from tests.oracle import oracle
from tests.testbed.network import Network

ADAM = {"type": "adam", "lr": 0.001, "eps": 1e-4, "schedule": {"type": "exponential", "gamma": 0.98}}


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_saved_on_three_servers_and_resumed_on_two_five_and_none(tmp_path, launch):
    job = small_job(tmp_path, optimizer=ADAM, checkpoint={"every": 10, "keep": 2})
    out = launch(job, train__steps=25, cluster__servers=3).wait().out
    assert steps_in(out / "checkpoints") == [20, 25]
    for steps, workers, servers in ((43, 3, 2), (61, 1, 0), (80, 2, 5)):
        run = launch(
            job, "--resume", out=out, train__steps=steps, cluster__workers=workers, cluster__servers=servers
        )
        assert_close(run.wait().weights, oracle(job, steps))
    assert [view["step"] for view in run.events("view")] == [0, 25, 43, 61]
    assert steps_in(out / "checkpoints") == [70, 80]


@pytest.fixture(scope="module")
def forty_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forty-steps")
    job = small_job(folder, optimizer=ADAM, checkpoint={"every": 10}, cluster={"workers": 1, "servers": 1})
    with Run(job, folder / "run", cwd=folder, train__steps=40) as run:
        return job, run.wait().out


@pytest.fixture
def saved(forty_steps, tmp_path):
    """A job, and the test's own copy of the folder of its first forty steps."""
    job, out = forty_steps
    return job, shutil.copytree(out, tmp_path / "saved")


def test_corrupt_checkpoints_give_way_to_the_newest_sound_one(launch, saved):
    job, out = saved
    newest, second = out / "checkpoints/step-00000040", out / "checkpoints/step-00000030"
    with (newest / "optimizer.safetensors").open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff\xff")
    (second / "manifest.json").write_text((second / "manifest.json").read_text().replace(": 30", ": 31"))
    run = launch(job, "--resume", out=out, train__steps=50).wait()
    assert run.events("view")[-1]["step"] == 20
    assert sum("corrupt" in event["text"] for event in run.events("warning")) == 2
    assert_close(run.weights, oracle(job, 50))


def test_what_cannot_be_resumed_is_refused_and_nothing_is_lost(launch, saved):
    job, out = saved

    def refused(**overrides):
        before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        output = launch(job, "--resume", out=out, **overrides).wait(2).output
        assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        return output

    assert "fc1.weight has shape [768, 96], not [700, 96]" in refused(model__layers__0__units=700)
    assert "its optimiser is adam" in refused(optimizer__type="adagrad")
    assert "raise train.steps" in refused(train__steps=39)
    manifest = out / "checkpoints/step-00000040/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 99}))
    assert "format 99" in refused()
    shutil.rmtree(out / "checkpoints")
    assert "model.weights" in refused()


def test_a_full_disk_costs_neither_a_checkpoint_nor_the_job(tmp_path, started):
    with Network(tmp_path / "network", hosts=0, sshd=False) as network:
        (tmp_path / "hold-worker-0").touch()
        job = audited_job(tmp_path, every=20, steps=300, sample_seconds=0.0003, workers=1, servers=1)
        run = network.launch(job, tmp_path / "run", cwd=tmp_path)
        started.append(run)
        run.until(lambda status: status["state"] == "starting")
        network.switch.shell(f"cd {run.out}; mkdir checkpoints; mount -t tmpfs -o size=8m none checkpoints")
        folder = Path(f"/proc/{network.switch.pid}/root{run.out}/checkpoints")
        (tmp_path / "hold-worker-0").unlink()
        wait_until(lambda: steps_in(folder), "a checkpoint")

        def fill():
            with contextlib.suppress(OSError), (folder / "filler").open("ab", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
            return "No space left" in ((run.status() or {}).get("waiting_for") or "")

        wait_until(fill, "the job to wait for room at its end")
        assert "No space left" in run.events("error")[0]["text"]
        check_checkpoint(folder / f"step-{steps_in(folder)[-1]:08d}")
        (folder / "filler").unlink()
        assert run.wait().result["steps"] == 300
        assert run.weights.keys() == {"w", "used"}
