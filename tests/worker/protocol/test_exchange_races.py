import numpy as np
import pytest
from msgspec.structs import replace

from pscluster.common.codec.feedback import Attempt
from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import MEAN, Sync
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Stamp
from pscluster.worker.protocol.exchange import Buffers, Exchange
from tests.psserver.coordinator.rig import HYPER, MODEL, member, view_of

PLAN = Plan(MODEL.tensors, GRAIN)
WORKER, SERVERS = member("w0"), [member("s0"), member("s1")]
ALTERNATING, ALL_ON_S0 = ((0,), (1,)), ((0,), (0,))
START = Stamp(0, 1)


def reply(exchange, view, step, value):
    for chunk in PLAN.chunks:
        values = m.Values(view.number, step, (chunk,))
        exchange.handle(view.owners(chunk)[0], values, [np.full(GRAIN, value, np.float32)])


@pytest.fixture
def exchange():
    """A worker that has pulled version 0 in view 1."""
    gradient, *weights = np.zeros((3, PLAN.size), np.float32)
    exchange = Exchange(WORKER, Payloads(MODEL, PLAN), Buffers(MODEL, gradient, weights), 1 << 20, float)
    exchange.activate(view_of(1, [WORKER], SERVERS, ALTERNATING), START)
    reply(exchange, exchange.view, 0, 1.0)
    assert not exchange.missing
    return exchange


def test_copies_are_kept_while_their_primaries_stay(exchange):
    assert exchange.activate(view_of(2, [WORKER], SERVERS, ALTERNATING), START) == []


def test_a_copy_from_a_former_primary_is_pulled_again(exchange):
    """That server may have freed the pages while they were lent to its socket."""
    pulls = exchange.activate(view_of(2, [WORKER], SERVERS, ALL_ON_S0), START)
    assert pulls == [m.Send("s0", m.Pull(2, 0, (1, 3)))]


def test_no_copy_is_kept_across_a_view_that_the_worker_skipped(exchange):
    """The chunks may have moved away and back, and the shell has then mapped fresh pages."""
    exchange.activate(view_of(3, [WORKER], SERVERS, ALTERNATING), START)
    assert exchange.missing == set(PLAN.chunks)


def test_a_late_reply_to_an_earlier_attempt_is_dropped(exchange):
    first = exchange.view
    exchange.push(1, 0, PLAN.chunks, 1, HYPER)
    exchange.activate(view_of(2, [WORKER], SERVERS, ALTERNATING), START)
    exchange.push(2, 0, PLAN.chunks, 1, HYPER)
    reply(exchange, first, 1, 2.0)
    assert exchange.missing == set(PLAN.chunks)


def averaging(codec, stays_packed=range(0), weights=None):
    model = replace(MODEL, rule=MEAN, worker_state=True, sync=Sync(codec=codec))
    outbox, changes = np.zeros((2, 2 * PLAN.size), np.float32)
    weights = np.zeros((2, PLAN.size), np.float32) if weights is None else weights
    return Payloads(model, PLAN), Buffers(model, outbox, weights, changes, stays_packed), 1 << 20


def test_a_mean_is_not_pulled_by_a_worker_that_has_no_step_to_finish():
    exchange = Exchange(WORKER, *averaging("none"), float)
    assert exchange.activate(view_of(1, [WORKER], SERVERS, ALTERNATING), START, behind=["w7"]) == []
    assert not exchange.missing


@pytest.mark.parametrize("stays_packed", [range(0), PLAN.chunks], ids=["CPU", "GPU"])
def test_a_worker_finishes_its_step_with_the_chunks_that_came_in_the_last_views_codec(stays_packed):
    payloads, buffers, window = averaging("int8", stays_packed)
    exchange, codec = Exchange(WORKER, payloads, buffers, window, float), payloads.codec
    exchange.activate(view_of(1, [WORKER], SERVERS, ALL_ON_S0), START)
    exchange.push(1, 0, PLAN.chunks, 1, ((),))
    packed = np.empty(codec.length(2), np.float32)
    codec.encoder().encode(Attempt(1, 0), 2, np.full(GRAIN, 127, np.float32), (), packed)
    exchange.handle("s0", m.Values(1, 1, (2,), "packed"), [packed])
    assert buffers.version(1).any() != bool(stays_packed)

    exchange.pause()
    exchange.follow(*averaging("onebit", stays_packed, buffers.weights))
    pulls = exchange.activate(view_of(2, [WORKER], SERVERS, ALL_ON_S0), Stamp(1, 1), behind=[WORKER.id])
    assert pulls == [m.Send("s0", m.Pull(2, 1, (0, 1, 3)))]
    assert (buffers.version(1)[PLAN.span(2)] == 127).all()
