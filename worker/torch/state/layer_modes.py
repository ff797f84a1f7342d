"""Which layers are in training mode. No state_dict holds that, so a worker that joins would not know."""

import base64
import operator
import zlib

from torch import nn

_MODE = operator.itemgetter("training")


def _keeps_mode(layer: nn.Module) -> bool:
    """A scripted or compiled module has its mode elsewhere."""
    return "training" in vars(layer) and not hasattr(type(layer), "training")


class LayerModes:
    """Only changes since the script's start are noted, so a resumed script may start in other modes."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = list(model.modules())
        self._variables = [vars(layer) for layer in self._layers if _keeps_mode(layer)]
        self._others = [layer for layer in self._layers if not _keeps_mode(layer)]
        self._first, self._last = [layer.training for layer in self._layers], self._glance()
        self.noted = ""
        """The switched layers of the last pass, as text. It is empty if there were none."""

    def note(self) -> None:
        if (now := self._glance()) != self._last:
            pairs = zip(self._layers, self._first, strict=True)
            switched = bytes(layer.training != first for layer, first in pairs)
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

    def _glance(self) -> list[bool]:
        """A module's attributes are slow to look up, so this reads the dicts that hold them."""
        return [*map(_MODE, self._variables), *(layer.training for layer in self._others)]
