import pytest
from msgspec.structs import replace

from pscluster.common.protocol.download import BLOCK_BYTES, FROZEN, WINDOW, Download
from pscluster.common.protocol.messages import Block, Refused


def block_of(read, size):
    return Block(read.view, read, size, bytes(min(BLOCK_BYTES, max(size - read.offset, 0))))


def after_first_block(name, size):
    download = Download(1, "w1", 5, [("w0", name)])
    download.take(block_of(*download.ask(), size))
    return download


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES, BLOCK_BYTES + 1, 9 * BLOCK_BYTES])
def test_each_block_is_asked_for_once_and_within_the_window(size):
    download, flying, asked = Download(1, "w1", 5, [("w0", "a"), ("w0", "b")]), [], []
    while not download.done:
        flying += download.ask()
        assert 0 < len(flying) <= WINDOW
        asked.append(flying.pop())
        download.take(block_of(asked[-1], size))
    expected = [(name, offset) for name in "ab" for offset in range(0, size or 1, BLOCK_BYTES)]
    assert sorted((read.file, read.offset) for read in asked) == expected


@pytest.mark.parametrize(
    "spoil",
    [
        lambda block: replace(block, asked=replace(block.asked, offset=0)),
        lambda block: replace(block, asked=replace(block.asked, step=6)),
        lambda block: replace(block, data=block.data[1:]),
        lambda block: replace(block, size=3 * BLOCK_BYTES),
        lambda block: replace(block, size=0, data=b""),
    ],
    ids=["repeated", "other step", "short", "grown", "emptied"],
)
def test_a_block_that_does_not_fit_is_refused_and_changes_nothing(spoil):
    download = after_first_block("a", 2 * BLOCK_BYTES)
    good = block_of(*download.ask(), 2 * BLOCK_BYTES)
    with pytest.raises(Refused):
        download.take(spoil(good))
    assert not download.done
    download.take(good)
    assert download.done


def test_an_absurd_size_is_refused():
    with pytest.raises(Refused):
        after_first_block("a", 2**63)


def test_only_the_frozen_tensors_may_be_lost_on_the_way():
    download = after_first_block(FROZEN, 2 * BLOCK_BYTES)
    download.take(block_of(*download.ask(), 0))
    assert download.done
