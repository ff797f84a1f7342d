"""How a model's tensors lie in one flat vector, and how that vector is cut into chunks."""

import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pscluster.common.model.tensors import TensorSpec

LINE = 16
"""Values in a cache line. Tensors start on one, and the gaps between them hold zeros."""
GRAIN = max(mmap.PAGESIZE // 4, 1024)
"""Chunks are whole pages, so that a worker can map each from the server that holds it."""
MAX_CHUNKS = 16384


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def page_values(values: int) -> int:
    """Rounds a number of float32 values up to whole pages of memory."""
    return _round_up(values, mmap.PAGESIZE // 4)


def stretches(numbers: Sequence[int]) -> Iterator[range]:
    """Yields the numbers of chunks or tensors as ranges, so that neighbours can be copied at once."""
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        own = [number for _, number in pairs]
        yield range(own[0], own[-1] + 1)


class Segment(NamedTuple):
    """The part of a tensor that lies in one chunk."""

    tensor: int
    start: int
    """Where the part starts in the chunk."""
    stop: int
    offset: int
    """Where the part starts in the flattened tensor."""

    @property
    def padded_stop(self) -> int:
        return _round_up(self.stop, LINE)


class Layout:
    """The place of each tensor in the flat vector. It allocates nothing."""

    def __init__(self, tensors: Sequence[TensorSpec]) -> None:
        self.tensors = tuple(tensors)
        self.offsets: list[int] = []
        end = 0
        for tensor in self.tensors:
            self.offsets.append(end)
            end += _round_up(tensor.size, LINE)
        self.size = max(end, LINE)

    @property
    def gradient_values(self) -> int:
        """The length of the parameters with which the flat vector begins."""
        pairs = zip(self.tensors, self.offsets, strict=True)
        return next((offset for tensor, offset in pairs if tensor.kind != "param"), self.size)

    def split(self, flat: Any) -> list[Any]:
        """Returns each tensor's part of a flat host or device array, without copying."""
        pairs = zip(self.tensors, self.offsets, strict=True)
        return [
            flat[offset : offset + tensor.size].reshape(
                tensor.size if tensor.kind == "bytes" else tensor.shape
            )
            for tensor, offset in pairs
        ]

    def chunk_values(self, chunks: int, limit_bytes: int) -> int:
        """Returns a chunk length near `limit_bytes`, or a shorter one if there would be fewer `chunks`."""
        wanted = min(limit_bytes // 4, -(-self.size // max(chunks, 1)))
        return _round_up(max(wanted, -(-self.size // MAX_CHUNKS)), GRAIN)


class Plan(Layout):
    """A layout, cut at every multiple of `values`: small tensors share a chunk, and big ones are cut."""

    def __init__(self, tensors: Sequence[TensorSpec], values: int, *, is_tail: bool = False) -> None:
        """If the plan `is_tail`, the gradient stays on the GPUs, so its whole chunks are left out."""
        super().__init__(tensors)
        self.values, self.is_tail = values, is_tail
        self.chunks = range(self.gradient_values // values if is_tail else 0, -(-self.size // values))
        self.segments: list[list[Segment]] = [[] for _ in range(self.chunks.stop)]
        self.chunks_of: list[range] = []
        for index, (tensor, begin) in enumerate(zip(self.tensors, self.offsets, strict=True)):
            end = begin + tensor.size
            touched = range(begin // values, -(-end // values)) if tensor.size else range(0)
            self.chunks_of.append(touched)
            for chunk in touched:
                base = chunk * values
                start, stop = max(begin, base), min(end, base + values)
                self.segments[chunk].append(Segment(index, start - base, stop - base, start - begin))

    def span(self, chunk: int) -> slice:
        return slice(chunk * self.values, min((chunk + 1) * self.values, self.size))

    def spans(self, chunks: Sequence[int]) -> list[slice]:
        return [slice(self.span(some[0]).start, self.span(some[-1]).stop) for some in stretches(chunks)]

    def length(self, chunk: int) -> int:
        return min(self.values, self.size - chunk * self.values)


class Readiness:
    """Finds the chunks that become complete as backward finishes one tensor after another."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._missing = [len(segments) for segments in plan.segments]

    def finish(self, tensor: int) -> list[int]:
        complete = []
        for chunk in self._plan.chunks_of[tensor]:
            self._missing[chunk] -= 1
            if not self._missing[chunk]:
                complete.append(chunk)
        return complete
