"""A primary and its backup take their mode and codec from each view."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from pscluster.common.codec.feedback import Attempt
from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import Model, Sync, TensorSpec
from pscluster.common.net import shm
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Stamp
from pscluster.common.protocol.wire import TAG_BYTES, Wire
from pscluster.psserver.shard.machine import Shard
from tests.psserver.coordinator.rig import member, view_of

SIZE, RATE = 4 * GRAIN, 0.5
MODEL = Model((TensorSpec("weight", (SIZE,)),), "sgd", steps=100, batch=8)
PLAN = Plan(MODEL.tensors, SIZE)
SYNCS = [Sync(), Sync(codec="bf16"), Sync(codec="onebit"), Sync("async"), Sync("async", "onebit")]


class Cluster:
    """Plays the coordinator and the only worker. `expected` follows plain SGD on what was pushed."""

    def __init__(self, segment=None):
        self.shards = {"s0": Shard(member("s0"), segment), "s1": Shard(member("s1"))}
        self.stamp, self.number = Stamp(0, 1), 0
        self.expected = np.zeros(SIZE, np.float32)

    def send(self, sender, to, message, arrays=()):
        """Returns what reaches the worker or the coordinator in the end."""
        if to not in self.shards:
            return [(message, [array.copy() for array in arrays])]
        sends = self.shards[to].handle(sender, message, list(arrays))
        return [found for send in sends for found in self.send(to, *send)]

    def view(self, sync):
        view = view_of(self.number, [member("w0")], [member("s0"), member("s1")], ((0, 1),))
        return replace(view, chunk_values=SIZE, sync=sync)

    def enter(self, sync):
        self.number += 1
        self.payloads = Payloads(replace(MODEL, sync=sync), PLAN)
        for server in self.shards:
            self.send(COORDINATOR, server, m.Prepare(self.view(sync), MODEL))
            if self.number == 1:
                self.send("w0", server, m.Part(1, self.stamp, 0, (0,)), [self.expected])
            restored = self.send(COORDINATOR, server, m.Restore(self.number, self.stamp, {}))
            assert restored == [(m.Restored(self.number), [])]
        ((_, (self.seen,)),) = self.send("w0", "s0", m.Pull(self.number, self.stamp.step, (0,)))

    def step(self):
        """Returns the form of the reply."""
        step, codec = self.stamp.step, self.payloads.codec
        gradient = pushed = np.random.default_rng(step).standard_normal(SIZE, np.float32)
        if codec:
            pushed = np.zeros(codec.length(0), np.float32)
            codec.encoder().encode(Attempt(self.number, step), 0, gradient, (), pushed)
            codec.accumulate(0, pushed, 1, gradient, first=True)
        self.expected -= RATE * gradient
        push = m.Push(self.number, step, (0,), 1, ((RATE, 0.0),))
        _, (values, (reply,)) = self.send("w0", "s0", push, [pushed])
        if values.form == "packed":
            codec.advance(0, reply, self.seen, self.seen)
        else:
            self.seen = reply
        self.stamp = Stamp(values.step, self.number)
        return values.form

    def versions(self):
        return [shard.store.version(0, self.stamp.step) for shard in self.shards.values()]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(SYNCS, 2)))
def test_a_view_changes_the_mode_and_the_codec_between_steps(first, second):
    cluster = Cluster()
    for sync in (first, second, first):
        cluster.enter(sync)
        assert {cluster.step() for _ in range(3)} == {"whole" if sync.codec == "none" else "packed"}
        for version in cluster.versions():
            np.testing.assert_array_equal(version.weights, cluster.expected)
            if sync.mode == "sync":
                visible = version.weights if sync.codec == "none" else version.published
                np.testing.assert_array_equal(cluster.seen, visible)
    assert cluster.stamp == Stamp(9, 3)


def test_the_weights_move_to_shared_memory_when_the_codec_is_dropped():
    segment = shm.SharedSegment("s0")
    cluster = Cluster(segment)
    cluster.enter(Sync(codec="onebit"))
    cluster.step()
    cluster.enter(Sync())
    mapped = shm.map_segment(replace(member("s0"), segment=segment.path)).reshape(2, SIZE)
    np.testing.assert_array_equal(mapped[1], cluster.expected)
    cluster.step()
    np.testing.assert_array_equal(mapped[0], cluster.expected)


def test_a_server_that_was_left_out_forgets_its_versions_but_not_the_memory_that_workers_read():
    segment = shm.SharedSegment("s0")
    cluster = Cluster(segment)
    cluster.enter(Sync())
    cluster.step()
    view = replace(cluster.view(Sync()), number=3)
    view = replace(view, servers=tuple(replace(seat, since=3) for seat in view.servers))
    assert cluster.send(COORDINATOR, "s0", m.Prepare(view, MODEL)) == [(m.Holding(3, ()), [])]
    mapped = shm.map_segment(replace(member("s0"), segment=segment.path)).reshape(2, SIZE)
    np.testing.assert_array_equal(mapped[1], cluster.expected)


def test_a_view_cannot_change_the_period():
    cluster = Cluster()
    with pytest.raises(Refused, match="another period"):
        cluster.enter(Sync("local", period=4))


@pytest.mark.parametrize("name", [b"sync", b"none"])
def test_a_view_with_an_unknown_mode_or_codec_is_refused(name):
    wire = Wire(bytes(TAG_BYTES))
    header = wire.encode(m.Seed(Cluster().view(Sync())))
    before, _, after = header.rpartition(name)
    with pytest.raises(Refused, match="unknown mode or codec"):
        wire.decode(before + b"what" + after)
