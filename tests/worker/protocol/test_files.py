"""How a worker lends and fetches files, each case as a short list of events."""

import pytest

from pscluster.common.net.outboxes import Outboxes
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import BLOCK_BYTES, FROZEN
from pscluster.common.protocol.messages import COORDINATOR
from pscluster.common.protocol.view import Stamp
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.machine import Worker
from pscluster.worker.protocol.shelf import Shelf
from tests.psserver.coordinator.rig import HYPER, MODEL, member, sent, view_of
from tests.simulation.state import BytesFile

ME, FILES = member("w0"), {"a": BytesFile(b"state")}


def view(number):
    return view_of(number, [ME, member("w1")], [member("s0")], ((0,),))


def read(number, reader="w1", file="a", offset=0):
    return m.Read(number, ME.id, reader, 5, file, offset)


def data(effects):
    return [send.message.data for send in sent(effects, m.Block)]


def order(worker, message):
    return worker.handle(e.Ordered(message, []))


def fetch(worker, number, file):
    """Returns the first read of a view in which the worker lacks that file."""
    activate = m.Activate(view(number), Stamp(5, 1), (("w1", file),))
    (send,) = sent(order(worker, activate), m.Read)
    return send.message


@pytest.fixture
def worker():
    worker = Worker(ME, Outboxes(ME), float)
    worker.handle(e.Joined(m.Ready(MODEL), mirrored=False, frozen=BytesFile(b"base")))
    return worker


def test_the_disk_and_the_peers_each_keep_a_version_for_as_long_as_they_need_it():
    released, passed = Shelf(None), Shelf(None)
    for shelf in (released, passed):
        shelf.put(5, FILES, for_disk=True, for_peers=True)
    released.release(5)
    passed.passed(6)
    assert [data(released.read(read(1, reader))) for reader in ("w1", COORDINATOR)] == [[b"state"], []]
    assert [data(passed.read(read(1, reader))) for reader in ("w1", COORDINATOR)] == [[], [b"state"]]


@pytest.mark.parametrize(("asked", "size"), [(read(1, file="b"), 0), (read(1, offset=2**63), 5)])
def test_a_read_of_what_is_not_there_gets_an_empty_block(asked, size):
    shelf = Shelf(None)
    shelf.put(5, FILES, for_disk=False, for_peers=True)
    assert shelf.read(asked) == [m.Send(COORDINATOR, m.Block(1, asked, size, b""))]


def test_files_that_were_shelved_for_an_earlier_view_are_not_lent(worker):
    order(worker, m.AskState(view(2)))
    assert order(worker, read(2)) == worker.handle(e.Shelved(1, 5, FILES, None, for_peers=True)) == []
    assert data(worker.handle(e.Shelved(2, 5, FILES, None, for_peers=True))) == [b"state"]


def test_a_late_push_of_an_earlier_view_does_not_clear_the_shelf(worker):
    order(worker, m.AskState(view(2)))
    worker.handle(e.Shelved(2, 5, FILES, None, for_peers=True))
    worker.handle(e.Computed(1, 9, [0], 1, HYPER, ()))
    assert data(order(worker, read(2))) == [b"state"]


def test_frozen_tensors_are_lent_in_a_view_that_is_never_activated(worker):
    assert data(order(worker, read(2, COORDINATOR, FROZEN))) == [b"base"]


def test_a_file_is_put_together_from_this_views_blocks_in_any_order(worker):
    old, first, size = fetch(worker, 1, "a"), fetch(worker, 2, "a"), 2 * BLOCK_BYTES + 1
    assert order(worker, m.Block(1, old, 3, b"old")) == []
    second, third = (send.message for send in order(worker, m.Block(2, first, size, b"a" * BLOCK_BYTES)))
    assert order(worker, m.Block(2, third, size, b"c")) == []
    whole = b"a" * BLOCK_BYTES + b"b" * BLOCK_BYTES + b"c"
    assert order(worker, m.Block(2, second, size, b"b" * BLOCK_BYTES)) == [e.Fetched(2, {"a": whole})]


def test_a_block_that_was_not_asked_for_is_refused(worker):
    block = m.Block(1, fetch(worker, 1, "a"), 1, b"x")
    stray = m.Block(1, read(1), 1, b"x")
    effects = [effect for message in (stray, block, block) for effect in order(worker, message)]
    assert [type(effect) for effect in effects] == [e.Refusal, e.Fetched, e.Refusal]


def test_frozen_tensors_that_their_owner_has_changed_meanwhile_are_not_taken(worker):
    first = fetch(worker, 1, FROZEN)
    (second,) = order(worker, m.Block(1, first, BLOCK_BYTES + 1, bytes(BLOCK_BYTES)))
    assert order(worker, m.Block(1, second.message, 0, b"")) == [m.Send(COORDINATOR, m.Broken(1, "w1"))]
