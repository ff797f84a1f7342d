"""What a training loop can ask of its session, whether it runs in a job or under plain `python`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Member
from pscluster.worker.protocol.shelf import File
from pscluster.worker.protocol.wall_clock import WallClock
from pscluster.worker.runtime.local_shard import MakeHolder, host_holder
from pscluster.worker.runtime.own_state import StateSource
from pscluster.worker.runtime.pool.device import Pooling
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.runtime.turns import Mirror, Turn

if TYPE_CHECKING:
    from pscluster.worker.runtime.tables import Tables


class BaseSession(ABC):
    """A loop calls `join` once, and then `next_turn`, `push` and `finish` for each step.

    `Session` implements this for a worker of a job, and `OfflineSession` for a script that runs by itself.
    """

    me: Member
    clock: WallClock
    """The session turns it for its own waits and states, and a loop for its loading and a script's work."""
    torn = False
    """True while the worker changes its own state. If an exception leaves it so, there is nothing to save."""

    def tear(self) -> None:
        self.torn = True

    def mend(self) -> None:
        self.torn = False

    @property
    @abstractmethod
    def plan(self) -> Plan:
        """How the model is cut into chunks. It is known from the first turn on."""

    @property
    @abstractmethod
    def tables(self) -> "Tables":
        """The model's embedding tables, wherever they are held."""

    @abstractmethod
    def join(
        self,
        ready: m.Ready,
        initial: Callable[[], Floats],
        *,
        mirror: Mirror | None = None,
        holder: MakeHolder = host_holder,
        state: StateSource | None = None,
        frozen: File | None = None,
        pooling: Pooling | None = None,
        overlapping: Overlapping | None = None,
    ) -> None:
        """Declares the model. `initial` gives version 0 as a flat array, and only one worker calls it.

        `state` and `frozen` give what lives on the workers to checkpoints and to workers that lack it. With
        `pooling`, a turn may have a block of GPU memory for the gradient.
        """

    @abstractmethod
    def next_turn(self) -> Turn:
        """Waits for the version after the last push; or, after a view change, for the one to go on from."""

    def check(self, *, leaving: bool = False) -> bool:
        """Does what the coordinator has asked since the turn began. Returns False if the turn is void.

        A script that is `leaving` its loop may change the frozen tensors, so it waits until they are saved.
        """
        return True

    def settle(self) -> bool:
        """At a loop's end, waits until all workers have the same model. Returns False if the turn is void."""
        return True

    def lend(self) -> None:  # noqa: B027
        """Gives the worker's state to those who have asked for this turn's version."""

    def expect(self, horizon: m.Horizon) -> None:  # noqa: B027
        """Tells the status how far the script means to train."""

    @abstractmethod
    def begin(self, state: str) -> None:
        """Says what this worker does now, so that it is not taken for a stall. Restarts the step's clock."""

    @abstractmethod
    def goes_on(self, turn: Turn, step: int, samples: int = 0) -> bool:
        """Reports progress within a period, with the `samples` of a step that has just been taken.

        Returns False if the view has changed, so the rest is in vain.
        """

    @abstractmethod
    def push(
        self,
        turn: Turn,
        chunks: Sequence[int],
        weight: float,
        hyper: Hyper,
        absent: Sequence[int] = (),
        *,
        packed: bool = False,
    ) -> None:
        """Lends finished chunks of the gradient until the next turn. One thread at a time may call it.

        If the step has a codec, they are packed here, unless a GPU has `packed` them already. Without
        servers it does nothing, and `finish` applies the gradient.
        """

    @abstractmethod
    def finish(
        self,
        turn: Turn,
        samples: int,
        loss: Loss,
        hyper: Hyper,
        absent: Sequence[int] = (),
        weight: float | None = None,
    ) -> None:
        """Ends a turn whose gradient is complete and, if there are servers, is being pushed.

        `weight` is what `loss` is the mean over, if not the samples.
        """

    @abstractmethod
    def log(self, step: int, figures: dict[str, float]) -> None:
        """Records a script's own figures on version `step`."""

    @abstractmethod
    def report_steps(self, *, wait: bool) -> None:
        """Passes on the finished steps whose loss is known; with `wait`, all of them."""

    @abstractmethod
    def report(self, message: m.Message) -> None:
        """Tells the coordinator what the script has done, such as that it has left its loop."""
