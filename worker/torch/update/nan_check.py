"""How a worker that runs the optimiser on its own gradient finds one that is not finite."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from pscluster.common.errors import JobFailed
from pscluster.worker.torch.state.async_scalars import AsyncScalar, AsyncScalars
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.loop_state import LoopState

STEPS_APART = 16
LEAST_SCALE = 2.0**-30
"""No sound gradient overflows at this scale."""


def are_finite(grads: Sequence[Tensor]) -> bool:
    found = torch.zeros((), device=grads[0].device)
    with torch.no_grad():
        dense = [real(grad._values() if grad.is_sparse else grad) for grad in grads]
        torch._amp_foreach_non_finite_check_and_unscale_(dense, found, torch.ones_like(found))
    return not found


def check_scale(state: LoopState) -> None:
    """Raises JobFailed if a worker that steps by itself has lowered its scaler's scale in vain."""
    if state.scaler and not state.steps % STEPS_APART and state.scaler.get_scale() < LEAST_SCALE:
        raise JobFailed(f"by step {state.steps}, the gradient is not finite at any scale; lower the rate")


class NanCheck:
    """Notices that a GPU has applied such a gradient, without making any step wait.

    The weights that it reaches never become finite again, so a look now and then is enough.

    A tensor that began with an infinity, as a mask may, is left out.
    """

    def __init__(self, params: Sequence[Tensor], readings: AsyncScalars, step: int) -> None:
        """`params` are at version `step`."""
        self._params = [param for param in params if param.dtype != torch.float16 and param.numel()]
        self._readings = readings
        self._began_finite = self._finite() if self._params else None
        self._unseen = range(step, step)
        self._looks: deque[tuple[range, AsyncScalar]] = deque()
        self.failed = False

    def applied(self, step: int) -> None:
        self._unseen = range(self._unseen.start, step + 1)
        if len(self._unseen) >= STEPS_APART:
            self._look()
        self._judge(wait=False)

    def check(self) -> None:
        """Waits until every step so far is known to have been finite."""
        self._look()
        self._judge(wait=True)

    def _finite(self) -> Tensor:
        with torch.no_grad():
            return torch.stack(torch._foreach_norm(self._params, 1)).isfinite()

    def _look(self) -> None:
        if self._unseen and self._began_finite is not None:
            spoiled = (self._began_finite & ~self._finite()).any()
            self._looks.append((self._unseen, self._readings.of(spoiled)))
        self._unseen = range(self._unseen.stop, self._unseen.stop)

    def _judge(self, *, wait: bool) -> None:
        while self._looks and (wait or self._looks[0][1].done()):
            steps, spoiled = self._looks[0]
            if spoiled.result():
                self.failed = True
                when = f"one of the steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
                raise JobFailed(
                    f"the gradient was not finite at {when}; lower the rate. To skip such steps on one GPU, "
                    "pass join() a GradScaler or set cluster.servers=1"
                )
            self._looks.popleft()
