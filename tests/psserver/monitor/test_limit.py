import pytest

from pscluster.common.model.tensors import Sync
from pscluster.psserver.monitor.bottleneck import Terms, limit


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
    assert limit(*CASES[sentence], Terms(Sync()), ended=False).startswith(sentence)


@pytest.mark.parametrize(
    ("terms", "cure"),
    [
        (Terms(Sync()), "; try sync.mode=auto."),
        (
            Terms(Sync(), False, lambda: ("sync, int8", 4.26)),
            "auto, which should be about 4.3 times as fast (sync, int8).",
        ),
        (Terms(Sync(), False, lambda: ("sync, exact", 1.0)), "; try a larger train.batch."),
        (Terms(Sync(), True, lambda: ("sync, exact", 1.0)), "; try a larger batch."),
        (Terms(Sync(codec="bf16")), "; try `sync: {mode: auto}` with no other key there."),
        (Terms(Sync("local")), "; try `sync: {mode: auto}` with no other key there."),
        (Terms(Sync(auto=True)), "; auto is following it; if this lasts, try a larger train.batch."),
    ],
)
def test_a_slow_network_names_a_setting_that_the_job_accepts(terms, cure):
    assert limit([worker("w", 2, 8)], [server(host="b")], 0, terms, ended=False).endswith(cure)


def test_a_script_is_not_told_to_set_a_key_of_the_layer_engine():
    sentence = limit([worker("w", 9, 1)], [server()], 0.7, Terms(Sync(), is_script=True), ended=False)
    assert sentence.startswith("The script's work between steps") and "test_every" not in sentence


def test_an_ended_job_is_told_of_in_the_past():
    sentence = limit([worker("w", 9, 1)], [], 0, Terms(Sync()), ended=True)
    assert sentence == "Computing limited the job: it took 90% of each step."


def test_nothing_is_claimed_before_a_step_is_timed():
    assert limit([worker("w", 0, 0)], [server()], 0, Terms(Sync()), ended=False) is None
