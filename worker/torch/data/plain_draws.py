"""PyTorch's global generator as a framework's script would have it in one process.

A shuffling DataLoader draws each epoch's order from it, and so does every start of a validation loader. The
order is therefore one process's only if the script's code between two passes draws from one generator that
goes on through the whole run. A worker's passes draw from another, which is its own.
"""

from typing import Any

import torch
from torch import Tensor

from pscluster.worker.torch.state.plain import from_plain, to_plain


class PlainDraws:
    """Owns the state of the generator that is not in use. The frameworks' driver swaps the two."""

    def __init__(self) -> None:
        self._plain: Tensor | None = None
        """The script's state, while the job or a pass has the generator."""
        self._own: Tensor | None = None
        self.at_start = torch.get_rng_state()
        """The state from which the present loop's order is drawn."""
        self._at_end: Tensor | None = None
        self._is_adopted = False

    def begin_loop(self, state: Tensor) -> None:
        torch.set_rng_state(state)
        self.at_start, self._at_end, self._is_adopted = state, None, False

    def end_loop(self) -> None:
        """A worker that takes this state will itself run what follows the loop, such as a validation."""
        self.take_up()
        self._at_end = torch.get_rng_state() if self._at_end is None else self._at_end

    def set_aside(self) -> None:
        if self._plain is None:
            self._plain = torch.get_rng_state()
            if self._own is not None:
                torch.set_rng_state(self._own)

    def take_up(self) -> None:
        if self._plain is not None:
            self._own, plain, self._plain = torch.get_rng_state(), self._plain, None
            torch.set_rng_state(plain)

    def note_order(self, state: Tensor) -> None:
        """The loop's order has been drawn, which has left this state."""
        if not self._is_adopted:
            self._plain = state

    def export(self, tensors: dict[str, Tensor]) -> Any:
        now = next(own for own in (self._at_end, self._plain, torch.get_rng_state()) if own is not None)
        return to_plain([self.at_start, now], "pscluster.draws", tensors)

    def adopt(self, exported: Any, tensors: dict[str, Tensor]) -> None:
        (self.at_start, self._plain), self._is_adopted = from_plain(exported, tensors), True
