"""Refusals and small behaviours, in this process. They are the same under ps-launch."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import pscluster.torch as ps
from pscluster import InputError, JobFailed

DATA = torch.linspace(-1, 1, 40).view(10, 4)
schedulers = optim.lr_scheduler
SERVERS, WORKERS = ({"cluster": {"update": site}} for site in ("servers", "workers"))
ASYNC = {"sync": {"mode": "async"}}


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
    schedulers = [make(optimizer)]
    return ps.join(model, optimizer, scheduler=schedulers if passed else None).batches(DATA)


def holding(value):
    def make(optimizer):
        scheduler = schedulers.StepLR(optimizer, 1)
        scheduler.table = value
        return scheduler

    return make


def mixed(model):
    return optim.Adam([{"params": model[0].parameters(), "amsgrad": True}, {"params": model[2].parameters()}])


NOT_FOR_SERVERS = {
    "LBFGS; use one of .* AdamW.*local mode": lambda m: optim.LBFGS(m.parameters()),
    "MyAdam": lambda m: MyAdam(m.parameters()),
    "option maximize; negate the loss": lambda m: sgd(m, maximize=True),
    "option differentiable": lambda m: sgd(m, differentiable=True),
    "amsgrad differs between parameter groups": mixed,
    "state from earlier steps.*--resume": stepped,
    "one optimiser, not 2": lambda m: [sgd(m[0]), sgd(m[2])],
    r"shape \[3, 4\] is torch.bfloat16.*autocast": lambda m: sgd(m.bfloat16()),
}


@pytest.mark.parametrize("words", NOT_FOR_SERVERS)
def test_what_the_servers_cannot_run_is_named_and_runs_on_the_workers(words, model, job_keys):
    optimizer = NOT_FOR_SERVERS[words](model)
    job_keys(cluster={"update": "servers"})
    with pytest.raises(InputError, match=words):
        ps.join(model, optimizer)
    job_keys()
    assert len(next(ps.join(model, optimizer).batches(DATA, batch=2))) == 2


REFUSALS = {
    r"shape \[1, 3\] that is not the model's": lambda m: ps.join(m[0], sgd(m)),
    "remove the DataParallel": lambda m: ps.join(nn.DataParallel(m), sgd(m)),
    "SyncBatchNorm": lambda m: ps.join(m.append(nn.SyncBatchNorm(1)), sgd(m)),
    "3.weight has no values yet": lambda m: ps.join(m.append(nn.LazyLinear(2)), sgd(m)),
    "3._extra_state.*make it a buffer": lambda m: ps.join(m.append(Extra(1, 1)), sgd(m)),
    "clip_norm must be": lambda m: ps.join(m, sgd(m), clip_norm=0),
    "has a scheduler; pass it": lambda m: with_scheduler(m, lambda o: schedulers.StepLR(o, 1), passed=False),
    "of the optimiser that join": lambda m: with_scheduler(m, lambda _: schedulers.StepLR(sgd(m), 1)),
    "scheduler.table is a range": lambda m: with_scheduler(m, holding(range(1))),
    "shuffle does not apply": lambda m: ps.join(m, sgd(m)).batches(Stream(), batch=2, shuffle=True),
    "a stream has no epochs": lambda m: ps.join(m, sgd(m)).batches(Stream(), batch=2, epochs=2),
    "batch=.*batched=True": lambda m: ps.join(m, sgd(m)).batches(Stream()),
    "is for a stream": lambda m: ps.join(m, sgd(m)).batches(DATA, batched=True),
    "one row for each": lambda m: next(ps.join(m, sgd(m)).batches(iter([(DATA, 1)]), batched=True)),
    "no batch with a DataLoader": lambda m: ps.join(m, sgd(m)).batches(DataLoader(DATA), batch=2),
    "batch_size=None": lambda m: ps.join(m, sgd(m)).batches(DataLoader(DATA, None)),
    "remove the DistributedSampler": lambda m: ps.join(m, sgd(m)).batches(
        DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0))
    ),
    "remove micro_batch": lambda m: ps.join(m, sgd(m)).batches(DATA, pieces=2, micro_batch=2),
    "export must be": lambda m: ps.join(m, sgd(m), export="lora"),
    "has no state_dict.*job.state": lambda m: ps.join(m, sgd(m), state={"best": 1.0}),
    "names 'mean', which is no buffer": lambda m: ps.join(m, sgd(m), averaged=["mean"]),
    "an optimiser that join.. was not": lambda m: ps.join(m, sgd(m)).step(optimizer=sgd(m)),
    "let it give a dict": lambda m: ps.join(m, sgd(m)).evaluate(DATA, m),
    "the figure y is not one number": lambda m: ps.join(m, sgd(m)).evaluate(DATA, lambda x: {"y": m(x)}),
    "needs a set with a length": lambda m: ps.join(m, sgd(m)).evaluate(Stream(), dict),
    "batch_size: use batch=": lambda m: ps.join(m, sgd(m)).batches(DATA, batch_size=2),
    "sampler: make a DataLoader": lambda m: ps.join(m, sgd(m)).batches(DATA, sampler=[1]),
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


@pytest.mark.parametrize(
    ("words", "keys", "script"),
    [
        ("there is room for 9220", SERVERS, lambda m: with_scheduler(m, holding([0.123456] * 2000))),
        ("ReduceLROnPlateau.*sync.mode", ASYNC, lambda m: with_scheduler(m, schedulers.ReduceLROnPlateau)),
        ("job.state needs.*sync.mode", ASYNC, lambda m: ps.join(m, sgd(m)).state),
        ("no stream; set sync.mode", ASYNC, lambda m: ps.join(m, sgd(m)).batches(Stream(), batch=2)),
        ("does not go with sync.mode", WORKERS | ASYNC, lambda m: ps.join(m, sgd(m))),
    ],
)
def test_what_needs_other_keys_names_them(words, keys, script, model, job_keys):
    with pytest.raises(InputError, match=words):
        job_keys(**keys)
        script(model)


@pytest.mark.parametrize("site", ["servers", "workers"])
def test_lines_that_should_have_left_the_loop_are_refused(model, site, job_keys):
    job_keys(cluster={"update": site})

    def attempt(words, when, line):
        optimizer = sgd(model)
        scheduler = schedulers.StepLR(optimizer, 100)
        job = ps.join(model, optimizer, scheduler=scheduler)
        with pytest.raises(InputError, match=words):
            train(job, model, **{when: lambda: line(job, optimizer, scheduler)})

    attempt("takes its place", "before", lambda job, o, s: o.step())
    attempt("no parameter has a gradient", "before", lambda job, o, s: o.zero_grad())
    attempt("steps the scheduler", "after", lambda job, o, s: s.step())
    attempt("once for each batch", "after", lambda job, o, s: job.step())
    attempt("inside a loop over|a second loop", "after", lambda job, o, s: job.batches(DATA))
    attempt("a weight must be a finite number", "before", lambda job, o, s: job.step(weight=math.nan))
    if site == "workers":
        return
    attempt("changed after job.step", "after", lambda job, o, s: o.param_groups[0].update(lr=0.5))
    attempt(
        "start with a momentum above 0", "before", lambda job, o, s: o.param_groups[0].update(momentum=0.9)
    )
    attempt("groups changed", "before", lambda job, o, s: o.add_param_group({"params": torch.zeros(1)}))


def test_a_scheduler_that_nobody_steps_is_named_once(model, caplog):
    optimizer = sgd(model)
    forgotten, stepped = schedulers.StepLR(optimizer, 1), schedulers.ExponentialLR(optimizer, 0.9)
    job = ps.join(model, optimizer)
    for _ in range(3):
        train(job, model, 1)
        stepped.step()
    assert forgotten.last_epoch == 0
    assert caplog.text.count("has not been stepped") == 1 and "variable forgotten" in caplog.text


@pytest.mark.parametrize("in_loader", [False, True])
def test_a_stream_of_whole_batches_is_split_by_rows(model, in_loader):
    class Batches(IterableDataset):
        def __iter__(self):
            return ({"x": x} for x in DATA.split([7, 3]))

    twin, job, sizes = copy.deepcopy(model), ps.join(model, sgd(model)), []
    stream = DataLoader(Batches(), None) if in_loader else iter(Batches())
    assert job.is_chief
    for batch in job.batches(stream, batched=not in_loader, micro_batch=4):
        sizes.append(len(batch["x"]))
        model(batch["x"]).square().mean().backward()
        job.step()
    for batch in Batches():
        twin(batch["x"]).square().mean().backward()
        sgd(twin).step(), twin.zero_grad()
    assert sizes == [4, 3, 3]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_an_optimiser_that_join_was_not_given_is_refused(model):
    job, critic = ps.join(model, sgd(model)), nn.Linear(1, 1)
    with pytest.raises(InputError, match=r"a SGD that the job does not know.*job.step\(optimizer="):
        train(job, model, before=sgd(critic).step, micro_batch=5)


def test_a_scaler_that_join_was_not_given_is_refused(model):
    job, scaler = ps.join(model, sgd(model)), torch.amp.GradScaler("cpu")
    with pytest.raises(InputError, match="scaler=scaler"):
        for x in job.batches(DATA):
            scaler.scale(model(x).mean()).backward()
            job.step()


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_clipping_in_the_loop_clips_the_whole_batchs_gradient(model, micro_batch):
    twin = copy.deepcopy(model)
    job = ps.join(model, sgd(model))
    train(job, model, 1, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01), micro_batch=micro_batch)
    twin(DATA).square().mean().backward()
    assert nn.utils.clip_grad_norm_(twin.parameters(), 0.01) > 0.1
    sgd(twin).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-7)


def test_clipping_a_part_for_the_servers_is_refused(model, job_keys):
    job_keys(**SERVERS)
    with pytest.raises(InputError, match="clip_norm="):
        job = ps.join(model, sgd(model))
        train(job, model, 1, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01), micro_batch=3)


@pytest.mark.parametrize("step", [0, 7])
def test_an_edit_of_a_parts_gradient_is_refused_in_any_step_and_its_cure_works(model, step):
    def edit(*_):
        if job.steps_done == step:
            model[0].weight.grad.data.sign_()

    twin, cured = copy.deepcopy(model), copy.deepcopy(model)
    job = ps.join(model, sgd(model))
    with pytest.raises(InputError, match=r"gradient of 0\.weight was edited.*register_step_pre_hook"):
        train(job, model, 9, edit, micro_batch=4)
    assert job.steps_done == step
    for model, micro_batch in ((twin, None), (cured, 4)):
        (optimizer := sgd(model)).register_step_pre_hook(edit)
        train(job := ps.join(model, optimizer), model, 9, micro_batch=micro_batch)
    torch.testing.assert_close(cured.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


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
