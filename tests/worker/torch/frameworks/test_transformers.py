"""Scripts with Hugging Face's Trainer, against the same script without our line in one process."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.harness import Process
from tests.worker.torch.compare import PATIENCE, gap

pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(PATIENCE)
slow = pytest.mark.slow

SCRIPT = Path(__file__).with_name("trainer_script.py")
UNLIKE = ("runtime", "per_second", "total_flos", "preparation_time")
"""These depend on the clock, or on the padding."""
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": True}
BEST |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
THREE = {"workers": 3, "servers": 1, "start_timeout": PATIENCE}


@pytest.fixture(autouse=True)
def preload(monkeypatch):
    monkeypatch.setenv("PSCLUSTER_TEST_PRELOAD", "transformers.trainer")


def outcome(folder):
    (weights,) = (folder / "final").glob("*.safetensors")
    figures = json.loads((folder / "figures.json").read_text())
    events = (folder / "events.txt").read_text().splitlines()
    checkpoints = sorted(path.name for path in (folder / "out").glob("checkpoint-*"))
    return SimpleNamespace(weights=load_file(weights), events=events, checkpoints=checkpoints, **figures)


@pytest.fixture
def plain(device, tmp_path, started):
    """`plain(options)` starts the script in one process, and returns a function that gives its outcome."""

    def start(options, name="plain"):
        (folder := tmp_path / name).mkdir()
        environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
        process = Process([sys.executable, SCRIPT, json.dumps(options)], folder, environment | {"PLAIN": "1"})
        started.append(process)
        return lambda: process.wait(seconds=PATIENCE) and outcome(folder)

    return start


def assert_same(found, expected, tolerance=1e-5):
    assert gap(found.weights, expected.weights) < tolerance
    assert (found.events, found.checkpoints, found.best) == (
        expected.events,
        expected.checkpoints,
        expected.best,
    )
    for own, other in zip([*found.history, found.final], [*expected.history, expected.final], strict=True):
        own, other = ({k: v for k, v in logs.items() if not k.endswith(UNLIKE)} for logs in (own, other))
        if tolerance > 1e-4:
            own["eval_sum_of_guesses"] = other["eval_sum_of_guesses"] = 0
        assert own == pytest.approx(other, rel=10 * tolerance, abs=tolerance)


CASES = {
    "the best model": {"best": 4, "patience": 5, "arguments": BEST | {"save_total_limit": 2}},
    "sft with lora": {"sft": True, "peft": True, "arguments": {"save_strategy": "epoch"}},
    "a stream": {"stream": True, "arguments": {"max_steps": 16, "gradient_checkpointing": True}},
    "seq2seq": {"task": "seq2seq", "arguments": {"predict_with_generate": True, "optim": "adafactor"}},
    "classes": {
        "task": "classes",
        "cut": 2,
        "arguments": {"lr_scheduler_type": "cosine", "num_train_epochs": 5},
    },
    "its own loss": {
        "task": "classes",
        "own_loss": True,
        "arguments": {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "metric_for_best_model": "loss",
            "include_num_input_tokens_seen": "non_padding",
        },
    },
    "two calls": {"calls": 2, "arguments": {"max_steps": 7, "label_smoothing_factor": 0.1}},
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[slow] * (at > 0)) for at, name in enumerate(CASES)]
)
def test_uneven_workers_follow_one_process_through_faults(case, plain, disturbed, tmp_path):
    """In the first case the killed chief has written the best checkpoint, and the training stops early."""
    options = CASES[case]
    if options.get("sft"):
        pytest.importorskip("trl")
    expected = plain(options)
    run = disturbed(SCRIPT, [json.dumps(options)], kill=5, interrupt=11)
    found = outcome(tmp_path)
    assert_same(found, expected())
    assert run.result["metrics"]["eval_loss"] == pytest.approx(found.final["eval_loss"])
    assert "Traceback" not in run.output
