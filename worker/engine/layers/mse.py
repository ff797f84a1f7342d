"""The squared difference of two inputs, as torch.nn.functional.mse_loss."""

from pscluster.worker.engine.layers.base import Call, register
from pscluster.worker.engine.layers.score import ReducedOptions, ValueScore


@register("mse", ReducedOptions)
class MeanSquaredError(ValueScore[ReducedOptions]):
    def score(self, call: Call) -> None:
        xp = call.xp
        error = xp.subtract(call.inputs[0], self.targets(call), out=call.rooms["slope"])
        self.give_mean(call, xp.multiply(error, error, out=call.rooms["terms"]))
        error *= 2 / self.size
        if call.dx[0] is not None:
            xp.multiply(error, call.dy, out=call.dx[0])
        if call.dx[1] is not None:
            error *= call.dy
            self.give_targets_gradient(call, xp.negative(error, out=error))
