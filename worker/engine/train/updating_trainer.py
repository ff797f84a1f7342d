"""The layer engine with `cluster.update: workers`: every worker applies the mean gradient to its own copy.

In a pool, backward writes the gradient straight into the worker's block, and the update reads the mean from
there. Outside one, the servers take the mean.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import MEAN, Floats, Model, TensorSpec
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.worker.engine import devices
from pscluster.worker.engine.train.own_version import OwnVersion
from pscluster.worker.engine.train.trainer import Trainer
from pscluster.worker.runtime.local_shard import Solo
from pscluster.worker.runtime.pool.device import Pooling
from pscluster.worker.runtime.session import Turn
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.loop import Contribution

NO_OPTIONS: Hyper = ((),)
"""Servers that only average take no options."""
RECEIPT = TensorSpec("pscluster.receipt", (1,), "buffer")
"""It follows the gradient, so that even a pool has a chunk to push, whose reply ends the step."""


def for_averaging(model: Model) -> Model:
    """Returns what such a worker declares. A buffer's new values are averaged as a gradient is."""
    tensors = (*(TensorSpec(tensor.name, tensor.shape) for tensor in model.tensors), RECEIPT)
    return replace(
        model, tensors=tensors, rule=MEAN, clip_norm=None, worker_state=True, contents=model.tensors
    )


class UpdatingTrainer(Trainer):
    """Also owns the version. That changes only when a turn begins, so a view change finds it whole."""

    def _join(self, ready: m.Ready, initial: Callable[[], Floats]) -> None:
        self._initial, self._version = initial, OwnVersion(self._model, self._device, self._arithmetic())
        self._shared = devices.open_shared(self._device) if self._spec.cluster.sum_on_gpus else None
        self._last: Turn | None = None
        self._block: Any = None
        """This worker's block as a flat array, from the first turn of its view on."""
        self._rescued: Any = None
        """What the block held when it was vacated. That is the mean, if the last step turns out to count."""
        self._session.join(
            replace(ready, model=for_averaging(self._model)),
            initial,
            mirror=self._mirror,
            holder=self._hold,
            state=self._version,
            pooling=Pooling(self._shared, self._vacate) if self._shared else None,
        )

    def _take_version(self, turn: Turn) -> None:
        last, self._last, how = self._last, turn, turn.handover.how
        self._session.tear()
        if how == "fetched":
            self._version.restore(turn.handover.files)
        elif how == "initial":
            self._version.start_from(self._initial())
        elif how == "stepped" and last and not (last.skipped or last.view.solo):
            self._version.apply(self._mean(last, turn), self._options.at(last.step))
        self._session.mend()
        self._session.lend()
        had_copy, self._rescued, self._weights = self._rescued is not None, None, self._version.weights
        if had_copy and self._shared:
            self._shared.trim()
        self._pushes = not (turn.view.solo or turn.block)
        gradient = self._room_for_gradient(turn)
        if gradient is not self._gradient:
            self._let_go()
            self._gradient = gradient
        if turn.step == self._model.steps:  # No pass follows, which would have waited for the update.
            self._device.synchronize()

    def _mean(self, last: Turn, turn: Turn) -> Any:
        if last.view.is_one_pool:
            return self._block if self._rescued is None else self._rescued
        if not self._mirror:
            return turn.weights
        self._mirror.await_weights()
        return self._mirror.weights

    def _room_for_gradient(self, turn: Turn) -> Any:
        if not (turn.block and self._shared):
            return self._mirror.gradient if self._mirror and self._pushes else turn.gradient
        if self._block is None:
            self._block = self._shared.array(turn.block)
        return self._block

    def _vacate(self) -> None:
        """Lets go of the block. A step may count although its view has ended, so its mean is kept."""
        if self._block is not None and self._last and self._last.view.is_one_pool:
            self._rescued = self._block.copy()
        self._block = self._gradient = None
        self._let_go()

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        super().open(turn, pieces)
        if not pieces:  # The empty push that follows lets the next mean overwrite the last.
            self._device.synchronize()

    def idle_options(self, turn: Turn) -> Hyper:
        return self._options.at(turn.step) if turn.view.solo else NO_OPTIONS

    def send(self, turn: Turn) -> Contribution:
        weight, chunks = self._batches.weight(turn.view, self._pieces[0]), self._session.plan.chunks
        if self._pushes:  # Backward has finished all chunks but the one with the receipt.
            self._push(turn, chunks[-1:], weight, NO_OPTIONS)
        contribution = super().send(turn)  # It waits for the device.
        if turn.block:
            self._session.push(turn, chunks, weight, NO_OPTIONS)
        return contribution

    def _push(self, turn: Turn, chunks: Sequence[int], weight: float, hyper: Hyper) -> None:
        super()._push(turn, chunks, weight, NO_OPTIONS)

    def _look_ahead(self, turn: Turn) -> None:
        """Does nothing: no tensor of the next version exists before the whole mean is here."""

    def _hold(self, member_id: str, model: Model, plan: Plan) -> Solo:
        return Solo(member_id, plan, self._version.optimizer)
