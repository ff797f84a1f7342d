"""Run folders as earlier releases left them, named by their format. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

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
    assert_close(load_file(stored / "model.safetensors"), load_file(checkpoint / "model.safetensors"), 0)
    started.append(Process([*command("status"), stored, "--json"], tmp_path))
    status = json.loads(started[-1].wait().output)
    assert (status["state"], status["step"]) == ("finished", 10)

    fresh = launch(stored, train__steps=20).wait()
    resumed = launch(stored, "--resume", out=stored, train__steps=20).wait()
    assert resumed.events("view")[-1]["source"] == "checkpoint"
    # Batch norm cancels the bias before it, so Adam moves that by rounding alone, and the mean with it.
    sound = fresh.weights.keys() - {"fc1.bias", "bn.running_mean"}
    assert_close(*({name: run.weights[name] for name in sound} for run in (resumed, fresh)))
