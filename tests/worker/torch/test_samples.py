"""Samples are what one process would have read: whoever reads them, and whatever generator they draw from."""

import functools
import random
import textwrap
import types

import numpy as np
import pytest
import torch

import pscluster.torch as ps
from pscluster.worker.torch.data.checksums import sample_marks
from pscluster.worker.torch.data.dataset_variables import DatasetVariables, Watch

SHARED = np.random.default_rng(7)


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.own = np.random.RandomState(7)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        draws = random.random(), np.random.rand(), torch.rand(()).item(), self.own.rand(), SHARED.random()
        return torch.tensor(draws, dtype=torch.float64)


def read(dataset, each_step=lambda job: None, **options):
    """The batches of a job of this process alone."""
    model = torch.nn.Linear(1, 1)
    job, batches = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1)), []
    for batch in job.batches(dataset, **{"batch": 12, "epochs": 2} | options):
        batches.append(batch)
        job.step(weight=0)
        each_step(job)
    return batches


def test_draws_depend_only_on_the_seed_and_the_position():
    draws = torch.cat(read(Noisy()))
    assert draws.shape == (48, 5) and len(draws.unique()) == 48 * 5
    for options in ({"micro_batch": 5}, {"num_workers": 2}, {"batch": 8}):
        assert torch.equal(torch.cat(read(Noisy(), **options)), draws)
    assert torch.equal(torch.cat(read(torch.utils.data.Subset(Noisy(), range(24)))), draws)
    assert not torch.isin(torch.cat(read(Noisy(), seed=1)), draws).any()


def test_a_generator_is_found_however_the_dataset_reaches_it():
    def build():
        hidden = functools.partial(lambda own: own.random(), random.Random(7))
        helpers = {"list": [types.SimpleNamespace(torch=torch.Generator().manual_seed(7))]}

        class Roundabout(Noisy):
            def draw(self):
                return [hidden(), *(SHARED.random() for _ in "a")]

            def __getitem__(self, index):
                last = torch.rand((), generator=self.helpers["list"][0].torch, dtype=float)
                return torch.tensor([*self.draw(), last], dtype=float)

        dataset = Roundabout()
        dataset.helpers = helpers
        return dataset

    draws = torch.cat(read(build()))
    assert torch.equal(torch.cat(read(build(), num_workers=2)), draws) and len(draws.unique()) == 48 * 3


def test_samples_that_vary_by_themselves_are_not_compared():
    steady, flips = (1.0, 1.0), [(2.0, 2.0), (-2.0, 2.0)]
    marks = sample_marks({0: [[flips[0], steady]] * 3, 9: [[flip, steady] for flip in flips]})
    assert [words.split(";")[0] for words, *_ in marks] == [
        f"sample {index} of its dataset differs (in part 2)" for index in (0, 9)
    ]


def test_only_a_change_of_what_the_datasets_code_names_restarts_its_processes():
    class Configured(Noisy):
        def __getitem__(self, index):
            return self.args.noise, self.size, self.options["crop"]

    dataset = Configured()
    dataset.args, dataset.options = types.SimpleNamespace(noise=1, progress=0), {"crop": 1}
    for change, noticed in [
        (lambda: setattr(dataset, "size", tuple([8] * 2)), False),
        (lambda: setattr(dataset.args, "progress", 1), False),
        (lambda: setattr(dataset.args, "noise", 2), True),
        (lambda: dataset.options.update(crop=2), True),
    ]:
        dataset.size = (8, 8)
        watch = Watch(DatasetVariables(dataset))
        change()
        assert watch.changed == noticed


def test_a_generator_that_is_first_drawn_from_late_is_seeded_too():
    class Rare(Noisy):
        def __getitem__(self, index):
            return random.random() if index in (14, 20) else 0.0

    draws = [torch.cat(read(Rare(), shuffle=False, micro_batch=size)) for size in (12, 1)]
    assert torch.equal(*draws) and len(draws[0].unique()) == 5


def test_reading_leaves_the_scripts_generators_alone():
    random.seed(1)
    np.random.seed(1)
    expected = random.Random(1).random(), np.random.RandomState(1).rand()
    read(Noisy(), collate_fn=lambda samples: random.random())
    assert (random.random(), np.random.rand()) == expected


def test_a_collate_function_draws_anew_for_each_pass_in_any_process():
    options = {"collate_fn": lambda samples: np.random.rand(), "micro_batch": 6}
    draws = read(torch.zeros(24), **options)
    assert len(set(draws)) == 8 and read(torch.zeros(24), num_workers=2, **options) == draws


def test_a_dataset_that_makes_whole_batches_gets_them():
    class Whole(Noisy):
        def __getitems__(self, indices):
            return torch.rand(len(indices))

    batches = read(Whole(), collate_fn=lambda batch: batch)
    assert [len(batch) for batch in batches] == [12] * 4 and len(torch.cat(batches).unique()) == 48


def test_loader_processes_see_what_the_script_changes():
    class Scaled:
        factor = 1

        def __call__(self, value):
            return value * self.factor

    class Epochs(Noisy):
        def __init__(self):
            self.epoch, self.transforms = 0, [Scaled()]

        def __getitem__(self, index):
            return self.transforms[0](self.epoch + self.offset)

    def change(job):
        dataset.epoch = job.epoch
        if job.steps_done == 3:
            dataset.transforms[0].factor = 10

    def start_process(_):
        torch.utils.data.get_worker_info().dataset.offset = 1

    dataset = Epochs()
    batches = read(dataset, change, num_workers=1, worker_init_fn=start_process)
    assert [batch.unique().item() for batch in batches] == [1, 1, 2, 20]


HEAD = """
import os, random, sys
import numpy as np
import torch
import pscluster.torch as ps
from pscluster.worker.script.participant import participant

me = participant().session.me.name
model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout(0))
data = torch.arange(24.0)
"""
LOOP = """
job = ps.join(model, torch.optim.SGD(model.parameters(), lr=1e-3))
for x in job.batches(data, batch=12, steps={steps}, **{options}):
    {body}
    model(x.reshape(-1, 1).float()).mean().backward()
    job.step()
"""


def script(before, body="", steps=4, **options):
    return HEAD + textwrap.dedent(before) + LOOP.format(body=body, steps=steps, options=options)


def printed(run, word):
    return [line.split(f"] {word} ")[1] for line in run.output.splitlines() if f"] {word} " in line]


@pytest.mark.parametrize("processes", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_workers_with_the_usual_seeds_draw_what_one_worker_draws(launch, script_job, processes):
    before = """
        random.seed(7); np.random.seed(7); torch.manual_seed(7)
        class Noisy:
            def __len__(self): return 24
            def __getitem__(self, i):
                return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=float)
        data = Noisy()
    """
    body = "[print('draw', *row) for row in x.tolist()]; print('loop', np.random.rand(), random.random())"
    run = launch(script_job(script(before, body, num_workers=processes), cluster={"workers": 2})).wait()
    expected = [" ".join(map(str, row[:3])) for row in torch.cat(read(Noisy())).tolist()]
    assert sorted(printed(run, "draw")) == sorted(expected)
    numpy_draws, python_draws = zip(*map(str.split, printed(run, "loop")), strict=True)
    assert (len(set(numpy_draws)), len(set(python_draws))) == (8, 4)


def test_an_unseeded_script_is_one_script_on_all_workers_and_after_a_resume(launch, script_job, monkeypatch):
    before = """
        data = torch.utils.data.random_split(data, [12, 12])[0]
        print("made", data.indices, random.random(), np.random.rand(), list(set("abcdefghij")))
    """
    job = script_job(script(before), cluster={"workers": 2})
    first = launch(job).wait()
    another = launch(job, cluster__workers=1).wait()
    monkeypatch.delenv("PYTHONPATH")  # The resumed worker imports PyTorch itself, and gets the same seed.
    resumed = launch(job, "--resume", out=first.out, train__steps=6, cluster__workers=1).wait()
    assert printed(first, "made") == 2 * printed(resumed, "made") != 2 * printed(another, "made")


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("data = data.roll(int(me[-1]))", "sample 0 of its dataset differs"),
        pytest.param(
            "model[0].register_buffer('basis', torch.tensor(np.random.default_rng().random(50)), False)",
            "its tensor 0.basis differs",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_workers_that_differ_in_what_is_never_sent_are_refused(launch, script_job, before, words):
    assert words in launch(script_job(script(before), cluster={"workers": 2})).wait(1).result["reason"]


def test_a_layers_mode_reaches_a_restarted_worker_and_may_not_differ(launch, script_job):
    body = "; ".join(
        [
            "job.steps_done == 1 and model[1].eval()",
            "job.steps_done == 3 and not os.path.exists(me) and (os.mkdir(me), os.kill(os.getpid(), 9))",
            "model[1].training and print('mode', job.steps_done, True)",
            "job.steps_done >= 5 and model[0].train(job.is_chief)",
        ]
    )
    run = launch(script_job(script("", body, steps=10**6), cluster={"workers": 2})).wait(1)
    assert len(run.events("restarted")) == 2 and "call model.train() after" in run.result["reason"]
    assert {line for line in printed(run, "mode") if line.endswith("True")} == {"0 True"}
