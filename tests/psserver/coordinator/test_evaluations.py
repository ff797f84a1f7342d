import pytest

from pscluster.common.protocol.messages import Evaluate, Refused
from pscluster.psserver.coordinator.evaluations import REMEMBERED, Evaluations


def ask(evaluations, done=(), *, wanted=2, key="test", loss=1.0):
    return evaluations.answer(Evaluate(key, 4, wanted, {batch: {"loss": loss} for batch in done}))


def test_workers_share_the_batches_and_get_the_same_totals():
    evaluations = Evaluations()
    assert [ask(evaluations).batches for _ in "ab"] == [(0, 1), (2, 3)]
    ask(evaluations, (0, 1))
    answers = ask(evaluations, (2, 3)), ask(evaluations)
    assert {(answer.batches, answer.totals["loss"]) for answer in answers} == {((), 4)}


def test_a_silent_workers_batches_are_dealt_again_from_the_back_and_count_once():
    evaluations = Evaluations()
    ask(evaluations)
    ask(evaluations)
    assert ask(evaluations, (2, 3)).batches == (1,)
    assert ask(evaluations, (1,)).batches == (0,)
    assert ask(evaluations, (0,)).totals == ask(evaluations, (0, 1), loss=100).totals == {"loss": 4}


def test_a_new_coordinator_takes_sums_that_it_has_not_dealt():
    assert ask(Evaluations(), (0, 2), wanted=4).batches == (1, 3)


def test_only_the_latest_evaluations_are_remembered():
    evaluations = Evaluations()
    for key in range(REMEMBERED + 1):
        ask(evaluations, range(4), key=str(key))
    assert ask(evaluations, key="1").totals and not ask(evaluations, key="0").totals


@pytest.mark.parametrize("bad", [Evaluate("test", 4, 1, {4: {}}), Evaluate("test", 2**63, 1, {})])
def test_batches_that_cannot_exist_are_refused(bad):
    with pytest.raises(Refused):
        Evaluations().answer(bad)
