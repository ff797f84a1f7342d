"""A gated recurrent unit over a sequence, as torch.nn.GRU. The state starts at zero in every sample."""

from collections.abc import Sequence

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.initial import Init
from pscluster.worker.engine.base.operations import GruArrays
from pscluster.worker.engine.base.shapes import Array, Shape, describe
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import LearnedOptions, Width

_JOINED = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
_GATES = {"z": 1, "r": 0, "c": 2}
"""Where each gate of a split layer lies in PyTorch's order: reset, update, candidate."""


class GruOptions(LearnedOptions):
    units: Width
    init: Init = "pytorch"
    bias_init: Init = "pytorch"
    last: bool = False
    """It gives only the last state."""
    split: bool = False
    """Each gate has tensors of its own, and the state's side has no bias, as in SINGA."""


@register("gru", GruOptions)
class Gru(Layer[GruOptions]):
    reads = "inputs"

    def set_up(self) -> Shape:
        options, shape = self.options, self.input_shapes[0]
        if len(shape) != 2:
            raise InputError(
                f"{self.name} needs a sequence, [steps, features], but gets {describe(shape)}; put an "
                "embedding, a one_hot or a reshape layer before it"
            )
        units, biases = options.units, (2 - options.split) * options.bias
        shapes = [(3 * units, shape[1]), (3 * units, units), *[(3 * units,)] * biases]
        self.joined = dict(zip(_JOINED, shapes, strict=False))
        for role, (rows, *columns) in self.joined.items():
            init = options.init if columns else options.bias_init
            if options.split:
                for gate in _GATES:
                    self.add_tensor(f"{role.removesuffix('l0')}{gate}", (units, *columns), init, fan_in=units)
            else:
                self.add_tensor(role, (rows, *columns), init, fan_in=units)
        return (units,) if options.last else (shape[0], units)

    def rooms(self, use: Use) -> dict[str, Room]:
        states = (use.n, self.input_shapes[0][0], self.options.units)
        gates = (*states[:2], 3 * self.options.units)
        rooms = {"gates": Room(gates), "before": Room(states), "recurrent": Room(states)}
        rooms["dhidden"] = Room(gates, "backward")
        if self.options.last:
            rooms |= {"states": Room(states, "forward"), "dstates": Room(states, "backward")}
        if self.options.split:
            for role, shape in self.joined.items():
                rooms |= {role: Room(shape), f"d{role}": Room(shape, "backward")}
        return rooms | {"work": Room((use.n, 3 * self.options.units))}

    def forward(self, call: Call) -> None:
        rooms, split = call.rooms, self.options.split
        joined = [rooms[role] for role in self.joined] if split else call.params
        if split:
            for part, param in zip(self._parts(joined), call.params, strict=True):
                part[...] = param
        call.device.matmul(_rows(call.inputs[0]), joined[0].T, _rows(rooms["gates"]))
        states = rooms.get("states", call.output)
        input_bias, state_bias = [*joined[2:], None, None][:2]
        call.device.gru(_arrays(call, joined[1]), input_bias, state_bias, states)
        if self.options.last:
            call.output[...] = states[:, -1]

    def backward(self, call: Call) -> None:
        device, rooms, split = call.device, call.rooms, self.options.split
        joined = [rooms[role] for role in self.joined] if split else call.params
        dstates = rooms.get("dstates", call.dy)
        if self.options.last:
            dstates.fill(0)
            dstates[:, -1] = call.dy
        device.gru_gradient(_arrays(call, joined[1]), dstates, rooms["dhidden"])
        sides = _rows(rooms["gates"]), _rows(rooms["dhidden"])
        if call.grads:
            grads = [rooms[f"d{role}"] for role in self.joined] if split else call.grads
            with call.aside():
                for side, source, grad in zip(sides, (call.inputs[0], rooms["before"]), grads, strict=False):
                    device.matmul(side.T, _rows(source), grad)
                for side, grad in zip(sides, grads[2:], strict=False):
                    device.column_sums(side, grad)
                if split:
                    for part, grad in zip(self._parts(grads), call.grads, strict=True):
                        grad[...] = part
        if call.dx[0] is not None:
            device.matmul(sides[0], joined[0], _rows(call.dx[0]))

    def _parts(self, joined: Sequence[Array]) -> list[Array]:
        units = self.options.units
        return [array[at * units : (at + 1) * units] for array in joined for at in _GATES.values()]


def _arrays(call: Call, weight: Array) -> GruArrays:
    return GruArrays(weight, *(call.rooms[name] for name in ("gates", "before", "recurrent", "work")))


def _rows(sequences: Array) -> Array:
    return sequences.reshape(-1, sequences.shape[-1])
