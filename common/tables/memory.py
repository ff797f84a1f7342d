"""How much of its host's memory a holder lets its tables take, so that the kernel never has to kill it."""

import json

from pscluster.common.host.limits import free_memory

LOOK_EVERY_BYTES = 32 << 20
RESERVE_BYTES, RESERVE = 256 << 20, 0.04
"""What stays free for the last checkpoint and the other members: this much, and this part of the whole."""


def in_words(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


class Allowance:
    """Says when tables take too much memory, as `Limits.excess`. `limit` is `cluster.server_memory`."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._looked_at = 0

    def set_limit(self, job: str) -> None:
        """Takes the limit from the job, given as JSON."""
        self.limit = json.loads(job).get("cluster", {}).get("server_memory")

    def __call__(self, held: int) -> str | None:
        if self.limit and held > self.limit:
            return (
                f"its tables take {in_words(held)}, and cluster.server_memory is {in_words(self.limit)}. "
                "Raise that or add servers, and go on with --resume"
            )
        self._looked_at = min(self._looked_at, held)
        if held - self._looked_at < LOOK_EVERY_BYTES:
            return None
        self._looked_at, (free, whole) = held, free_memory()
        if free > min(RESERVE_BYTES, whole / 4) + RESERVE * whole:
            return None
        return (
            f"its tables take {in_words(held)}, and only {in_words(free)} of {in_words(whole)} are free. "
            "Add servers on further hosts, and go on with --resume"
        )
