"""The options that a job's `optimizer` section gives to each step."""

from pscluster.common.optim.rules import choose_rule
from pscluster.common.optim.update import Hyper
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.common.spec.optimizer import OptimizerSpec


class StepOptions:
    def __init__(self, optimizer: OptimizerSpec, total_steps: int) -> None:
        self._optimizer, self._total_steps, self._options = optimizer, total_steps, optimizer.options()
        self._rule = choose_rule(optimizer.type, self._options)

    def at(self, step: int) -> Hyper:
        """Returns the update rule's options, with the rate that the schedule has for this step."""
        rate = learning_rate(self._optimizer, step, self._total_steps)
        return (self._rule.pack({**self._options, "lr": rate}),)
