"""The checks of single fields that all parts of a job.conf need."""

from collections.abc import Iterable
from typing import Any

from pscluster.worker.compat.draft import Draft
from pscluster.worker.proto.text import Block


class SingaDraft(Draft):
    """A draft that also refuses a field that is missing, is too small, or names a user's own class."""

    def required(self, block: Block, field: str) -> Any:
        if not block.has(field) and not any(block.unknown(deep=False)):
            self.refuse(block.place(), f"`{field}` is required here; add it")
        return getattr(block, field)

    def count(self, block: Block, field: str, *, required: bool = True, least: int = 1) -> int:
        value: int = self.required(block, field) if required else getattr(block, field)
        if value < least and block.has(field):
            self.refuse(block.place(field), f"`{field}` must be at least {least}, not {value}")
        return max(value, least)

    def refuse_own(self, block: Block, what: str, kinds: Iterable[str], field: str = "type") -> None:
        """Refuses a block whose kind is a user's C++ class, which is also what a missing kind means."""
        own = "user_alg" if field == "alg" else "user_type"
        if block.has(own) or block.has(field):
            name = getattr(block, own) or getattr(block, field)
            cure = f"use {', '.join(kinds)}"
            self.refuse(block.place(own), f"{name!r} is {what} written in C++, which cannot run here; {cure}")
        elif not any(block.unknown(deep=False)):
            self.refuse(block.place(), f"{what} needs its `{field}`; use {', '.join(kinds)}")
