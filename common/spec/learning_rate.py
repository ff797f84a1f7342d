"""The learning rate as a pure function of the step, so that no member has scheduler state to lose."""

import math

from pscluster.common.spec.optimizer import OptimizerSpec, ScheduleSpec

_DEFAULT_GAMMA = 0.1
_LARGEST = 1e30
"""A rate that grows without end stays a float32, and the job fails as any other that diverges."""


def learning_rate(optimizer: OptimizerSpec, step: int, total_steps: int) -> float:
    """Returns the rate of step `step`, counted from 0, in a job of `total_steps` steps.

    Warm-up scales the first steps by (step + 1) / warmup. Schedules that count steps count them from
    the start of the job; those that run down to `min_lr` begin when the warm-up ends.
    """
    schedule = optimizer.schedule
    try:
        rate = min(_rate(schedule, optimizer.lr, step, total_steps), _LARGEST)
    except OverflowError:
        rate = _LARGEST
    return rate * (step + 1) / schedule.warmup if step < schedule.warmup else rate


def _rate(schedule: ScheduleSpec, base: float, step: int, total_steps: int) -> float:
    if schedule.type == "table":
        rows = zip(schedule.milestones or (), schedule.rates or (), strict=True)
        return [base, *(rate for start, rate in rows if start <= step)][-1]
    if schedule.type == "ramp":
        progress = step / (schedule.decay_steps or 1)
        return (1 - progress) * base + progress * (schedule.final_lr or 0.0)
    floor = schedule.min_lr or 0.0
    return floor + (base - floor) * _factor(schedule, step, total_steps)


def _factor(schedule: ScheduleSpec, step: int, total_steps: int) -> float:
    gamma = _DEFAULT_GAMMA if schedule.gamma is None else schedule.gamma
    power = 1.0 if schedule.power is None else schedule.power
    span = schedule.decay_steps or max(total_steps - schedule.warmup, 1)
    progress = min(max(step - schedule.warmup, 0) / span, 1.0)
    match schedule.type:
        case "step":
            return gamma ** (step // (schedule.step_size or 1))
        case "multistep":
            return gamma ** sum(milestone <= step for milestone in schedule.milestones or ())
        case "exponential":
            return gamma**step
        case "inv":
            return math.pow(1 + gamma * step, -power)
        case "polynomial" | "linear":
            return math.pow(1 - progress, power)
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "sigmoid":
            return 1 / (1 + math.exp(min(-gamma * (step - (schedule.midpoint or 0)), 700)))
        case _:
            return 1.0
