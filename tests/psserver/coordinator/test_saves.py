import numpy as np
import pytest

from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp
from pscluster.common.spec.cluster import CheckpointSpec
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.saves import BACKLOG_VERSIONS, Saves
from pscluster.psserver.coordinator.view_change import ViewChange
from tests.psserver.coordinator.rig import MODEL, member, sent, view_of

VIEW = view_of(3, [member("w0")], [member("s0"), member("s1")], ((0, 1), (1, 0)))


def saves_every(every):
    return Saves(ViewChange(VIEW, MODEL, Plan(MODEL.tensors, GRAIN)), CheckpointSpec(every=every).cadence)


def armed(effects):
    return [send.message.step for send in sent(effects, m.Arm) if send.to == "s0"]


def deliver(saves, stamp, chunks, length=GRAIN):
    parts = [m.Part(VIEW.number, stamp, chunk, (1,)) for chunk in chunks]
    return [effect for part in parts for effect in saves.part("s0", part, [np.zeros(length, np.float32)])]


def test_without_checkpoints_only_the_final_weights_are_asked_for():
    assert saves_every(0).start(0, 0) == [m.Send(server, m.Arm(3, 100, False)) for server in ("s0", "s1")]


@pytest.mark.parametrize(("saved", "steps"), [(30, [100, 60, 90]), (0, [100, 32, 60, 90])])
def test_a_checkpoint_that_a_view_change_cut_short_is_made_up_for(saved, steps):
    assert armed(saves_every(30).start(32, saved)) == steps


def test_a_version_is_committed_after_its_last_part():
    saves = saves_every(30)
    saves.start(0, 0)
    effects = deliver(saves, Stamp(30, 3), [2, 0, 3, 1])
    assert [type(effect) for effect in effects] == [e.Begin, *[e.Write] * 4, e.Commit]


def test_parts_of_two_attempts_never_make_a_checkpoint():
    saves = saves_every(30)
    saves.start(0, 0)
    effects = deliver(saves, Stamp(30, 2), [0, 1]) + deliver(saves, Stamp(30, 3), [2, 3])
    assert not any(isinstance(effect, e.Commit) for effect in effects)
    assert saves.abandon() == [e.Abandon(Stamp(30, 2)), e.Abandon(Stamp(30, 3))]


def test_the_backlog_is_bounded_and_a_commit_makes_room():
    saves = saves_every(1)
    assert armed(saves.start(0, 0)) == [100, *range(1, BACKLOG_VERSIONS + 1)]
    deliver(saves, Stamp(1, 3), range(4))
    assert armed(saves.committed(Stamp(1, 3))) == [BACKLOG_VERSIONS + 1]


def test_a_missed_version_is_given_up_for_one_ahead_of_the_servers():
    saves = saves_every(1)
    saves.start(0, 0)
    deliver(saves, Stamp(1, 3), [0])
    effects = saves.missed(m.Missed(3, 1, reached=40))
    assert e.Abandon(Stamp(1, 3)) in effects
    assert armed(effects) == [42]
    assert deliver(saves, Stamp(1, 3), [2]) == [m.Send("s0", m.Stored(3))]


@pytest.mark.parametrize(("chunks", "length"), [([0, 0], GRAIN), ([4], GRAIN), ([0], GRAIN - 1)])
def test_a_repeated_or_misshapen_part_is_refused(chunks, length):
    saves = saves_every(30)
    saves.start(0, 0)
    with pytest.raises(m.Refused):
        deliver(saves, Stamp(30, 3), chunks, length)
