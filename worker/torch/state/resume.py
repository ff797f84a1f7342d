"""The options that a script starts with, and how a resumed script's new ones overrule its checkpoint's.

Whatever the script has not changed stays as the checkpoint has it, with the changes that the loop made.
"""

import hashlib
import logging
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, SequentialLR

log = logging.getLogger(__name__)

State = dict[str, Any]
"""As `LoopState` stores it."""


def follows_another_function(scheduler: Any, stored: State | None) -> bool:
    """A scheduler's state lacks its functions, so a change of those shows only in the rates."""
    if stored and isinstance(scheduler, SequentialLR):
        running = sum(milestone <= stored["last_epoch"] for milestone in stored["_milestones"])
        return follows_another_function(scheduler._schedulers[running], stored["_schedulers"][running])
    if stored and isinstance(scheduler, LambdaLR):
        triples = zip(scheduler.lr_lambdas, stored["base_lrs"], stored["_last_lr"], strict=True)
        return any(
            abs(base * of(stored["last_epoch"]) - rate) > 1e-6 * abs(rate) for of, base, rate in triples
        )
    return False


class ScriptStart:
    def __init__(self, read: Callable[[], State]) -> None:
        """`read` gives a new copy of the script's first state."""
        self._read, self._state = read, read()
        self._schedule = hashlib.sha256(repr(self._state["scheduler"]).encode()).hexdigest()[:8]
        self._told = False

    def record(self, now: State) -> State:
        """What a later script needs, besides `now`, to tell how this one started."""
        pairs = zip(self._state["param_groups"], now["param_groups"], strict=False)  # The loop may add some.
        groups = [{key: old for key, old in first.items() if group.get(key) != old} for first, group in pairs]
        flags = self._state["requires_grad"]
        same = flags == now["requires_grad"][: len(flags)]
        return {
            "groups": groups,
            "schedule": self._schedule,
            "requires_grad": "" if same else f"{int(flags, 2):x}",
        }

    def overrule(self, stored: State, other_function: bool) -> None:
        """Makes `stored` into the state that this script would have had at that step.

        A new schedule is put back to its step 0, from which the caller steps it. A checkpoint of format
        1 or 2 does not say how its script started, so there every option counts as new.
        """
        own, start = self._read(), stored.get("start")
        rescheduled = own["scheduler"] is not None and (
            not start or start["schedule"] != self._schedule or other_function
        )
        for number, (first, group) in enumerate(
            zip(own["param_groups"], stored["param_groups"], strict=False)
        ):
            began = group | start["groups"][number] if start else {}
            for key, value in first.items():
                if key == "lr" and not rescheduled and began.get(key) not in (None, 0, group[key]):
                    group[key] *= value / began[key]  # The loop has changed it, by a factor that is kept.
                elif key not in began or began[key] != value or (key == "lr" and rescheduled):
                    group[key] = value
        if rescheduled:
            stored["scheduler"], stored["step"] = own["scheduler"], 0
        if own["scaler"]:
            stored["scaler"] = own["scaler"] | {
                key: stored["scaler"][key] for key in ("scale", "_growth_tracker")
            }
        if start:
            now, count = stored["requires_grad"], len(own["requires_grad"])
            before = f"{int(start['requires_grad'], 16):0{count}b}" if start["requires_grad"] else now
            triples = zip(own["requires_grad"], before, now, strict=False)
            flags = "".join(kept if new == old else new for new, old, kept in triples)
            stored["requires_grad"] = flags + now[count:]
        else:
            stored["requires_grad"] = own["requires_grad"]
        if not self._told:
            self._told = True
            log.warning(
                "the script's optimiser options or schedule have changed; the new ones apply from here"
            )
