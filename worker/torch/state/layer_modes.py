"""Which layers are in training mode. No state_dict holds that, so a worker that joins would not know."""

import base64
import zlib

from torch import nn


class LayerModes:
    """Only changes since the script's start are noted, so a resumed script may start in other modes."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = list(model.modules())
        self._first = self._last = [layer.training for layer in self._layers]
        self.noted = ""
        """The switched layers of the last pass, as text. It is empty if there were none."""

    def note(self) -> None:
        if (now := [layer.training for layer in self._layers]) != self._last:
            switched = bytes(mode != first for mode, first in zip(now, self._first, strict=True))
            self._last = now
            self.noted = base64.b64encode(zlib.compress(switched)).decode() if any(switched) else ""

    def load(self, noted: str) -> None:
        if noted == self.noted:
            return
        switched = zlib.decompress(base64.b64decode(noted)) if noted else bytes(len(self._layers))
        if len(switched) == len(self._layers):
            for layer, first, other in zip(self._layers, self._first, switched, strict=True):
                layer.training = first != bool(other)
            self.note()
