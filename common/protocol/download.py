"""Reading whole files from a worker or from the coordinator's disk, a few blocks at a time."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from pscluster.common.protocol.messages import Block, Read, Refused

BLOCK_BYTES = 512 << 10
WINDOW = 4
"""Blocks on their way, so that the control links' queues stay short."""
FROZEN = "frozen.safetensors"
"""The name under which the frozen tensors are read. They belong to no step."""
POSITION = "position"
"""Where the exchange overlaps the steps, this file has the step at which a worker's state was taken."""
MAX_FILE_BYTES = 1 << 40


def is_lost(block: Block) -> bool:
    """Returns whether the owner's script has changed the frozen tensors, so that they cannot be read."""
    return block.asked.file == FROZEN and not block.size


class Download:
    """Knows which blocks are yet to be asked for, and which are on their way. It stores none of them."""

    def __init__(self, view: int, reader: str, step: int, files: Iterable[tuple[str, str]]) -> None:
        """Each of the `files` is its owner and its name."""
        self._unasked = deque(Read(view, owner, reader, step, name, 0) for owner, name in files)
        self._asked: set[Read] = set()
        self._sizes: dict[str, int] = {}

    @property
    def done(self) -> bool:
        return not (self._unasked or self._asked)

    def ask(self) -> list[Read]:
        """Returns the requests for which the window has room."""
        reads = [self._unasked.popleft() for _ in range(min(WINDOW - len(self._asked), len(self._unasked)))]
        self._asked.update(reads)
        return reads

    def take(self, block: Block) -> None:
        """Raises `Refused`, with nothing changed, for a block that was not asked for or is not whole."""
        asked = block.asked
        if asked not in self._asked:
            raise Refused("a block that was not asked for")
        size = 0 if is_lost(block) else self._sizes.get(asked.file, min(block.size, MAX_FILE_BYTES))
        if block.size != size or len(block.data) != min(BLOCK_BYTES, max(size - asked.offset, 0)):
            raise Refused("a block that does not fit its file")
        self._asked.remove(asked)
        if not asked.offset:  # The first block tells how many more there are.
            self._sizes[asked.file] = size
            self._unasked += (replace(asked, offset=at) for at in range(BLOCK_BYTES, size, BLOCK_BYTES))
