"""Races in a worker's view change, each as a short list of events."""

import numpy as np
import pytest
from msgspec.structs import replace

from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import Sync, TableSpec
from pscluster.common.net.outboxes import Outboxes
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.snapshot import WINDOW, SnapshotQueue
from pscluster.common.protocol.view import Stamp
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.exchange import Buffers
from pscluster.worker.protocol.machine import Worker
from tests.psserver.coordinator.rig import HYPER, MODEL, member, view_of

PLAN = Plan(MODEL.tensors, GRAIN)
ME, SERVER = member("w0"), member("s0")
START = Stamp(0, 1)


def view(number):
    return view_of(number, [ME], [SERVER], ((0,),))


def activate(number):
    return e.Ordered(m.Activate(view(number), START), [])


def mapped(number, model=MODEL):
    payloads = Payloads(model, PLAN)
    outbox, *weights = np.zeros((3, 2 * payloads.stride), np.float32)
    return e.Mapped(number, payloads, Buffers(model, outbox, weights))


def values(number, chunk):
    return e.Replied(SERVER.id, m.Values(number, 0, (chunk,)), [np.ones(GRAIN, np.float32)])


def joined(model=MODEL):
    worker = Worker(ME, Outboxes(ME), float)
    worker.handle(e.Joined(m.Ready(model), mirrored=False))
    return worker


@pytest.fixture
def worker():
    return joined()


def test_a_worker_maps_then_pulls_and_is_woken_once_for_a_whole_version(worker):
    assert worker.handle(activate(1)) == [
        e.Entering(activate(1).message),
        e.Connect(view(1)),
        e.MapMemory(view(1)),
    ]
    pull = m.Send(SERVER.id, m.Pull(1, 0, tuple(PLAN.chunks)))
    assert worker.handle(mapped(1)) == [pull, e.Arrived(view(1), 0, [], complete=False)]
    *first, last = (worker.handle(values(1, chunk)) for chunk in PLAN.chunks)
    assert not any(first) and [task.complete for task in last] == [True]


@pytest.mark.parametrize("order", [activate(2), e.Ordered(m.Seed(view(2)), [])], ids=["activate", "seed"])
def test_nothing_is_written_or_pushed_once_a_new_view_is_known(worker, order):
    memory = mapped(1)
    for event in (activate(1), memory, order):
        worker.handle(event)
    assert worker.handle(values(1, 0)) == [] and not memory.buffers.version(0).any()
    assert worker.handle(e.Computed(1, 0, PLAN.chunks, 1, HYPER, ())) == []


def test_an_activation_that_is_not_new_is_dropped(worker):
    worker.handle(activate(2))
    assert worker.handle(activate(1)) == worker.handle(activate(2)) == []


def test_memory_that_cannot_be_mapped_is_reported(worker):
    worker.handle(activate(1))
    assert worker.handle(e.Unmappable(1, SERVER)) == [m.Send(m.COORDINATOR, m.Broken(1, SERVER.id))]


def test_only_the_first_welcome_reaches_the_computing_thread(worker):
    welcome = e.Ordered(m.Welcome("{}", ""), [])
    assert [worker.handle(welcome), worker.handle(welcome)] == [[welcome.message], []]


def test_a_view_with_another_codec_packs_the_pushes(worker):
    packing = mapped(2, replace(MODEL, sync=Sync(codec="bf16")))
    for event in (activate(1), mapped(1), activate(2), packing, *(values(2, c) for c in PLAN.chunks)):
        worker.handle(event)
    (push,) = worker.handle(e.Computed(2, 0, [0], 1, HYPER, ()))
    assert len(push.arrays[0]) == packing.payloads.codec.length(0) < GRAIN


def test_a_lone_workers_checkpoint_needs_no_task_even_in_the_view_that_it_seeded(worker):
    alone, snapshots = view_of(1, [ME], [ME], ((0,),)), SnapshotQueue()
    worker.handle(e.Ordered(m.Prepare(alone, MODEL), []))
    worker.handle(e.Saving(1, snapshots))
    for order in (m.Seed(alone), m.Activate(alone, START)):
        worker.handle(e.Ordered(order, []))
    for chunk in range(WINDOW + 1):
        snapshots.add(m.Part(1, START, chunk, ()), [])
    assert worker.handle(e.Ordered(m.Stored(1), [])) == [
        m.Send(m.COORDINATOR, m.Part(1, START, WINDOW, ()), [])
    ]


def test_rows_come_from_the_view_in_which_they_were_last_asked_for():
    worker = joined(replace(MODEL, tables=(TableSpec("t", 1),)))
    worker.handle(activate(1))
    (first,) = worker.handle(e.Asked([np.array([7])]))
    _, _, again, _ = worker.handle(activate(2))

    def answer(lookup, value):
        rows = m.Rows(lookup.message.view, lookup.message.ticket)
        return worker.handle(e.Replied(SERVER.id, rows, [np.full(1, value, np.float32)]))

    assert answer(first, 1) == []
    assert answer(again, 2)[0].rows[0].tolist() == [[2]]
