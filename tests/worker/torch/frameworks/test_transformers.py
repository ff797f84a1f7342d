"""Scripts with Hugging Face's Trainer, against the same script without our line in one process."""

import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import pscluster
from pscluster.launching import IN_JOB
from tests.harness import Process
from tests.testbed.zookeeper import free_port
from tests.worker.torch.compare import PATIENCE, gap, losses_of
from tests.worker.torch.restless import assert_walked, make_restless, skipped_to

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
    "seq2seq": {
        "task": "seq2seq",
        "arguments": {"predict_with_generate": True, "generation_max_length": 12, "optim": "adafactor"},
    },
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
    "its own division": {"task": "classes", "own_loss": "divided"},
    "grouped by length": {"arguments": {"train_sampling_strategy": "group_by_length"}},
    "two calls": {"calls": 2, "arguments": {"max_steps": 6, "label_smoothing_factor": 0.1}},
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


@pytest.fixture
def run_script(device, launch, script_job):
    def run(options, expected=0, **sections):
        job = script_job(SCRIPT, [json.dumps(options)], device, **sections)
        return launch(job).wait(expected, PATIENCE)

    return run


@slow
@pytest.mark.parametrize("case", ["the best model", "sft with lora", "a stream", "classes"])
def test_a_lone_worker_follows_one_process(case, plain, run_script, tmp_path):
    if CASES[case].get("sft"):
        pytest.importorskip("trl")
    expected, run = plain(CASES[case]), run_script(CASES[case])
    assert_same(outcome(tmp_path), expected())
    logged = [logs["loss"] for logs in outcome(tmp_path).history if "loss" in logs]
    losses = losses_of(run)
    assert logged[0] == pytest.approx((losses[0] + losses[1]) / 2, abs=1e-5)


@slow
def test_the_next_chief_writes_the_checkpoint_that_one_died_before(plain, run_script, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {
        "die": 4,
        "header": True,
        "best": 4,
        "arguments": BEST | {"report_to": "tensorboard", "disable_tqdm": False},
    }
    expected, run = plain(options), run_script(options, cluster=THREE)
    assert [event["member"] for event in run.events("left")][:1] == ["worker-0"]
    found, expected = outcome(tmp_path), expected()
    expected.events = [
        line for line in expected.events if line not in ("evaluated 4 2", "saved 4", "epoch 4")
    ]
    assert_same(found, expected)
    best = (
        load_file(folder / "out/checkpoint-4/model.safetensors") for folder in (tmp_path, tmp_path / "plain")
    )
    assert gap(*best) < 1e-5
    boards = [EventAccumulator(str(path)).Reload() for path in (tmp_path / "out").rglob("events.out*")]
    steps = [
        own.step
        for board in boards
        if "train/loss" in board.Tags()["scalars"]
        for own in board.Scalars("train/loss")
    ]
    assert sorted(steps) == [2, *range(6, 17, 2)]  # What the dead chief had yet to say is not said.


@slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_job_goes_on_from_the_trainers_own_checkpoint(stream, plain, disturbed, tmp_path):
    options = {"stream": stream, "arguments": {"max_steps": 18, "save_strategy": "steps", "save_steps": 2}}
    plain(options, "earlier")()
    options["resume"] = str(tmp_path / "earlier/out/checkpoint-2")
    expected = plain(options)
    disturbed(SCRIPT, [json.dumps(options)], kill=5, interrupt=11)
    assert_same(outcome(tmp_path), expected())


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16 unfused"])
def test_mixed_precision_follows_one_process(precision, device, plain, run_script, tmp_path):
    """The scale begins so high that the first steps overflow. That holds an unfused optimiser back."""
    if precision != "bf16" and device == "cpu":
        pytest.skip("the Trainer scales a loss only on a GPU")
    arguments = {
        precision[:4]: True,
        "optim": "adamw_torch" if "unfused" in precision else "adamw_torch_fused",
    }
    options = {"arguments": arguments | {"logging_steps": 1}} | (
        {} if precision == "bf16" else {"scale": 2.0**26}
    )
    expected = plain(options)
    run_script(options, cluster=THREE)
    found, expected = (
        [logs for logs in own.history if "loss" in logs] for own in (outcome(tmp_path), expected())
    )
    assert precision == "bf16" or not math.isfinite(found[0]["grad_norm"])
    assert found[-1]["loss"] < found[0]["loss"] - 0.05
    # The overflows may end a step sooner or later.
    assert [own["loss"] for own in found] == pytest.approx(
        [own["loss"] for own in expected], abs=5e-3 if precision == "bf16" else 0.1
    )
    assert [own["learning_rate"] for own in found[:3]] == [own["learning_rate"] for own in expected[:3]]


@slow
@pytest.mark.parametrize(
    "keys",
    [
        {"cluster": {"update": "servers"}},
        {"sync": {"codec": "bf16"}},
        {"sync": {"codec": "onebit"}},
        {"sync": {"mode": "async"}},
        {"sync": {"mode": "local", "period": 2}},
        {"sync": {"mode": "local", "overlap": True, "period": 2, "codec": "int8"}},
        {"sync": {"mode": "auto"}},
    ],
    ids=lambda keys: "-".join(str(own) for section in keys.values() for own in section.values()),
)
def test_the_modes_and_codecs_need_no_change(keys, plain, run_script, tmp_path, monkeypatch):
    options = {"arguments": {"num_train_epochs": 12, "save_strategy": "epoch", "save_total_limit": 1}}
    expected = plain(options)
    if is_auto := keys == {"sync": {"mode": "auto"}}:
        make_restless(tmp_path, monkeypatch)
    run = run_script(options, **keys | {"cluster": THREE | keys.get("cluster", {})})
    if is_auto:
        assert_walked(run)
    found, expected = outcome(tmp_path), expected()
    first = next(logs["eval_loss"] for logs in expected.history if "eval_loss" in logs)
    assert found.final["eval_loss"] - first < 0.6 * (expected.final["eval_loss"] - first) < -0.1
    assert found.checkpoints == expected.checkpoints == ["checkpoint-48"]
    for word in ("epoch", "evaluated", "saved", "end"):
        steps, wanted = (
            [line.split()[1] for line in own.events if line.startswith(word)] for own in (found, expected)
        )
        skipped = (
            {str(step) for step in skipped_to(run)} if is_auto and word in ("evaluated", "saved") else ()
        )
        assert steps == [step for step in wanted if step in steps or step not in skipped]
    assert "cluster" not in keys or gap(found.weights, expected.weights) < 1e-4


@slow
def test_a_missing_checkpoint_is_named(run_script):
    run = run_script({"resume": "nowhere"}, expected=2)
    assert "no whole checkpoint in nowhere" in run.output and "Traceback" not in run.output


def test_a_running_sum_that_is_back_at_zero_is_loaded_too():
    import torch

    from pscluster.worker.torch.frameworks.callbacks import Attributes

    ahead, behind = (SimpleNamespace(total=torch.tensor(0.0)) for _ in range(2))
    sender, receiver = (Attributes(own, torch.nn.Linear(1, 1)) for own in (ahead, behind))
    for _ in range(2):
        behind.total += 3
        receiver.load_state_dict(sender.state_dict())
        assert behind.total == 0


@pytest.fixture
def trainer(tmp_path):
    import torch
    import transformers

    return transformers.Trainer(torch.nn.Linear(2, 2), transformers.TrainingArguments(tmp_path, use_cpu=True))


def test_under_plain_python_the_trainer_is_left_as_it_is(trainer):
    kind, attributes = type(trainer), dict(vars(trainer))
    assert pscluster.transformers.distribute(trainer) is trainer
    assert type(trainer) is kind and vars(trainer).keys() == attributes.keys()


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("deepspeed", "zero3.json", "Remove deepspeed"),
        ("fsdp", True, "Remove fsdp"),
        ("optim", "galore_adamw_layerwise", "adamw_torch"),
        ("auto_find_batch_size", True, "remove it"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(name, value, cure, trainer, monkeypatch):
    monkeypatch.setenv(IN_JOB, "1")
    setattr(trainer.args, name, value)
    with pytest.raises(pscluster.InputError, match=cure):
        pscluster.transformers.distribute(trainer)


@pytest.mark.parametrize("changed", [None, lambda self, model, loader: None])
def test_a_version_whose_hooks_have_changed_is_refused(changed, trainer, monkeypatch):
    monkeypatch.setenv(IN_JOB, "1")
    monkeypatch.setattr(type(trainer), "_run_epoch", changed)
    with pytest.raises(pscluster.InputError, match=r"Trainer._run_epoch .* pip install 'transformers>="):
        pscluster.transformers.distribute(trainer)


@slow
def test_a_start_under_torchrun_is_refused(tmp_path, started):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    started.append(Process([*torchrun, SCRIPT, "{}"], tmp_path, {"CUDA_VISIBLE_DEVICES": ""}))
    output = started[-1].wait(1, PATIENCE).output
    assert "Run `ps-launch SCRIPT" in output and re.search(r"exitcode *: 2", output)
    assert not (tmp_path / "events.txt").exists()
