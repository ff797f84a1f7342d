"""The bundled jobs run as their comments say."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from pscluster.worker.data.formats.write import datum, numbered, write_lmdb
from tests.harness import command


def model(*words):
    ran = subprocess.run([*command("model"), *map(str, words), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(ran.stdout)


@pytest.mark.slow
def test_the_character_gru_reaches_its_baseline(launch, shared_data):
    run = launch("char-gru", data__folder=shared_data / "tinyshakespeare", cluster__threads=1).wait(
        seconds=230
    )
    loss, text = run.result["metrics"]["test_loss"], model("predict", run.out, "--prompt", "ROMEO:")["text"]
    print(run.output, text)
    assert loss <= 1.87
    assert model("test", run.out)["loss"] == pytest.approx(loss, rel=1e-5)
    assert " the " in text.lower()


@pytest.mark.slow
def test_the_regression_net_reads_the_table_in_the_working_folder(launch, shared_data, tmp_path):
    table = shutil.copy(shared_data / "bodyfat/bodyfat.csv", tmp_path)
    run = launch("regression").wait()
    labels = np.loadtxt(table, delimiter=",", skiprows=1)[:, 1]
    values = [entry["values"][0] for entry in model("predict", run.out, "--input", table)["predictions"]]
    print(run.output)
    assert run.result["metrics"]["test_loss"] < 0.6 * labels.var()
    assert np.mean((values - labels) ** 2) < 0.4 * labels.var()


@pytest.mark.slow
def test_cifar10_trains_on_lmdbs(launch, tmp_path):
    """Each class has its own brightness."""
    random = np.random.default_rng(0)
    for name in ("train", "test"):
        images = [(random.integers(0, 40, (3, 32, 32)) + 200 * (i % 2)).astype(np.uint8) for i in range(100)]
        write_lmdb(tmp_path / f"cifar10_{name}_lmdb", numbered(datum(x, i % 2) for i, x in enumerate(images)))
    assert (
        launch("cifar10", train__steps=30, cluster__threads=1).wait().result["metrics"]["test_accuracy"] == 1
    )


@pytest.mark.slow
def test_alexnet_trains_on_folders_of_images(launch, tmp_path):
    for part in ("train/cat", "train/dog", "val/cat", "val/dog"):
        (folder := tmp_path / "imagenet" / part).mkdir(parents=True)
        Image.effect_noise((300, 200), 50).convert("RGB").save(folder / "one.jpg")
    run = launch("alexnet", train__steps=2, train__batch=2, cluster__threads=1).wait()
    assert run.result["metrics"].keys() >= {"test_accuracy", "test_top5"}
    (entry,) = model("predict", run.out, "--input", folder / "one.jpg")["predictions"]
    assert {one["class"] for one in entry["top"][:2]} == {"cat", "dog"}
