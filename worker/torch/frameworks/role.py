"""What a framework's adapter knows of its worker and its job, also before it has joined."""

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.script.participant import RESERVED_NAMES, participant
from pscluster.worker.torch.frameworks.cures import reworded
from pscluster.worker.torch.state.training import updates_on_workers
from pscluster.worker.torch.state.variables import pass_over_package


class Role:
    """Tells the worker that a framework runs its loop, and tells the adapter what kind of job that is."""

    def __init__(self, packages: Sequence[ModuleType], cures: Mapping[str, str]) -> None:
        """The variables in these packages' functions are not the script's. `cures` are as for `reworded`."""
        self._participant = own = participant()
        own.reword = lambda text: reworded(text, cures)
        own.has_framework, mode = True, own.sync.kind
        self.mode, self.shares_steps = mode.name, mode.shares_steps
        self.on_workers = updates_on_workers(own, servable=False, has_tables=False)
        self.sees_gradient = self.on_workers or mode.has_periods
        """Whether this worker runs the optimiser, so that `step` can call its `before_update`."""
        for package in packages:
            pass_over_package(package)
        if own.spec and "batch" in own.spec.train.model_fields_set:
            raise InputError(
                "train.batch does not apply to a framework's script, which plans its steps from its own "
                "batch size; remove the key, and set the size in the script"
            )

    @property
    def is_chief(self) -> bool:
        return self._participant.is_chief

    @property
    def has_peers(self) -> bool:
        """False in a job without servers, which can never have a second worker."""
        return self._participant.has_peers

    @property
    def has_joined(self) -> bool:
        """Whether the first loop has been opened."""
        return self._participant.loop is not None

    @property
    def is_new_run(self) -> bool:
        """False if the run has a checkpoint, or has begun without this worker. It is known before `join`."""
        return not (self._participant.welcome.stored or self._participant.welcome.is_late)

    @property
    def run_number(self) -> int:
        """A random number that all workers of a run have alike, also on a resume."""
        return self._participant.welcome.script_seed

    def is_first_on_host(self) -> bool:
        """True on one worker of each host. The others wait until that one has joined."""
        return self._participant.take_host_turn()

    def at_late_lead(self, make_up: Callable[[], None]) -> None:
        """`make_up` is called if the chief is lost after this worker's script has ended."""
        self._participant.before_rerun = make_up

    @property
    def workers(self) -> int:
        """How many workers the job starts with."""
        return self._participant.welcome.workers

    @property
    def caught_up(self) -> bool:
        return not self._participant.is_catching_up

    @property
    def train(self) -> TrainSpec:
        """The job's own `train` section."""
        return self._participant.train()

    def restart(self, reason: str) -> NoReturn:
        """Starts this worker's script again. No step is lost, even if all workers do so."""
        self._participant.restart(reason)

    def log(self, figures: Mapping[str, Any]) -> None:
        """Shows a framework's figures on the dashboard, as far as they are numbers and there is room."""
        for name, value in figures.items() if self._participant.loop else ():
            name = re.sub(r"[^\w./@-]+", "_", str(name)).lstrip("./@-")[:64]
            name = f"logged_{name}" if name in RESERVED_NAMES else name
            is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
            if name and is_number and self._participant.has_room_for(name):
                self._participant.log({name: value})
