"""The sentence on what limits a job, and its advice."""

import functools
import itertools
import re

import pytest
import yaml

from pscluster.common.model.tensors import Model, Sync
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.load import load_job
from pscluster.psserver.monitor.advice import Terms
from pscluster.psserver.monitor.bottleneck import limit
from pscluster.psserver.monitor.pace import PARTS

SET = {"inputs": "x.npy", "labels": "y.npy"}
ENGINE = {"model": {"layers": [{"type": "dense", "units": 2}]}, "data": {"train": SET}}
SCRIPT = JobSpec.model_validate({"script": "train.py"})


def worker(name, queued=0.0, host="a", share=8, speed=8.0, **parts):
    times = {"samples_per_second": speed, "step_seconds": 1.0, "queued_seconds": queued}
    return {"id": name, "host": host, "share": share, "clock": dict.fromkeys(PARTS, 0.0) | parts, **times}


def server(load=0.1, host="a"):
    return {"id": "s", "host": host, "load": load}


FAST, EXCHANGING = worker("v", computing=0.2, waiting=0.8), worker("w", computing=0.2, exchanging=0.8)
CASES = {
    "Computing limits the job: it takes 90%": (
        [worker("w", computing=0.9, exchanging=0.1), worker("v", computing=0.8, exchanging=0.1, waiting=0.1)],
        [server()],
    ),
    "Computing limits the job: it takes 100%": (
        [worker("w", computing=1), worker("v", share=0, waiting=1)],
        [],
    ),
    "Loading data limits the job: it takes 70%": ([worker("w", computing=0.3, loading=0.7)], []),
    "Loading data limits the job: it takes 72%": ([worker("w", 0.28, computing=0.28, loading=0.72)], []),
    "The script's work between steps limits": ([worker("w", computing=0.3, script=0.7)], [server()]),
    "w limits the job: it spends 100% of its time on computing, and v waits during 80%.": (
        [worker("w", computing=1), FAST],
        [server()],
    ),
    "w limits the job: it spends 80% of its time on loading": (
        [worker("w", computing=0.2, loading=0.8), FAST],
        [],
    ),
    "w limits the job: it spends 80% of its time on the script": (
        [worker("w", computing=0.2, script=0.8), FAST],
        [],
    ),
    "Waiting for other members limits": ([worker("w", computing=0.3, waiting=0.7)], [server()]),
    "s limits the job: it is busy 63%": ([EXCHANGING], [server(0.63)]),
    "The network limits the job: it takes 80%": ([EXCHANGING], [server(host="b")]),
    "The exchange with the servers limits": ([EXCHANGING], [server()]),
    "A lack of free cores on b limits": ([worker("w", 0.4, "b", computing=1), FAST], [server()]),
}


@pytest.mark.parametrize("sentence", CASES)
def test_each_cause(sentence):
    assert limit(*CASES[sentence], Terms(SCRIPT, Sync()), ended=False).startswith(sentence)


def test_a_slow_worker_that_holds_up_nobody_is_named_but_not_blamed():
    workers = [worker("w", speed=2, computing=0.2, script=0.8), worker("v", computing=0.9, exchanging=0.1)]
    sentence = limit(workers, [server()], Terms(SCRIPT, Sync("async")), ended=False)
    assert sentence == "Computing limits the job: it takes 90% of the time, and w is the slowest worker."


@pytest.mark.parametrize(
    ("sync", "expected", "cure"),
    [
        ({}, None, "; try sync.mode=auto."),
        ({}, ("sync, int8", 4.26), "auto, which should be about 4.3 times as fast (sync, int8)."),
        ({}, ("sync, exact", 1.0), "; try a larger batch in a new run."),
        ({"codec": "bf16"}, None, "; try `sync: {mode: auto}` with no other key there."),
        ({"mode": "local"}, None, "; try sync.mode=auto, in a new run."),
        ({"mode": "auto"}, None, "; auto is following it; if this lasts, try a larger batch in a new run."),
    ],
)
def test_the_cure_for_a_slow_network(sync, expected, cure):
    terms = Terms(JobSpec.model_validate({"script": "train.py", "sync": sync}), Sync(), lambda: expected)
    assert limit([EXCHANGING], [server(host="b")], terms, ended=False).endswith(cure)


JOBS = {
    "script": {"script": "train.py"},
    "engine": ENGINE,
    "never saved": ENGINE | {"checkpoint": {"every": 0}},
    "tested": ENGINE | {"data": {"train": SET, "test": SET}},
    "held out": ENGINE | {"data": {"train": SET, "holdout": 0.1}},
    "own cadence": ENGINE | {"data": {"train": SET, "test": SET | {"every": 5}}},
    "several sets": ENGINE | {"data": {"train": SET, "tests": {"a": SET | {"every": 5}, "b": SET}}},
    "local data": ENGINE | {"data": {"train": SET, "local": True}},
}
SYNCS = [
    {},
    {"codec": "int8", "exact_steps": 3},
    {"mode": "auto"},
    {"mode": "async"},
    {"mode": "async", "staleness": 2},
    {"mode": "local"},
    {"mode": "local", "overlap": True, "period": 8},
]


def settings_in(sentence):
    """Returns the `--set` of everything that looks like a key, with a large number if it has no value."""
    keys = re.findall(r"\b([a-z_]+(?:\.[a-z_]+)+)(?:=(\w+))?", sentence)
    sections = re.findall(r"`(\w+): (\{.*?\})`", sentence)
    return [f"{key}={value or 128}" for key, value in (*keys, *sections)]


@pytest.mark.parametrize("kind", JOBS)
def test_the_job_accepts_all_advice(tmp_path, kind):
    path, advised = tmp_path / "job.yaml", set()
    for name in ("train.py", *SET.values()):
        (tmp_path / name).touch()
    for sync in (own for own in SYNCS if kind != "local data" or own.get("mode") != "async"):
        path.write_text(yaml.safe_dump(JOBS[kind] | {"sync": sync}))
        spec, settings = load_job(str(path)).spec, set()
        in_force = spec.sync.declare(Model((), "sgd", 1000, 64, 640, 0, None)).sync
        for rows, gain in itertools.product(CASES.values(), (None, ("int8", 1.0), ("int8", 3.0))):
            terms = Terms(spec, in_force, functools.partial(lambda own: own, gain))
            settings.update(settings_in(limit(*rows, terms, ended=False)))
        for setting in settings:
            assert load_job(str(path), [setting]).spec != spec, setting
        advised |= {setting.partition("=")[0] for setting in settings}
    of_tests = {"tested": {"train.test_every"}, "held out": {"train.test_every"}}
    of_tests |= {
        "own cadence": {"data.test.every"},
        "several sets": {"train.test_every", "data.tests.a.every"},
    }
    assert {key for key in advised if "test" in key} == of_tests.get(kind, set())
    assert advised >= {"sync", "sync.mode", "cluster.servers"}


def test_an_ended_job_is_told_of_in_the_past():
    sentence = limit([worker("w", computing=1), FAST], [], Terms(SCRIPT, Sync()), ended=True)
    assert sentence == "w limited the job: it spent 100% of its time on computing, and v waited during 80%."


def test_nothing_is_claimed_before_a_step_is_timed():
    assert limit([worker("w", speed=0, computing=1)], [server()], Terms(SCRIPT, Sync()), ended=False) is None
