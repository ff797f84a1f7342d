"""Makes the job's model and state from what a script has prepared, and joins with them."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.accelerate.carry import Carry
from pscluster.worker.torch.frameworks.accelerate.steps import Steps, params_of
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.state.script_state import Settled


class _Batches:
    """Accelerate's count of the batches that it has accumulated."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._accelerator.step = state["step"]


class Notes(Settled):
    """What a script may do on the first chief alone, and what joiners and the next chief must know of."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.project: str | None = None
        """The name that the trackers have been given."""

    def state_dict(self) -> dict[str, Any]:
        saved = self._accelerator.project_configuration.iteration
        return {"project": self.project, "saved": saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.project = self.project or state["project"]
        self._accelerator.project_configuration.iteration = state["saved"]


def present_optimizers(accelerator: Any) -> list[Optimizer]:
    """An optimiser that was prepared later takes the place of those with which it shares parameters."""
    found, taken = list[Optimizer](), set[int]()
    for prepared in reversed(accelerator._optimizers):
        params = set(map(id, params_of(prepared.optimizer)))
        if not params & taken:
            found.insert(0, prepared.optimizer)
            taken |= params
    return found


def networks_of(accelerator: Any) -> dict[Optimizer, list[int]]:
    """Returns the numbers of the prepared models that each optimiser trains."""
    owners = {id(p): number for number, own in enumerate(accelerator._models) for p in own.parameters()}
    found = {own: {owners.get(id(p), -1) for p in params_of(own)} for own in present_optimizers(accelerator)}
    return {own: sorted(numbers) for own, numbers in found.items()}


def _whole_model(accelerator: Any, networks: Mapping[Optimizer, list[int]]) -> nn.Module:
    """Several models get the names that `save_state` gives to their files."""
    numbers = sorted({number for own in networks.values() for number in own})
    if -1 in numbers:
        raise InputError(
            "a prepared optimiser has a parameter that is in no prepared model; pass every module that it "
            "trains to accelerator.prepare(), and put a lone parameter into an nn.ParameterList"
        )
    models = {f"model_{number}" if number else "model": accelerator._models[number] for number in numbers}
    return nn.ModuleDict(models) if len(models) > 1 else next(iter(models.values()))


def _is_peft(model: nn.Module) -> bool:
    return any(getattr(own, "peft_config", None) for own in model.modules())


def join(driver: Driver, accelerator: Any, notes: Notes, export: str | None) -> Steps:
    """It is called again when the script has prepared another optimiser."""
    networks = networks_of(accelerator)
    model = _whole_model(accelerator, networks)
    if hasattr(driver, "job") and set(map(id, model.parameters())) <= set(
        map(id, driver.training.model.parameters())
    ):
        model = driver.training.model
    schedulers = [own.scheduler for own in accelerator._schedulers]
    for own in () if driver.shares_steps else schedulers:  # One that was made after `prepare` has a wrapper.
        if any(own.optimizer is prepared for prepared in accelerator._optimizers):
            own.optimizer = own.optimizer.optimizer
            warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been overridden")
    carry = Carry(model)
    state = {"accelerator": _Batches(accelerator), "notes": notes, "gradients": carry}
    state |= {f"scheduler {number}": own for number, own in enumerate(schedulers)}
    state |= {f"registered object {number}": own for number, own in enumerate(accelerator._custom_objects)}
    driver.join(
        model,
        list(networks),
        [] if driver.shares_steps else schedulers,
        scaler=accelerator.scaler,
        clip_norm=None,
        state=state,
        export=export or ("trained" if _is_peft(model) else "all"),
        overflow_holds_schedule=True,
    )
    driver.job._joined += accelerator._schedulers
    return Steps(driver, networks, carry)


def check_schedulers(driver: Driver) -> None:
    """Raises InputError for a scheduler that a joiner or a resume would begin anew."""
    kept = [getattr(own, "optimizer", None) for own in driver.training.script.things]
    kept = [getattr(own, "optimizer", own) for own in kept]
    for inner in driver.training.state.optimizer.inners if driver.shares_steps else ():
        if "initial_lr" in inner.param_groups[0] and not any(inner is own for own in kept):
            raise InputError("the optimiser has a scheduler; pass it to accelerator.prepare()")
