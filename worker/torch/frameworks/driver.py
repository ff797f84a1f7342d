"""What the adapters of all frameworks share: their way into the job, and their view of its steps."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pscluster.common.protocol.messages import Use
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.data.plain_draws import PlainDraws
from pscluster.worker.torch.frameworks.consensus import Consensus
from pscluster.worker.torch.join import join
from pscluster.worker.torch.loop.batches import ScriptBatches
from pscluster.worker.torch.loop.weighing import PassPlace
from pscluster.worker.torch.state.figures import LOSS, LOSS_WEIGHT
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training


class Driver(Consensus):
    """Owns a framework's `Job`. The adapter calls it in place of `join`, `job.batches` and `job.step`.

    A framework counts its own steps, but a step may be done again and a joiner begins in the middle. So the
    adapter moves the framework's counters only when `step` returns true, and gives them to joiners as
    `state`. Outside sync mode there is no such state, and the counters follow `job.steps_done`.
    """

    def __init__(self, *packages: ModuleType, cures: Mapping[str, str]) -> None:
        super().__init__(packages, cures)
        self.on_lead: Callable[[], None] = lambda: None
        """It is called when this worker has become the chief, and so also at the start. That may be within
        `step`, when the model has moved on and the adapter's counters have not."""
        self._has_led, self._draws = False, PlainDraws()
        self._batches: ScriptBatches | None = None

    @property
    def training(self) -> Training:
        return self.job._training

    def join(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        *,
        scaler: torch.amp.GradScaler | None,
        clip_norm: float | None,
        state: Mapping[str, Any],
        export: str,
        overflow_holds_schedule: bool,
    ) -> None:
        """`clip_norm` is for servers that run the optimiser. Elsewhere, `before_update` must clip."""
        self.job = join(
            model,
            list(optimizers),
            scheduler=list(schedulers),
            scaler=scaler,
            clip_norm=None if self.sees_gradient else clip_norm,
            state=state if self.shares_steps else None,
            export=export,
        )
        loop_state = self.job._training.state
        loop_state.waits_for_update = bool(overflow_holds_schedule and self.on_workers and loop_state.scaler)

    def keep_apart(self, things: Sequence[Any]) -> None:
        """The adapter has these objects' state in its own, so the job must not find them in the script."""
        self.job._joined += things

    # The loop.

    def open_loop(
        self,
        loader: DataLoader[Any],
        grouping: Grouping,
        *,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> None:
        """Begins one pass over the loader, or so many epochs or steps. Only sync mode has further loops."""
        settings = dict.fromkeys(("batch", "micro_batch", "pieces", "seed", "shuffle"))
        settings |= {"epochs": epochs, "steps": steps}
        if self.shares_steps:
            state = self.wait_for_chief(torch.get_rng_state().numpy().tobytes().hex())
            self._draws.begin_loop(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
            grouping.draws = self._draws
        self._batches = self.job._open_loop(loader, settings, {}, grouping, drop_last=False, batched=False)

    def next_pass(self) -> tuple[Any] | None:
        """Returns the next pass's samples in a tuple, or None at the loop's end. It may load the state."""
        assert self._batches is not None
        self._draws.set_aside()
        try:
            found = (next(self._batches),)
        except StopIteration:
            found, self._batches = None, None
        if not found:
            self._draws.end_loop()
        elif not (self.has_peers or self._participant.model.pieces):
            self._draws.take_up()  # A lone worker's passes draw what one process's would.
        self._note_lead()
        return found

    @contextlib.contextmanager
    def outside_pass(self) -> Iterator[None]:
        """Surrounds code that one process would run between two batches, and here in an open pass."""
        clock = self._participant.session.clock
        use = clock.turn_to(Use.SCRIPT)
        self._draws.take_up()
        yield
        clock.turn_to(use)
        if self.has_peers:
            self._draws.set_aside()

    def close_loop(self, *, raised: bool = False) -> None:
        """Ends the loop before its last step, as `break` or an exception would."""
        batches, self._batches = self._batches, None
        if batches and raised:
            batches.close()
        elif batches:
            self._draws.set_aside()
            batches.finish()
            self._participant.leave_loop(for_good=True)
        self._draws.end_loop()

    def decided(self, choice: int) -> int:
        """After a loop, returns `choice`; or, on a worker that catches up, what the job has chosen there."""
        progress = self._loop.progress
        figures = progress.recorded_figures() or {"choice": float(choice)}
        progress.note_figures(figures)
        return int(figures["choice"])

    @property
    def is_at_limit(self) -> bool:
        """Whether the job's `train.steps` or `train.epochs` leave a further loop no batch."""
        return self._loop.progress.is_at_limit

    def scale(self, factor: float) -> None:
        """Changes the loop's `Grouping.scale` from the open pass on. It must come before backward."""
        self._loop.learner.weighing.rescale(factor)

    @property
    def place(self) -> PassPlace:
        return self._loop.learner.place

    @property
    def share_of_batch(self) -> float:
        """How much the open pass's loss counts in that of its loader's batch. It is known after backward.

        The shares of a batch's passes add up to 1 over all workers.
        """
        return self._loop.learner.weighing.share_of_loss()

    @property
    def count_of_loss(self) -> float:
        """What the open pass's loss is the mean over: its targets, or else its samples."""
        return self._loop.learner.weighing.count_of_loss()

    @property
    def loss_is_sum(self) -> bool:
        """Whether the open pass's loss is a sum over its samples. It is known after backward."""
        return self._loop.learner.watch.is_sum

    @property
    def has_whole_gradient(self) -> bool:
        """Whether the open pass's `.grad` is all that the update will see, as on a lone worker."""
        return not self._loop.learner.watch.is_partial

    @property
    def has_next_step(self) -> bool:
        """Whether the loop goes on after the step that has just ended. A stream is read to find that out."""
        return self._loop.progress.has_batch()

    def add(self, sums: Mapping[str, Any]) -> None:
        """Adds the open pass's figures to the step's `totals`. All workers must give the same names."""
        counts = self.place.piece.counts
        self.job._training.figures.add(sums if counts else dict.fromkeys(sums, 0.0))

    def step(
        self,
        loss: Tensor | None,
        *,
        weight: float | None = None,
        before_update: Callable[[], object] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> bool:
        """Ends a pass, and returns whether the model has moved on, as `job.step` does.

        If this worker `sees_gradient`, `before_update` runs when `.grad` is the whole step's, and unscaled.
        """
        clips = [before_update] if before_update and self.sees_gradient else []
        return self.update(loss, weight, Update(None, optimizer, clips))

    def update(self, loss: Tensor | None, weight: float | None, update: Update) -> bool:
        """Is `step` for an adapter that says more about the update."""
        self._turn = self._participant.loop.turn if self._participant.loop else None
        self._draws.set_aside()
        stepped = self.job._step(loss, weight, update)
        if stepped or not (self.shares_steps and self.place.is_last):  # What follows a void step runs again.
            self._draws.take_up()
        self._note_lead()
        return stepped

    @property
    def totals(self) -> dict[str, Any]:
        """The sums of the last step: of all workers if they run the optimiser, and otherwise of this one."""
        return self.job._training.figures.totals

    @property
    def loss(self) -> Any:
        """The last step's loss, from the same workers as `totals`. It is None if no pass has given one."""
        totals = self.totals
        return totals[LOSS] / totals[LOSS_WEIGHT] if totals.get(LOSS_WEIGHT) else None

    @property
    def was_skipped(self) -> bool:
        """Whether an overflow has held the last step's schedule back."""
        return self.job._training.state.was_skipped

    def weights(self) -> dict[str, Tensor]:
        """Returns the model's live tensors by name, without those that `export` leaves out."""
        return self.job._exports.tensors(self.job._training.model)

    def _note_lead(self) -> None:
        if self.is_chief and not self._has_led:
            self._has_led = True
            self.on_lead()
