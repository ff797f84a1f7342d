"""Zeroes a share of the values in training and scales up the rest; passes them through in inference."""

from pydantic import Field

from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class DropoutOptions(Options):
    rate: float = Field(0.5, ge=0, lt=1)


@register("dropout", DropoutOptions)
class Dropout(Layer[DropoutOptions]):
    precision = "either"
    reads = "neither"
    random = True

    def forward(self, call: Call) -> None:
        if call.training:
            self._drop(call, call.inputs[0], call.output)
        else:
            call.device.convert(call.inputs[0], call.output)

    def backward(self, call: Call) -> None:
        self._drop(call, call.dy, call.dx[0])

    def _drop(self, call: Call, source: Array, result: Array) -> None:
        """Applies the mask. It is a hash of the position, so backward computes it again, and none is kept."""
        shape = (len(source), -1, source.shape[-1]) if source.ndim == 4 else (len(source), 1, -1)
        call.device.dropout(source.reshape(shape), result.reshape(shape), call.key, self.options.rate)
