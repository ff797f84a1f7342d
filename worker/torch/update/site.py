"""Where a PyTorch script's update runs: on the servers, on every worker, or in one that trains alone."""

from collections.abc import Callable

from torch import Tensor

from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.session import Turn
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.torch.state.optimizer import Update


class UpdateSite:
    """`push.Pusher` sends gradients to servers that update. `mean.MeanPusher` sends them to servers that only
    average, and runs the script's optimiser on the mean. `local_shard.TorchShard` runs it with no servers.

    The learner picks one for each turn, and nothing else needs to know which.
    """

    restores_skipped_steps: bool
    """Whether a step that was not finite is rolled back, so that the loop's body has to run for it again."""
    has_seen_edits = False
    """Whether the script has changed a trained parameter between two steps."""

    @property
    def can_take_back(self) -> bool:
        """Whether a pass may have to be undone here, so that the buffers must be copied before it."""
        return False

    def load(self, turn: Turn) -> None:
        """Makes the turn's version the model's present values."""

    def note_restore(self) -> None:
        """Comes when the model has been given other values than the last update's."""

    def open_last_pass(self, turn: Turn, weight: Callable[[], float]) -> None:
        """Comes before the forward pass of a step's last micro-batch.

        During backward, `weight` says what that pass's weight seems to be, or 0 if it cannot tell.
        """

    def check_last_pass(self, turn: Turn) -> None:
        """Raises InputError if the script has done something in this step that the update would get wrong."""

    def send(self, weight: float, update: Update, last_check: Callable[[], None]) -> Hyper:
        """Hands the step's gradient over. `weight` is that of the last pass. Returns the options sent.

        `last_check` waits for the device, and may raise. It runs when that costs least, before the step
        counts.
        """
        raise NotImplementedError

    def read_loss(self, loss: Tensor) -> Loss:
        """Returns the loss as a number, or as one that is still on its way from the GPU."""
        return float(loss)

    def check_finite(self) -> None:
        """Raises JobFailed if a gradient that was not finite has reached the model."""

    def leave_loop(self, *, raised_in_pass: bool) -> None:
        """Comes when the script's loop ends, for whatever reason."""
