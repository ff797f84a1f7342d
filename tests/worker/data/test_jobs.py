"""The formats through `ps-launch`, here and across hosts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from pscluster.common.spec.load import load_job
from pscluster.worker.data.formats.write import datum, numbered, write_lmdb, write_mean
from tests.deploy.hosts.conftest import launch_on, network  # noqa: F401
from tests.harness import assert_close
from tests.worker.data.conftest import picture, pixels
from tests.worker.engine.conftest import gpu  # noqa: F401


def photos_job(folder):
    """Images of differing sizes, two test sets in other formats, a plugin and two files of weights."""
    (folder / "sets/photos").mkdir(parents=True)
    images = [pixels(3, 8 + row % 5, 8 + row % 3, seed=row) for row in range(23)]
    write_lmdb(folder / "sets/train_lmdb", numbered(datum(x, row % 4) for row, x in enumerate(images)))
    write_mean(folder / "sets/mean.binaryproto", np.full((3, 1, 1), 128))
    for row, x in enumerate(images):
        (folder / f"sets/photos/{row}.png").write_bytes(picture(x))
    (folder / "sets/list.txt").write_text("".join(f"{row}.png {row % 4}\n" for row in range(23)))
    shutil.copy(Path(__file__).parents[1] / "engine/swish.py", folder.parent / "swish.py")
    save_file({"fc.bias": np.arange(4, dtype="f4")}, folder / "a.safetensors")
    save_file({"act.beta": np.full(1, 2, "f4")}, folder / "b.safetensors")
    layers = [{"type": "dense", "name": "fc", "units": 4}, {"type": "swish", "name": "act"}]
    job = {
        "model": {"layers": layers, "plugins": "../swish.py", "weights": ["a.safetensors", "b.safetensors"]},
        "data": {
            "train": {
                "path": "sets/train_lmdb",
                "mean": "sets/mean.binaryproto",
                "std": 64,
                "crop": 6,
                "mirror": True,
            },
            "test": {"path": "sets/train_lmdb"},
            "tests": {"files": {"format": "images", "path": "sets/list.txt", "root": "sets/photos"}},
        },
        "train": {"steps": 20, "batch": 8},
        "cluster": {"gpus": "none"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def test_one_worker_trains_and_tests_on_each_format(launch, tmp_path):
    run = launch(photos_job(tmp_path / "job"), cluster__workers=1, cluster__servers=0).wait()
    assert run.weights["fc.bias"] == pytest.approx(range(4), abs=0.3) and run.weights["act.beta"] > 1.7
    assert run.result["metrics"]["files_loss"] == pytest.approx(run.result["metrics"]["test_loss"], abs=1e-4)


@pytest.mark.slow
def test_hosts_train_on_their_own_copies_as_one_worker_does(network, launch_on, launch):  # noqa: F811
    one, two, _ = network.hosts
    job = photos_job(network.private / "job")
    alone = launch(job, cluster__workers=1, cluster__servers=0).wait()
    shutil.copytree(job.parent / "sets", one.folder / "job/sets")
    shutil.copytree(job.parent / "sets", two.folder / "home/data")

    run = launch_on(["host1", "host2 data=~/data"], job).wait()

    assert_close(run.weights, alone.weights)
    assert run.weights["fc.bias"] == pytest.approx(range(4), abs=0.3) and run.weights["act.beta"] > 1.7
    losses = [
        value for name, value in run.result["metrics"].items() if "loss" in name and "train" not in name
    ]
    assert losses == pytest.approx([alone.result["metrics"]["test_loss"]] * 2, abs=1e-4)


@pytest.mark.slow
def test_a_host_with_another_mean_is_refused(network, launch_on):  # noqa: F811
    job = photos_job(network.private / "job")
    for host in network.hosts[:2]:
        shutil.copytree(job.parent / "sets", host.folder / "job/sets")
    (other := network.hosts[1].folder / "job/sets/mean.binaryproto").unlink()
    write_mean(other, np.full((3, 1, 1), 127))
    assert "data.train has other values than on host1" in launch_on(["host1", "host2"], job).wait(2).output


@pytest.mark.gpu
def test_a_gpu_crops_as_the_cpu_does(gpu, launch, tmp_path):  # noqa: F811
    job = photos_job(tmp_path / "job")
    runs = [launch(job, cluster__workers=1, cluster__gpus=gpus).wait() for gpus in ("none", "only")]
    assert_close(runs[1].weights, runs[0].weights, 1e-4)


def test_a_resolved_job_keeps_what_a_test_set_declined(tmp_path):
    job = photos_job(tmp_path / "job")
    loaded = load_job(str(job), ["data.test={path: t_lmdb, crop: null, mean: null}"])
    assert (loaded.spec.data.test.crop, loaded.spec.data.tests["files"].crop) == (None, 6)
    job.write_text(loaded.dump())
    assert load_job(str(job)).spec.data == loaded.spec.data
