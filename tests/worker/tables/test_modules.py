"""The PyTorch modules under plain `python`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pscluster.torch as ps
from pscluster import InputError, JobFailed
from pscluster.common.spec.sync import SyncSpec
from pscluster.common.tables import memory
from pscluster.tables import StoredTable, initial_rows
from tests.harness import assert_close
from tests.worker.tables import recipe


@pytest.mark.parametrize("name", recipe.RECIPES)
def test_tables_train_as_sparse_embeddings_do(name, device, tmp_path):
    net, job = recipe.train(recipe.RECIPES[name], device)
    expected = recipe.expected(recipe.RECIPES[name])
    assert_close(recipe.values_of(net), expected)

    job.save(tmp_path / "model.safetensors")
    used = {int(recipe.POOL[index]) for sample in recipe.make_data() for index in sample[0]}
    assert sorted(np.load(tmp_path / "model.tables" / "users" / "keys.npy")) == sorted(used)
    assert 0 not in StoredTable(tmp_path / "model.tables" / "wide").keys
    loaded = recipe.Net(served=True).to(device)
    loaded.load_state_dict(net.state_dict())
    for table in (loaded.users, loaded.tags, loaded.wide):
        table.load(tmp_path / "model.tables")
    assert_close(recipe.values_of(loaded), expected)
    assert_close(recipe.values_of(copy.deepcopy(net)), expected)


def fit(model, loss, steps=2, **options):
    job = ps.join(model, **options)
    for _ in job.batches([0], batch=1, steps=steps):
        loss().backward()
        job.step()
    return job


def test_a_model_of_tables_needs_no_optimiser_and_modules_of_one_name_share_rows(device):
    options = {"optimizer": "sgd", "lr": 1.0, "std": 0, "mean": 2, "weight_decay": 0.5}
    one, bag = ps.Embedding("t", 2, **options), ps.EmbeddingBag("t", 2, mode="max", **options)
    frozen = ps.Embedding("frozen", 2, std=0).requires_grad_(False)
    keys = torch.tensor([[7, 7]], dtype=torch.int32)

    def loss():
        (100 * one(keys)).sum().backward()
        model.zero_grad()
        return (one(keys) + frozen(keys)).sum() + bag(keys).sum()

    model = nn.ModuleList([one, bag, frozen]).to(device)
    fit(model, loss, steps=1)
    assert one(torch.tensor([7, 8])).tolist() == [[2 - 3 - 1] * 2, [2, 2]]
    assert bag(keys).tolist() == [[-2, -2]]
    assert not frozen(keys).any()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_bags_and_batches_without_keys(mode, device):
    one, bag = ps.Embedding("one", 3), ps.EmbeddingBag("bag", 3, mode=mode)
    none = torch.zeros(0, dtype=torch.int64)
    outputs = lambda: [one(none), one(none.view(2, 0)), bag(none, torch.tensor([0, 0])), bag(none.view(2, 0))]  # noqa: E731
    job = fit(nn.ModuleList([one, bag]).to(device), lambda: sum(out.sum() for out in outputs()))
    assert job.steps_done == 2
    assert [tuple(out.shape) for out in outputs()] == [(0, 3), (2, 0, 3), (2, 3), (2, 3)]
    assert not any(out.any() for out in outputs())
    assert bag(torch.tensor([5]), torch.tensor([0, 0])).any(1).tolist() == [False, True]


def test_a_compiled_model_looks_rows_up():
    net = nn.Sequential(ps.Embedding("t", 2, "sgd", 1.0, std=0), nn.Flatten())
    compiled = torch.compile(net, backend="eager")
    fit(compiled, lambda: compiled(torch.tensor([[1, 2, 1]])).sum())
    assert net(torch.tensor([[1, 2]])).tolist() == [[-4, -4, -2, -2]]


def counter(name="t", **options):
    """Each use of a key lowers its row by one."""
    return ps.Embedding(name, 1, "sgd", 1.0, std=0, **options)


ONE = torch.tensor([1])


def test_a_table_outside_the_model_is_named_and_keeps_no_gradients(caplog):
    inside, outside = counter("inside"), counter("outside")
    fit(inside, lambda: (inside(ONE) + outside(ONE)).sum())
    assert [record.args for record in caplog.records] == [("outside",)]
    assert outside.take_gradients() is None and inside(ONE).item() == -2


def test_an_early_copy_reads_the_trained_rows_and_copies_may_train_apart():
    table = counter()
    average = copy.deepcopy(table)
    fit(table, lambda: table(ONE).sum())
    assert average(ONE).item() == -2

    template = counter()
    few, many = copy.deepcopy(template), copy.deepcopy(template)
    fit(few, lambda: few(ONE).sum(), steps=1)
    fit(many, lambda: many(ONE).sum(), steps=3)
    assert [own(ONE).item() for own in (template, few, many)] == [0, -1, -3]


def test_a_second_job_does_not_wipe_a_table():
    table = counter()
    fit(table, lambda: table(ONE).sum())
    with pytest.raises(InputError, match="belong to an earlier job"):
        ps.join(table)
    assert table(ONE).item() == -2


@pytest.mark.parametrize("reentrant", [True, False])
def test_lookups_around_a_recomputed_one_all_count(reentrant):
    table = counter()
    middle = lambda x: checkpoint(lambda x: x + table(ONE), x, use_reentrant=reentrant)  # noqa: E731
    fit(table, lambda: (middle(table(ONE)) + table(ONE)).sum(), steps=1)
    assert table(ONE).item() == -3


def test_a_table_beside_a_sparse_embedding_is_clipped_with_it():
    table, plain = counter(), nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    options = {"optimizer": torch.optim.SparseAdam(plain.parameters()), "clip_norm": 1.0}
    loss = lambda: (3 * table(ONE) + 2 * plain(ONE) + 2 * plain(ONE)).sum()  # noqa: E731
    fit(nn.ModuleList([table, plain]), loss, steps=1, **options)
    assert table(ONE).item() == pytest.approx(-3 / 5)


def test_a_rate_is_set_on_all_of_a_tables_modules_and_before_the_step():
    model = nn.ModuleList([counter(), counter()])
    with pytest.raises(InputError, match="the modules of the table t differ in lr"):
        fit(model, lambda: setattr(model[1], "lr", 0.5) or model[1](ONE).sum())
    job = ps.join(table := counter())
    with pytest.raises(InputError, match=r"was changed after job\.step"):
        for _ in job.batches([0], batch=1, steps=2):
            job.step(weight=0)
            table.lr /= 2


def test_a_data_loaders_process_reads_no_stale_rows():
    job = ps.join(table := counter())
    with pytest.raises(InputError, match="only the script's own process can read the table t"):
        next(job.batches([0], batch=1, steps=1, num_workers=1, collate_fn=lambda _: table(ONE).detach()))


def test_numbered_saves_keep_their_own_tables(tmp_path):
    job = ps.join(table := counter())
    for _ in job.batches([0], batch=1, steps=2):
        table(ONE).sum().backward()
        job.step()
        job.save(tmp_path / f"model.{job.steps_done}")
    assert [StoredTable(tmp_path / f"model.{n}.tables/t").lookup(1).item() for n in (1, 2)] == [-1, -2]


def test_keys_and_sizes_of_any_integer_type():
    table, keys = ps.Embedding("t", np.int64(2), padding_idx=np.int64(9)), [[0, -1], [5, -(2**31)]]
    expected = table(torch.tensor(keys)).tolist()
    for given in (keys, np.array(keys, np.int32), np.array(keys).view(np.uint64), np.asfortranarray(keys)):
        assert initial_rows(table.spec, 0, given).tolist() == expected
        assert table(torch.as_tensor(given)).tolist() == expected
    with pytest.raises(InputError, match="must be whole numbers"):
        initial_rows(table.spec, 0, [1.0])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: ps.Embedding("t", 2)(torch.tensor([1.0])),
            "whole numbers, not torch.float32; keep them as int64",
        ),
        (lambda: ps.Embedding("t", 2)([1]), "whole numbers, not a list"),
        (lambda: ps.Embedding(1000, 16), "1000 cannot name a table"),
        (lambda: ps.Embedding("../t", 2), "cannot name a table"),
        (lambda: ps.Embedding("t", 0), "must have 1 to 65536 values"),
        (lambda: ps.Embedding("t", 2, "rmsprop"), "must be sgd, adagrad or adam"),
        (lambda: ps.Embedding("t", 2, lr=float("nan")), "lr of the table t must be a finite number"),
        (lambda: ps.Embedding("t", 2, "sgd", momentum=0.9), "no option momentum; those of sgd are"),
        (lambda: ps.Embedding("t", 2, "adam", betas=(0.9, 1)), "from 0 to below 1"),
        (lambda: ps.Embedding("t", 2, eps=0), "eps of the table t must be above 0"),
        (lambda: ps.EmbeddingBag("t", 2, mode="median"), "must be sum, mean or max"),
        (lambda: ps.Embedding("t", 2).load("nowhere"), "cannot read nowhere/t/table.json"),
        (
            lambda: ps.join(nn.Sequential(ps.Embedding("t", 2), ps.Embedding("t", 3))),
            "two tables are called t",
        ),
        (
            lambda: ps.join(nn.Sequential(ps.Embedding("t", 2), nn.Linear(2, 2))),
            "needs the model's optimiser",
        ),
    ],
)
def test_what_is_refused(make, words):
    with pytest.raises(InputError, match=words):
        make()


def test_local_mode_is_refused():
    job = ps.join(ps.Embedding("t", 2))
    job._participant.sync = SyncSpec(mode="local")
    with pytest.raises(InputError, match=r"cannot train the table t; set sync\.mode to sync or async"):
        job.batches([0], steps=1)


def test_a_full_machine_ends_the_loop(monkeypatch):
    monkeypatch.setattr(memory, "LOOK_EVERY_BYTES", 1)
    monkeypatch.setattr(memory, "RESERVE", 1.0)
    table = ps.Embedding("t", 2)
    with pytest.raises(JobFailed, match="the tables have filled this machine's memory"):
        fit(table, lambda: table(torch.arange(9)).sum())
