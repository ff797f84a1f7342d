"""Refusals and small behaviours, in this process. They are the same under ps-launch."""

import copy
import math
import re

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset

import pscluster.torch as ps
from pscluster import InputError, JobFailed

DATA = torch.linspace(-1, 1, 40).view(10, 4)
schedulers = optim.lr_scheduler


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


def sgd(model, **options):
    return optim.SGD(model.parameters(), lr=0.1, **options)


def train(job, model, steps=3, before=None, after=None, **options):
    for x in job.batches(DATA, **{"batch": 10, "steps": steps, **options}):
        model(x).square().mean().backward()
        if before:
            before()
        job.step()
        if after:
            after()


class MyAdam(optim.Adam):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)

    def __len__(self):
        return 3


class Extra(nn.Linear):
    def get_extra_state(self):
        return {}


def stepped(model):
    optimizer = optim.Adam(model.parameters())
    model(DATA).sum().backward()
    optimizer.step()
    return optimizer


def with_scheduler(model, make, passed=True):
    optimizer = sgd(model)
    scheduler = make(optimizer)
    return ps.join(model, optimizer, scheduler=scheduler if passed else None)


def holding(value):
    def make(optimizer):
        scheduler = schedulers.StepLR(optimizer, 1)
        scheduler.table = value
        return scheduler

    return make


def mixed(model):
    return optim.Adam([{"params": model[0].parameters(), "amsgrad": True}, {"params": model[2].parameters()}])


NOT_FOR_SERVERS = {
    "LBFGS; use one of .* AdamW.*sync.mode to local": lambda m: optim.LBFGS(m.parameters()),
    "MyAdam": lambda m: MyAdam(m.parameters()),
    "option maximize; negate the loss": lambda m: sgd(m, maximize=True),
    "option differentiable": lambda m: sgd(m, differentiable=True),
    "amsgrad differs between parameter groups": mixed,
    "state from earlier steps.*--resume": stepped,
}


@pytest.mark.parametrize("words", NOT_FOR_SERVERS)
def test_what_the_servers_cannot_run_is_named_but_may_train_alone(words, model, caplog):
    ps.join(model, NOT_FOR_SERVERS[words](model))
    assert re.search(f"ps-launch would refuse it.*{words}", caplog.text)


REFUSALS = {
    r"shape \[1, 3\] that is not the model's": lambda m: ps.join(m[0], sgd(m)),
    "0.weight is torch.bfloat16.*autocast": lambda m: ps.join(m.bfloat16(), sgd(m)),
    "remove the DataParallel": lambda m: ps.join(nn.DataParallel(m), sgd(m)),
    "SyncBatchNorm": lambda m: ps.join(m.append(nn.SyncBatchNorm(1)), sgd(m)),
    "3.weight has no values yet": lambda m: ps.join(m.append(nn.LazyLinear(2)), sgd(m)),
    "3._extra_state.*make it a buffer": lambda m: ps.join(m.append(Extra(1, 1)), sgd(m)),
    "clip_norm must be": lambda m: ps.join(m, sgd(m), clip_norm=0),
    "ReduceLROnPlateau": lambda m: with_scheduler(m, schedulers.ReduceLROnPlateau),
    "has a scheduler; pass it": lambda m: with_scheduler(m, lambda o: schedulers.StepLR(o, 1), passed=False),
    "of the optimiser that join": lambda m: with_scheduler(m, lambda _: schedulers.StepLR(sgd(m), 1)),
    "scheduler.table is a set": lambda m: with_scheduler(m, holding({1})),
    "there is room for 9220": lambda m: with_scheduler(m, holding([0.123456] * 2000)),
    "Stream is an IterableDataset.*__getitem__": lambda m: ps.join(m, sgd(m)).batches(Stream()),
    "loader.dataset": lambda m: ps.join(m, sgd(m)).batches(DataLoader(DATA)),
    "batch_size: use batch=": lambda m: ps.join(m, sgd(m)).batches(DATA, batch_size=2),
    "sampler: the job picks": lambda m: ps.join(m, sgd(m)).batches(DATA, sampler=[1]),
    "the dataset is empty": lambda m: ps.join(m, sgd(m)).batches([]),
    "drop_last leaves nothing": lambda m: ps.join(m, sgd(m)).batches(DATA, batch=11, drop_last=True),
    "`steps` or `epochs`": lambda m: ps.join(m, sgd(m)).batches(DATA, steps=1, epochs=1),
    "belongs inside the loop": lambda m: ps.join(m, sgd(m)).step(),
    "every batch needs its job.step": lambda m: list(ps.join(m, sgd(m)).batches(DATA)),
    "records 'loss' itself": lambda m: ps.join(m, sgd(m)).log(loss=1),
    "cannot log best: it is a Tensor": lambda m: ps.join(m, sgd(m)).log(best=DATA),
    r"scaler.scale\(loss\)": lambda m: train(ps.join(m, sgd(m), scaler=torch.amp.GradScaler("cpu")), m),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusals_name_the_thing_and_the_cure(words, model):
    with pytest.raises(InputError, match=words):
        REFUSALS[words](model)


def test_lines_that_should_have_left_the_loop_are_refused(model):
    def attempt(words, when, line):
        optimizer = sgd(model)
        scheduler = schedulers.StepLR(optimizer, 100)
        job = ps.join(model, optimizer, scheduler=scheduler)
        with pytest.raises(InputError, match=words):
            train(job, model, **{when: lambda: line(job, optimizer, scheduler)})

    attempt("takes its place", "before", lambda job, o, s: o.step())
    attempt("no parameter has a gradient", "before", lambda job, o, s: o.zero_grad())
    attempt("changed after job.step", "after", lambda job, o, s: s.step())
    attempt("once for each batch", "after", lambda job, o, s: job.step())
    attempt("call it once", "after", lambda job, o, s: job.batches(DATA))
    attempt("a weight must be a finite number", "before", lambda job, o, s: job.step(weight=math.nan))
    attempt(
        "start with a momentum above 0", "before", lambda job, o, s: o.param_groups[0].update(momentum=0.9)
    )
    attempt("groups changed", "before", lambda job, o, s: o.add_param_group({"params": torch.zeros(1)}))


def test_a_scaler_that_join_was_not_given_is_refused(model):
    job, scaler = ps.join(model, sgd(model)), torch.amp.GradScaler("cpu")
    with pytest.raises(InputError, match="scaler=scaler"):
        for x in job.batches(DATA):
            scaler.scale(model(x).mean()).backward()
            job.step()


def test_clipping_in_the_loop_is_warned_of(model, caplog):
    job = ps.join(model, sgd(model))
    for x in job.batches(DATA, steps=2):
        model(x).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        job.step()
    assert caplog.text.count("clip_norm=") == 1


@pytest.mark.parametrize("scaled", [False, True])
def test_a_gradient_that_is_never_finite_fails_the_job(model, scaled):
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    job, before = ps.join(model, sgd(model), scaler=scaler), copy.deepcopy(model.state_dict())
    with pytest.raises(JobFailed, match="not finite"):
        for x in job.batches(DATA):
            scaler.scale(model(x).mean() * math.nan).backward()
            job.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_alone_it_is_the_plain_loop_bit_for_bit_with_dropout_too(model):
    model.insert(1, nn.Dropout())
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    train(ps.join(model, optim.AdamW(model.parameters())), model, steps=5, batch=2, shuffle=False)
    torch.manual_seed(1)
    optimizer = optim.AdamW(twin.parameters())
    for x in DataLoader(DATA, 2):
        twin(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_parts_of_1_7_and_24_tokens_equal_one_batch_of_32_with_a_sparse_gradient():
    model, tokens = nn.Embedding(9, 2, sparse=True), torch.arange(32) % 9
    twin = copy.deepcopy(model)
    job, stepped = ps.join(model, sgd(model)), []
    for (part,) in job.batches(tokens.split([1, 7, 0, 24]), steps=1, micro_batch=1, collate_fn=list):
        model(part).square().mean().backward()
        stepped.append(job.step(weight=len(part)))
    twin(tokens).square().mean().backward()
    sgd(twin).step()
    assert stepped == [False, False, False, True]
    torch.testing.assert_close(model.weight, twin.weight)
