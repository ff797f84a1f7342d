"""Layers that pass values on as they are."""

from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


@register("identity")
class Identity(Layer[Options]):
    """Copies its input. The engine also puts one wherever a layer needs its input in another type."""

    precision = "either"
    reads = "neither"

    def forward(self, call: Call) -> None:
        call.device.convert(call.inputs[0], call.output)

    def backward(self, call: Call) -> None:
        call.device.convert(call.dy, call.dx[0])


@register("stop_gradient")
class StopGradient(Identity):
    opaque = True
