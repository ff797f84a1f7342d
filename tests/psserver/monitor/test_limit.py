import pytest

from pscluster.common.model.tensors import Sync
from pscluster.psserver.monitor.bottleneck import limit


def worker(name, compute, wait, queued=0.0, host="a", share=8):
    times = {"compute_seconds": compute, "wait_seconds": wait, "queued_seconds": queued}
    return {"id": name, "host": host, "share": share, **times}


def server(load=0.1, host="a"):
    return {"id": "s", "host": host, "load": load}


CASES = {
    "Computing limits the job: it takes 90%": ([worker("w", 9, 1), worker("v", 8, 2)], [server()], 0),
    "Computing limits the job: it takes 100%": ([worker("w", 9, 0), worker("idle", 1, 8, share=0)], [], 0),
    "w limits the job: it computes 3.0 times as long as v": ([worker("w", 9, 1), worker("v", 3, 7)], [], 0),
    "s limits the job: it is busy 63%": ([worker("w", 2, 8)], [server(0.63)], 0),
    "The network limits the job: it takes 80%": ([worker("w", 2, 8, queued=1)], [server(host="b")], 0),
    "The exchange with the servers limits": ([worker("w", 2, 8)], [server()], 0),
    "A lack of free cores on b limits": ([worker("w", 9, 1, 4, "b"), worker("v", 5, 5)], [server()], 0),
    "Testing limits the job: it takes 70%": ([worker("w", 9, 1)], [server()], 0.7),
}


@pytest.mark.parametrize("sentence", CASES)
def test_each_cause(sentence):
    assert limit(*CASES[sentence], Sync(), ended=False).startswith(sentence)


@pytest.mark.parametrize(
    ("sync", "cure"),
    [
        (Sync(), "sync.codec=bf16"),
        (Sync(codec="bf16"), "sync.codec=int8"),
        (Sync("async", "onebit"), "sync.mode=local"),
        (Sync("local", "onebit"), "raise sync.period"),
    ],
)
def test_a_slow_network_names_the_next_setting_to_try(sync, cure):
    assert cure in limit([worker("w", 2, 8)], [server(host="b")], 0, sync, ended=False)


def test_an_ended_job_is_told_of_in_the_past():
    sentence = limit([worker("w", 9, 1)], [], 0, Sync(), ended=True)
    assert sentence == "Computing limited the job: it took 90% of each step."


def test_nothing_is_claimed_before_a_step_is_timed():
    assert limit([worker("w", 0, 0)], [server()], 0, Sync(), ended=False) is None
