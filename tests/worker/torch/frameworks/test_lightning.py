"""Lightning scripts in a job, against the same script without the strategy in one process."""

import csv
import importlib.util
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from pscluster.common.errors import InputError
from tests.worker.torch.compare import PATIENCE, gap
from tests.worker.torch.restless import assert_walked, make_restless

pytest.importorskip("lightning")

SCRIPT = Path(__file__).with_name("lightning_script.py")


@pytest.fixture(autouse=True)
def preload(monkeypatch):
    monkeypatch.setenv("PSCLUSTER_TEST_PRELOAD", "lightning.pytorch")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """`here(options, name)` runs the script in this process, and returns the folder of its results."""

    def run(options, name="plain"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(folder), json.dumps(options)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return folder

    return run


@pytest.fixture
def in_job(tmp_path, launch, script_job):
    """`in_job(options, workers)` runs the script in a job, and returns its folder and the run."""

    def run(options, workers, device="cpu", status=0, **sections):
        (folder := tmp_path / "job").mkdir(exist_ok=True)
        cluster = {"workers": workers, "start_timeout": PATIENCE} | sections.pop("cluster", {})
        job = script_job(SCRIPT, [folder, json.dumps(options)], device, cluster=cluster, **sections)
        return folder, launch(job).wait(status, PATIENCE)

    return run


def rows_of(folder):
    (path,) = folder.glob("csv/*/metrics.csv")
    with path.open() as file:
        rows = [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]
    return sorted(rows, key=lambda row: (row["step"], sorted(row)))


def assert_same(folder, plain, tolerance=1e-5):
    assert gap(torch.load(folder / "weights.pt"), torch.load(plain / "weights.pt")) < tolerance
    rows, expected = rows_of(folder), rows_of(plain)
    assert [(row["step"], sorted(row)) for row in rows] == [(row["step"], sorted(row)) for row in expected]
    for row, own in zip(rows, expected, strict=True):
        assert row == pytest.approx(own, abs=tolerance, rel=tolerance)
    found, expected = (json.loads((own / "result.json").read_text()) for own in (folder, plain))
    for name in ("losses", "test", "prediction"):
        assert found.pop(name) == pytest.approx(expected.pop(name), abs=tolerance, rel=tolerance)
    assert found == expected
    files = [sorted(path.relative_to(own) for path in own.rglob("*.ckpt")) for own in (folder, plain)]
    assert files[0] == files[1] != []


def test_through_faults_it_is_one_process(disturbed, device, here, tmp_path):
    trainer = {"max_epochs": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "accelerator": device}
    options = {
        "trainer": trainer | {"val_check_interval": 3},
        "schedulers": ["step", "epoch", "plateau"],
        "callbacks": ["norms"],
        "board": any(map(importlib.util.find_spec, ("tensorboard", "tensorboardX"))),
    }
    (folder := tmp_path / "job").mkdir()
    run = disturbed(SCRIPT, [folder, json.dumps(options)], 5, 14)
    assert_same(folder, here(options | {"plain": True}))
    assert [path.name for path in folder.glob("board/*")] == ["version_0"] * options["board"]
    assert "val_loss" in (run.out / "metrics.jsonl").read_text()


def test_a_lone_worker_is_one_process(in_job, here):
    options = {"trainer": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}, "callbacks": ["norms"]}
    assert_same(in_job(options, 1)[0], here(options | {"plain": True}))


CASES = {
    "the other package, by steps": {
        "package": "pytorch_lightning",
        "trainer": {
            "max_steps": 11,
            "max_epochs": -1,
            "limit_train_batches": 5,
            "check_val_every_n_epoch": 2,
        },
        "saver": {"monitor": None, "save_top_k": -1, "every_n_train_steps": 4},
        "prepares": True,
    },
    "an early stop": {"trainer": {"max_epochs": 30, "val_check_interval": 0.5}, "callbacks": ["stop"]},
    "an early stop within a step": {
        "trainer": {"max_epochs": 30, "val_check_interval": 7, "accumulate_grad_batches": 3},
        "callbacks": ["stop"],
    },
    "a stream": {"stream": True, "samples": 96, "trainer": {"accumulate_grad_batches": 4}},
    "a sum": {"reduction": "sum", "trainer": {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2}},
    "hooks of the optimiser": {"module": "WarmedUp", "schedulers": []},
    "clipping by value": {"trainer": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}},
    "manual optimisation": {"module": "Adversaries"},
    "new loaders, and a clock": {
        "trainer": {
            "reload_dataloaders_every_n_epochs": 1,
            "max_time": {"hours": 1},
            "accumulate_grad_batches": 2,
        }
    },
    "a slow chief": {"slow_chief": True},
    "a slow chief that must finish": {
        "slow_chief": True,
        "callbacks": ["average"],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_workers_are_one_process(case, in_job, here):
    folder, run = in_job(CASES[case], 2)
    plain = here(CASES[case] | {"plain": True})
    assert_same(folder, plain)
    assert run.output.count("the end of epoch 0") == 1
    if "stop" in case:
        assert json.loads((plain / "result.json").read_text())["place"][0] < 30
    if "slow" in case:  # A sanity check has 2 batches, and each of the 3 validations has 3.
        assert ((folder / "validated").stat().st_size < 11) == ("callbacks" not in CASES[case])
    if "prepares" in CASES[case]:
        assert len((folder / "prepared").read_text().split()) == 3  # For fit, test and predict.


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": ["unfreezing", "accumulation"], "schedulers": [], "trainer": {"max_epochs": 6}},
        {"stream": True, "callbacks": ["average"], "trainer": {"max_epochs": 3}},
        {"module": "Adversaries", "trainer": {"max_epochs": 3}},
    ],
    ids=["fine-tuning", "a stream", "manual optimisation"],
)
def test_other_scripts_through_faults(options, disturbed, here, tmp_path):
    (folder := tmp_path / "job").mkdir()
    disturbed(SCRIPT, [folder, json.dumps(options)], 5, 15, has_turns="module" in options)
    assert_same(folder, here(options | {"plain": True}))


@pytest.mark.slow
@pytest.mark.parametrize("step", [14, 21])
def test_the_chief_dies_before_it_saves_the_best_checkpoint(step, in_job, here):
    options = {"saver": {"save_on_train_epoch_end": False}}
    folder, run = in_job(options | {"die_before_saving": step}, 2)
    assert (folder / "die.fired").exists() and run.events("left")[0]["member"] == "worker-0"
    assert_same(folder, here(options | {"plain": True}))


@pytest.mark.slow
def test_the_best_checkpoint_outlives_the_chiefs_disk(in_job, here):
    options = {"saver": {"mode": "max"}}  # The first is then the best.
    folder, _ = in_job(options | {"die_before_saving": 14, "own_disks": True}, 2)
    assert (folder / "die.fired").exists()
    found, expected = (
        json.loads((own / "result.json").read_text()) for own in (folder, here(options | {"plain": True}))
    )
    assert found["best"] == expected["best"] == "epoch=0-step=7.ckpt"
    assert found["test"] == pytest.approx(expected["test"], abs=1e-5)
    assert len(list(folder.glob(f"disk-*/csv/version_0/checkpoints/{found['best']}"))) == 2


@pytest.mark.slow
def test_in_async_mode_a_new_chief_goes_on_in_the_folder(in_job):
    options = {"saver": {"mode": "max"}, "trainer": {"max_epochs": 30}, "die_at_validation": 3}
    folder, run = in_job(options, 2, sync={"mode": "async"})
    assert (folder / "die.fired").exists() and run.result["steps"] == 210
    validated = [row for row in rows_of(folder) if "val_loss" in row]
    best = max(validated, key=lambda row: row["val_loss"])
    assert json.loads((folder / "result.json").read_text())["best"].startswith(f"epoch={best['epoch']:.0f}-")
    assert validated[-1]["step"] == 209


@pytest.mark.slow
def test_the_jobs_limit_ends_the_training_and_a_resume_goes_on(in_job, here, launch, tmp_path):
    folder, run = in_job({}, 2, train={"steps": 10})
    assert json.loads((folder / "result.json").read_text())["place"][1] == run.result["steps"] == 10
    launch(tmp_path / "job.yaml", "--resume", out=run.out, train__steps=100).wait(seconds=PATIENCE)
    assert gap(*(torch.load(own / "weights.pt") for own in (folder, here({"plain": True})))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections",
    [{"train": {"micro_batch": 3}}, {"train": {"pieces": 1}}, {"cluster": {"update": "servers"}}],
    ids=["passes", "one piece", "servers"],
)
def test_the_jobs_keys_change_nothing(sections, in_job, here):
    options = {
        "trainer": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3},
        "schedulers": ["step", "epoch", "plateau"],
    }
    assert_same(in_job(options, 2, **sections)[0], here(options | {"plain": True}))


@pytest.mark.slow
@pytest.mark.parametrize("saver", [{}, {"monitor": None, "save_top_k": 1, "every_n_train_steps": 5}])
def test_it_goes_on_from_lightnings_checkpoint(saver, disturbed, here, tmp_path):
    """The job writes over the file that it begins with, and its joiners find that."""
    folders = {}
    for name in ("job", "plain"):
        options = {"saver": saver | {"dirpath": str(tmp_path / name / "saved")}, "plain": True}
        folders[name] = here(options | {"trainer": {"max_epochs": 2}}, name)
        shutil.rmtree(folders[name] / "csv")
        options |= {"ckpt_path": "last", "trainer": {"max_epochs": 5}, "plain": name == "plain"}
        if name == "job":
            disturbed(SCRIPT, [folders[name], json.dumps(options)], 8, 16)
        else:
            here(options, name)
    assert_same(folders["job"], folders["plain"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sync",
    [
        {"mode": "async"},
        {"mode": "local", "period": 2, "reset_momentum": False},
        {"mode": "local", "overlap": True, "period": 2, "codec": "int8"},
        {"codec": "onebit"},
        {"mode": "auto"},
    ],
    ids=["async", "local", "overlapped", "onebit", "auto"],
)
def test_the_modes_and_codecs_need_no_change(sync, in_job, here, tmp_path, monkeypatch):
    options = {"trainer": {"max_epochs": 6, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}}
    if is_auto := sync == {"mode": "auto"}:
        make_restless(tmp_path, monkeypatch)
    folder, run = in_job(options, 2, sync=sync)
    if is_auto:
        assert_walked(run)
    plain = here(options | {"plain": True})
    found, expected = (json.loads((own / "result.json").read_text()) for own in (folder, plain))
    assert found["place"][:2] == expected["place"][:2] == [6, run.result["steps"]]
    assert found["test"] < 1.2 * expected["test"]
    rates = [[row["lr-SGD"] for row in rows_of(own) if "lr-SGD" in row] for own in (folder, plain)]
    assert rates[0][-1] == pytest.approx(rates[1][-1], rel=0.3)
    assert max(row["step"] for row in rows_of(folder) if "val_loss" in row) == run.result["steps"] - 1


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 2e-2), ("16-mixed", 3e-3)])
@pytest.mark.parametrize("workers", [1, 2])
def test_mixed_precision(precision, tolerance, workers, device, in_job, here):
    trainer = {"precision": precision, "accelerator": device, "gradient_clip_val": 0.3}
    options = {"trainer": trainer | {"accumulate_grad_batches": 2}}
    options |= {"overflow": 3} if precision == "16-mixed" else {}
    folders = in_job(options, workers, device)[0], here(options | {"plain": True})
    assert gap(*(torch.load(own / "weights.pt") for own in folders)) < tolerance
    if "overflow" in options:
        found, expected = (torch.load(next(own.rglob("last.ckpt")))["MixedPrecision"] for own in folders)
        assert found == expected and found["scale"] == 1024  # It was halved once, and doubled once.


def test_outside_a_job_it_is_stock_lightning(here):
    options = {"trainer": {"accumulate_grad_batches": 2}, "package": "pytorch_lightning"}
    assert_same(here(options, "alone"), here(options | {"plain": True}), 1e-12)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_what_starts_other_processes_is_refused(package, monkeypatch):
    from pscluster.lightning import Strategy

    pl = importlib.import_module(package)
    assert isinstance(
        pl.Trainer(strategy=Strategy(), logger=False).strategy, pl.strategies.SingleDeviceStrategy
    )
    for name in ("devices", "num_nodes"):
        with pytest.raises(InputError, match=f"{name}=1.*cluster.workers"):
            pl.Trainer(strategy=Strategy(), accelerator="cpu", **{name: 2})
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(InputError, match="torchrun"):
        Strategy()


def test_a_version_with_other_hooks_is_refused(monkeypatch):
    import lightning

    from pscluster.worker.torch.frameworks.lightning.package import check_version

    check_version(trainer := lightning.Trainer(logger=False))
    monkeypatch.setattr(type(trainer.fit_loop.epoch_loop), "advance", lambda self, batches: None)
    with pytest.raises(InputError, match=r"advance is not what it knows.*pip install 'lightning>="):
        check_version(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sections", "words"),
    [
        ({"schedulers": ["plateau"]}, {"sync": {"mode": "async"}}, "ReduceLROnPlateau needs workers"),
        ({"callbacks": ["norms"]}, {"sync": {"mode": "async"}}, "Norms has a hook that needs the whole"),
        ({"module": "Adversaries"}, {"train": {"micro_batch": 2}}, "manual optimisation needs each worker's"),
        ({"module": "Editing"}, {}, "Edit gradients in on_before_optimizer_step"),
    ],
)
def test_what_cannot_work_is_refused(options, sections, words, in_job):
    _, run = in_job(options, 2, status=2 if "sync" in sections else 1, **sections)
    assert words in " ".join(run.output.split()) and "Traceback" not in run.output
