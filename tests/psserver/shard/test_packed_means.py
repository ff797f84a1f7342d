"""Servers that only average, with a codec: a version is the packed reply, and has its own residual."""

import numpy as np
import pytest
from msgspec.structs import replace

from pscluster.common.codec.feedback import Attempt
from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import MEAN, Model, Sync, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Stamp
from pscluster.psserver.shard.machine import Shard
from tests.psserver.coordinator.rig import member, view_of

TENSORS = TensorSpec("weight", (3 * GRAIN,)), TensorSpec("notes", (GRAIN,), "buffer")
MODEL = Model(TENSORS, MEAN, steps=4, batch=8, worker_state=True)
PLAN = Plan(TENSORS, 4 * GRAIN)
WORKERS, SERVERS = [member("w0"), member("w1")], [member("s0"), member("s1")]


class Cluster:
    """Plays the coordinator and both workers. `sizes` has the length of every array between the servers."""

    def __init__(self, owners=(0,)):
        self.shards = {server.id: Shard(server) for server in SERVERS}
        self.number, self.sizes = 0, []
        self.enter(Stamp(0, 1), owners, blank=True)

    def send(self, sender, to, message, arrays=()):
        if to not in self.shards:
            return [(message, [array.copy() for array in arrays])]
        self.sizes += [len(array) for array in arrays if sender in self.shards]
        sends = self.shards[to].handle(sender, message, list(arrays))
        return [found for send in sends for found in self.send(to, *send)]

    def enter(self, stamp, owners=(0,), codec="int4", sources=None, blank=False):
        self.number, self.step, self.primary = self.number + 1, stamp.step, SERVERS[owners[0]].id
        view = view_of(self.number, WORKERS, SERVERS, (owners,))
        view = replace(view, chunk_values=PLAN.values, sync=Sync(codec=codec))
        self.codec = Payloads(view.applied_to(MODEL), PLAN).codec
        for server in self.shards:
            self.send(COORDINATOR, server, m.Prepare(view, MODEL))
        for server in self.shards:
            restored = self.send(COORDINATOR, server, m.Restore(self.number, stamp, sources or {}, blank))
            assert restored == [(m.Restored(self.number), [])]

    def plain(self, values, arrays):
        if values.form == "whole":
            return arrays[0]
        self.codec.decode(0, arrays[0], found := np.empty(PLAN.size, np.float32))
        return found

    def push(self):
        """Returns the mean of what was pushed, and the reply."""
        pushed, replies = [], []
        for index, worker in enumerate(WORKERS):
            values = np.random.default_rng([self.step, index]).standard_normal(PLAN.size, np.float32)
            packed = np.empty(self.codec.length(0), np.float32)
            self.codec.encoder().encode(Attempt(self.number, self.step), 0, values, (), packed)
            self.codec.decode(0, packed, values)
            pushed.append(values)
            replies += self.send(
                worker.id, self.primary, m.Push(self.number, self.step, (0,), 1, ((),)), [packed]
            )
        first, second = (reply for reply in replies if isinstance(reply[0], m.Values))
        assert first[0].form == "packed" and first[1][0].tobytes() == second[1][0].tobytes()
        self.step += 1
        return (pushed[0] + pushed[1]) / 2, self.plain(*first)

    def pull(self):
        ((values, arrays),) = self.send("w1", self.primary, m.Pull(self.number, self.step, (0,)))
        return values.form, self.plain(values, arrays)


def test_every_reply_is_packed_and_what_it_misses_goes_with_the_next():
    cluster = Cluster()
    means, replies = np.array([cluster.push() for _ in range(MODEL.steps)]).transpose(1, 0, 2)
    residual = cluster.shards["s0"].store.version(0, MODEL.steps).residual
    assert np.abs(residual).max() > 0.05
    np.testing.assert_allclose(replies.sum(0) + residual, means.sum(0), atol=1e-5)
    assert (replies[:, -GRAIN:] == means[:, -GRAIN:]).all()


@pytest.mark.parametrize(
    ("steps", "stamp", "blank"),
    [(2, Stamp(2, 1), False), (3, Stamp(2, 1), False), (3, Stamp(2, 1), True), (3, Stamp(2, 2), True)],
    ids=["nothing undone", "a step undone", "no copies", "another server's mean lost"],
)
def test_a_view_change_neither_loses_the_residual_nor_adds_it_twice(steps, stamp, blank):
    calm, troubled = Cluster(), Cluster()
    expected = [calm.push()[1] for _ in range(4)]
    for _ in range(steps):
        troubled.push()
    troubled.enter(stamp, blank=blank)
    assert [troubled.push()[1].tobytes() for _ in range(2)] == [own.tobytes() for own in expected[2:]]


@pytest.mark.parametrize(
    ("owners", "sources"), [((0, 1), {}), ((0,), {0: "s0"})], ids=["backup", "new owner"]
)
def test_a_mean_reaches_another_server_and_a_late_worker_packed(owners, sources):
    cluster = Cluster(owners)
    _, reply = cluster.push()
    cluster.enter(Stamp(1, 1), (1,), sources=sources)
    form, found = cluster.pull()
    assert form == "packed" and found.tobytes() == reply.tobytes()
    assert cluster.sizes == [cluster.codec.length(0)]


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_after_a_change_of_codec_a_late_worker_gets_the_bits_that_the_others_had(codec):
    cluster = Cluster()
    _, reply = cluster.push()
    cluster.enter(Stamp(1, 1), codec=codec)
    assert cluster.pull()[1].tobytes() == reply.tobytes()
