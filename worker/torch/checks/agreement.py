"""What workers with state compare in every step, so that none goes its own way in silence."""

import json
import math
from collections.abc import Callable
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.protocol import messages as m
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.state.files import digests, real
from pscluster.worker.torch.state.measures import norms
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.torch.state.training import Training

DIGEST_STEPS = 128
"""So often, workers compare all of their state bit for bit. One that differs takes the chief's."""
SHARED_VALUES_BYTES = 2048
"""Up to this size as JSON, the chief's `job.state` becomes everyone's in each step. The running numbers that
it has changed have as much room."""
_SAME_SAMPLES = (
    "the workers have different samples in step {}. A stream or a sampler must give all of them one order: "
    "seed its generators, sort its lists of files, and do not split it by rank"
)


def are_close(mine: Any, theirs: Any) -> bool:
    """Compares lists of (sum, norm). Decoders and devices round differently, so there is a tolerance."""
    pairs = zip(mine, theirs, strict=False)
    return len(mine) == len(theirs) and all(
        max(abs(own[0] - other[0]), abs(own[1] - other[1])) <= 0.02 * max(own[1], other[1])
        for own, other in pairs
    )


class Agreement:
    """Makes this worker's record of a step, and compares it with the chief's, which comes with the reply."""

    def __init__(
        self, participant: Participant, training: Training, place: Callable[[], dict[str, Any]]
    ) -> None:
        """`place` says where the script is in its loops, and has a checksum of the batch."""
        self._participant, self._training, self._place = participant, training, place
        self._fingerprints: dict[str, object] = {}
        self._is_steady = False
        self._mine: dict[str, Any] = {}
        self._missed = ""
        """A variable that the chief has updated, and this worker has not."""
        self._edited: list[str] = []
        self._chiefs_numbers: dict[str, Any] = {}
        self.devices_differ = False

    def start_anew(self) -> None:
        """The state has just been loaded, so what has changed before says nothing."""
        self._is_steady = False
        self._training.frozen.edited()

    def inherit(self) -> None:
        """A new chief takes the running numbers that only the former one has changed."""
        if self._chiefs_numbers and self._participant.is_chief:
            self._training.script.numbers.adopt(self._chiefs_numbers)
            self._chiefs_numbers = {}

    def record(self, turn: Turn) -> dict[str, Any] | None:
        if not self._participant.model.worker_state:
            return None
        training, before = self._training, self._fingerprints
        if self._missed and self._participant.is_chief:
            raise InputError(
                f"only the former chief has updated the script's {self._missed}, so that is lost. "
                "Update it on every worker, and not under `if job.is_chief`"
            )
        self._fingerprints = now = training.script.fingerprints()
        mine = self._mine = self._place()
        edited = training.frozen.edited()
        # A worker that has just joined, or that does a step again, cannot tell what has changed.
        if self._is_steady and turn.handover.how == "stepped":
            mine["updated"] = sorted(name for name in now if now[name] != before.get(name, now[name]))[:16]
            self._edited = list(edited)
            total = float(norms([own.float() for own in edited.values()]).sum()) if edited else 0.0
            mine["edited"] = [[total if math.isfinite(total) else 0.0, 1e-3 * total]]
        self._is_steady = True
        if turn.step % DIGEST_STEPS == DIGEST_STEPS - 1:
            mine["digest"] = self._digest()
        tensors: dict[str, Any] = {}
        values = json.dumps(to_plain(training.script.values, "job.state", tensors))
        if len(values) <= SHARED_VALUES_BYTES and not tensors:
            mine["state"] = json.loads(values)
        # Without numbers, all workers' records are the same bytes, which are quick to compare.
        if self._participant.is_chief and (numbers := training.script.numbers.export("first")):
            mine["numbers"] = numbers if len(json.dumps(numbers)) <= SHARED_VALUES_BYTES else {}
        return mine

    def check(self, turn: Turn, chiefs: dict[str, Any] | None) -> None:
        """`chiefs` is None if the chief's record is this worker's."""
        self.devices_differ = len({seat.member.device == "cpu" for seat in turn.view.workers}) > 1
        if chiefs is None:
            self._chiefs_numbers = {}
            return
        mine, step, numbers = self._mine, turn.step - 1, chiefs.get("numbers", {})
        # A sum that this worker keeps too may be set back to 0 before it becomes the chief.
        own = self._training.script.numbers.export("start") if numbers else {}
        self._chiefs_numbers = {key: value for key, value in numbers.items() if key not in own}
        if mine["place"] != chiefs["place"]:
            raise InputError(
                f"in step {step}, the workers are at different places in the script: (loop, batch, "
                f"optimiser) is {mine['place']} here, and {chiefs['place']} on the chief. Let a break, and "
                "the choice of an optimiser, depend only on job.steps_done and on the figures of "
                "job.evaluate"
            )
        if not are_close(mine["samples"], chiefs["samples"]):
            raise InputError(_SAME_SAMPLES.format(step))
        if mine["clips"] != chiefs["clips"]:
            raise InputError(
                f"in step {step}, only some workers have clipped the gradient; clip in every pass, or with "
                "join(..., clip_norm=...)"
            )
        if "updated" in mine and "updated" in chiefs:
            self._compare_changes(mine, chiefs)
        if mine.get("digest") != chiefs.get("digest"):
            self._participant.session.report(m.Drifted(turn.view.number))
        if "state" in chiefs and chiefs["state"] != from_plain(mine.get("state")):
            self._training.script.set_values(chiefs["state"])

    def _compare_changes(self, mine: dict[str, Any], chiefs: dict[str, Any]) -> None:
        for name in sorted(set(chiefs["updated"]) - set(mine["updated"])):
            if self._training.script.is_given(name):
                raise InputError(
                    f"only the chief has updated state[{name!r}], which would be lost with it. "
                    "Update it on every worker, and not under `if job.is_chief`"
                )
            self._missed = name
        if not are_close(mine["edited"], chiefs["edited"]):
            raise InputError(
                f"{next(iter(self._edited), 'a frozen tensor')} was changed, and not in the same way on "
                "every worker. If it follows the samples of a pass, pass job.batches(..., pieces=1) and "
                "name it in join(..., averaged=[...]); otherwise make the edit on all workers"
            )

    def _digest(self) -> int:
        training, script = self._training, self._training.script
        tensors: dict[str, Any] = {}
        script.export(tensors, only=[name for name in self._fingerprints if script.is_given(name)])
        own = (
            [*map(real, training.layout.params), *training.frozen.changed().values()]
            if training.on_workers
            else []
        )
        return sum(digests(tensor.detach() for tensor in (*own, *tensors.values())))
