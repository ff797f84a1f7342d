"""Run folders as earlier releases left them, named by their format. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from pscluster.worker.tools.opened_model import weights_in
from tests.harness import Process, assert_close, command

HERE = Path(__file__).parent
STORED = sorted(path.parent.name for path in HERE.glob("*/result.json"))
SLOW = {"script-3"}
"""`run-3` has the same format, and `script-1` the same script."""


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n in SLOW else n for n in STORED]
)
def test_a_stored_run_is_shown_and_resumed(name, tmp_path, launch, started):
    if name.startswith("script"):
        pytest.importorskip("torch")
    stored = Path(shutil.copytree(HERE, tmp_path / "formats")) / name
    checkpoint = stored / "checkpoints" / "step-00000010"
    files = [*checkpoint.parent.glob("frozen-*"), checkpoint / "model.safetensors"]
    tensors = {name: tensor for path in files for name, tensor in load_file(path).items()}
    assert_close(load_file(stored / "model.safetensors"), tensors, 0)
    started.append(Process([*command("status"), stored, "--json"], tmp_path))
    status = json.loads(started[-1].wait().output)
    assert (status["state"], status["step"]) == ("finished", 10)

    fresh = launch(stored, train__steps=20).wait()
    resumed = launch(stored, "--resume", out=stored, train__steps=20).wait()
    assert [view["step"] for view in resumed.events("view") if view["source"] == "checkpoint"] == [10]
    assert resumed.result["steps"] == 20
    # Batch norm cancels the bias before it, so Adam moves that by rounding alone, and the mean with it.
    sound = fresh.weights.keys() - {"fc1.bias", "bn.running_mean"}
    assert_close(*({name: run.weights[name] for name in sound} for run in (resumed, fresh)))


def test_the_tools_find_the_frozen_tensors_of_a_run_that_has_not_finished(tmp_path):
    run = Path(shutil.copytree(HERE / "script-4", tmp_path / "run"))
    whole = load_file(run / "model.safetensors")
    (run / "model.safetensors").unlink()
    found = {name: own for path in weights_in(run, print) for name, own in load_file(path).items()}
    assert_close(found, whole, 0)
