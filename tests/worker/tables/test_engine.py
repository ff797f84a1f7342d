"""The layer engine's `embedding` with `sharded: true`, fed by categorical CSV columns."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from msgspec.structs import replace
from torch import nn

from pscluster.common.errors import InputError
from pscluster.common.spec.load import load_job
from pscluster.common.stored.checkpoint import Checkpoint, Corrupt
from pscluster.tables import StoredTable, TableSpec, initial_rows
from pscluster.worker.engine.train.declare import declare
from tests.harness import Process, assert_close, command

STORED = Path(__file__).parents[2] / "formats" / "tables-2"
KEYS = np.array([-(2**63), 2**63 - 1, *range(-8, 30)])
STEPS, BATCH, ROWS = 16, 10, 80
PAIRS = np.random.default_rng(0).integers(len(KEYS), size=(ROWS + 20, 2))
RATINGS = np.random.default_rng(1).normal(size=ROWS + 20).round(3)
EMBEDDING = {"type": "embedding", "sharded": True, "units": 3, "init": {"type": "gaussian", "std": 0.5}}


def write_job(folder, first=(), **sections):
    """Two inputs share one table, and one of them has a second, with an optimiser of its own."""
    lines = [f"{KEYS[a]},{KEYS[b]},{rating}\n" for (a, b), rating in zip(PAIRS, RATINGS, strict=True)]
    for name, own in (("train", lines[:ROWS]), ("test", [*lines[ROWS:], "777,778,0.5\n"])):
        (folder / f"{name}.csv").write_text("".join(["a,b,rating\n", *own]))
    layers = [
        {**EMBEDDING, "name": "left", "inputs": "a", "table": "ids", **dict(first)},
        {**EMBEDDING, "name": "right", "inputs": "b", "table": "ids"},
        {**EMBEDDING, "name": "own", "inputs": "a", "optimizer": {"type": "sgd", "lr": 0.3}, "lr_mult": 0.5},
        {"type": "multiply", "name": "product", "inputs": ["left", "right"]},
        {"type": "add", "inputs": ["product", "own"]},
        {"type": "flatten"},
        {"type": "dense", "name": "out", "units": 1, "init": 0.5},
    ]
    job = {
        "model": {"layers": layers, "loss": "mse"},
        "data": {
            "train": {"path": "train.csv", "label": "rating", "categorical": ["a", "b"]},
            "test": {"path": "test.csv"},
        },
        "train": {
            "steps": STEPS,
            "batch": BATCH,
            "micro_batch": 3,
            "shuffle": False,
            "seed": 2,
            "test_every": 5,
        },
        "optimizer": {"type": "adagrad", "lr": 0.1, "initial_accumulator_value": 0.1, "clip_norm": 0.5},
        "cluster": {"gpus": "none"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job | sections))
    return folder / "job.yaml"


def expected():
    ids, own = (
        nn.Embedding.from_pretrained(
            torch.tensor(initial_rows(TableSpec(name, 3, std=0.5), 2, KEYS)), False, sparse=True
        )
        for name in ("ids", "own")
    )
    out = nn.Linear(3, 1)
    nn.init.constant_(out.weight, 0.5), nn.init.zeros_(out.bias)
    params = {"ids": ids.weight, "own": own.weight, "out.weight": out.weight, "out.bias": out.bias}
    shared = torch.optim.Adagrad([ids.weight, *out.parameters()], 0.1, initial_accumulator_value=0.1)
    optimizers = shared, torch.optim.SGD([own.weight], 0.15)
    for step in range(STEPS):
        part = slice(step * BATCH % ROWS, step * BATCH % ROWS + BATCH)
        a, b = torch.tensor(PAIRS[part]).T
        (out(ids(a) * ids(b) + own(a))[:, 0] - torch.tensor(RATINGS[part]).float()).square().mean().backward()
        norm = torch.cat([param.grad.to_dense().flatten() for param in params.values()]).norm()
        for param in params.values():
            param.grad.mul_(min(1.0, 0.5 / (float(norm) + 1e-6)))
        with torch.sparse.check_sparse_tensor_invariants(False):
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
    return {name: param.detach().numpy() for name, param in params.items()}


def check(run):
    tables = {name: StoredTable(run.out / "tables" / name) for name in ("ids", "own")}
    dense = {name: value for name, value in run.weights.items() if not name.endswith(".anchor")}
    assert_close(dense | {name: table.lookup(KEYS) for name, table in tables.items()}, expected())
    assert sorted(tables["ids"].keys) == sorted(set(KEYS[PAIRS[:ROWS]].ravel()))
    a, b = np.array([*KEYS[PAIRS[ROWS:]], [777, 778]]).T
    features = tables["ids"].lookup(a) * tables["ids"].lookup(b) + tables["own"].lookup(a)
    errors = features @ dense["out.weight"][0] + dense["out.bias"] - [*RATINGS[ROWS:], 0.5]
    assert run.result["metrics"]["test_loss"] == pytest.approx(np.mean(errors**2), abs=1e-5)


@pytest.mark.parametrize(
    "cluster", [{"workers": 2, "servers": 2}, pytest.param({"workers": 1}, marks=pytest.mark.slow)]
)
def test_sharded_layers_train_as_sparse_embeddings_do(cluster, device, tmp_path, launch, started):
    cluster = cluster | {"gpus": "none" if device == "cpu" else "only"}
    run = launch(write_job(tmp_path, cluster=cluster)).wait()
    check(run)
    started.append(Process([*command("model"), "test", run.out, "--json"], tmp_path))
    found = json.loads(started[-1].wait().output.splitlines()[-1])
    assert found["loss"] == pytest.approx(run.result["metrics"]["test_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("first", "sections", "words"),
    [
        ({"vocabulary": 9}, {}, "has a row for any key"),
        ({"sharded": False}, {}, "required, unless the layer has `sharded: true`"),
        ({"init": "xavier"}, {}, "starts from a number, or a gaussian"),
        ({"lr_mult": 2}, {}, "right shares the table ids with left"),
        ({"table": "a/b"}, {}, "cannot name a table"),
        ({"inputs": "label"}, {}, "the keys of left must be int64"),
        (
            {},
            {"optimizer": {"type": "sgd", "momentum": 0.9}},
            "not by sgd with momentum; give left one of those",
        ),
        ({}, {"cluster": {"server_memory": "lots"}}, "server_memory: must be a size of at least 1MB, such"),
        ({}, {"optimizer": "rmsprop"}, "not by rmsprop;"),
        ({}, {"sync": {"mode": "local"}}, "cannot train the table ids; set sync.mode to sync or async"),
    ],
)
def test_what_is_refused(first, sections, words, tmp_path):
    with pytest.raises(InputError, match=words):
        declare(load_job(str(write_job(tmp_path, first, **sections))).spec)


def test_a_stored_checkpoint_and_export_still_open(tmp_path, launch):
    stored = Path(shutil.copytree(STORED, tmp_path / "run"))
    job, folder = write_job(tmp_path), stored / "checkpoints" / "step-00000007"
    exported, saved = (StoredTable(own / "tables" / "ids").lookup(KEYS) for own in (stored, folder))
    assert np.array_equal(exported, saved)
    model = declare(load_job(str(job)).spec).model
    ids, own = model.tables
    for tables, words in [
        ((replace(ids, dim=4), own), "its table ids has rows of 3 values, not 4"),
        ((replace(ids, rule="sgd"), own), "its table ids is adagrad, not sgd"),
        ((ids,), "it has an extra table own"),
    ]:
        with pytest.raises(InputError, match=words):
            Checkpoint(folder).check_fits(replace(model, tables=tables))
    with pytest.raises(InputError, match="the run had the seed"):
        Checkpoint(folder).check_fits(replace(model, seed=model.seed + 1))

    (stored / "logs").mkdir()
    run = launch(job, "--resume", out=stored).wait()
    assert run.events("view")[-1]["step"] == 7
    check(run)
    (folder / "tables" / "ids" / "sum.npy").write_bytes(b"")
    with pytest.raises(Corrupt, match=r"tables/ids/sum\.npy does not match its checksum"):
        Checkpoint(folder)
    (folder / "tables" / "ids" / "sum.npy").unlink()
    with pytest.raises(Corrupt, match=r"^tables/ids/sum\.npy is missing"):
        Checkpoint(folder)


def test_a_full_server_ends_the_job_with_a_checkpoint(tmp_path, launch):
    np.save(tmp_path / "keys.npy", np.arange(40_000).reshape(400, 100))
    np.save(tmp_path / "labels.npy", np.zeros(400, "f4"))
    layers = [{**EMBEDDING, "name": "wide", "units": 30}, {"type": "flatten"}, {"type": "dense", "units": 1}]
    job = write_job(
        tmp_path,
        model={"layers": layers, "loss": "mse"},
        data={"train": {"inputs": "keys.npy", "labels": "labels.npy"}},
        train={"epochs": 1, "batch": 10},
        cluster={"workers": 1, "servers": 2, "gpus": "none", "server_memory": "2MB"},
    )
    run = launch(job).wait(1)
    steps = run.result["steps"]
    assert (
        "is out of memory: its tables take 2." in run.output
        and "cluster.server_memory is 2.0 MB" in run.output
    )
    assert run.result["reason"].endswith(f"a checkpoint holds step {steps}") and 10 < steps < 20
    assert len(StoredTable(run.out / f"checkpoints/step-{steps:08d}/tables/wide").keys) == 1000 * steps

    run = launch(job, "--resume", out=run.out, cluster__server_memory="1GB").wait()
    assert sorted(np.load(run.out / "tables/wide/keys.npy")) == list(range(40_000))
