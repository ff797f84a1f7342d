"""What a translation has to tell the user, and where each key of the job came from."""

from collections.abc import Iterable
from typing import Any

from pscluster.common.errors import Key
from pscluster.worker.compat.draft import Draft
from pscluster.worker.proto.text import Block, Faults, FileLine


class ImportReport:
    """Gathers the faults and notices of a translation, for all its parts.

    After a fault the translation goes on with a harmless value, so that one run finds them all.
    """

    def __init__(self, draft: Draft) -> None:
        self.faults, self._draft = Faults(), draft

    def refuse(self, place: FileLine, text: str) -> None:
        self.faults.add(place, text)

    def notice(self, place: FileLine, text: str) -> None:
        self._draft.notice(text, place)

    def mark(self, key: Key, place: FileLine) -> None:
        self._draft.places[key] = place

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
