"""For a layer type of your own, written once for the CPU and the GPU. See docs/layers.md."""

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import logical
from pscluster.worker.engine.execute.gradient_check import check_gradients
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import Options, TrainedOptions

__all__ = [
    "Call",
    "InputError",
    "Layer",
    "Options",
    "Room",
    "TrainedOptions",
    "Use",
    "check_gradients",
    "logical",
    "register",
]
