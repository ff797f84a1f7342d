"""Follows a script through its loops, and lets a worker that joins or resumes catch up with the job."""

import math
import zlib
from collections import Counter
from typing import Any, Literal

import msgspec
from torch import Tensor

from pscluster.common.errors import Ended, InputError
from pscluster.common.model.tensors import ENDLESS
from pscluster.common.protocol.messages import Horizon, Use
from pscluster.common.stored.checkpoint import ANOTHER_ORDER
from pscluster.common.stored.checkpoint_format import MANIFEST, SCRIPT_STATE
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.data.loops import DataLoop, SamplerDraws
from pscluster.worker.torch.state.keeper import Capture
from pscluster.worker.torch.state.variables import RunningNumbers
from pscluster.worker.training.sample_order import derive

Left = Literal["", "exhausted", "broke"]


class PastLoop(msgspec.Struct):
    shape: list[Any]
    """The dataset's length and the batch's size."""
    end: int
    """The number of the job's batches when the loop ended."""
    consumed: int
    figures: list[dict[str, float]] = []
    """What the calls of `job.evaluate` have returned between this loop and the next."""
    numbers: dict[str, Any] = {}
    """The running numbers that the loop has changed."""
    results: dict[str, str] = {}
    """What a framework's evaluations have given between this loop and the next, as JSON for each call."""


class Place(msgspec.Struct):
    """Where a script is. A checkpoint without one is within the script's first loop."""

    past: list[PastLoop] = []
    extra_steps: int = 0
    shape: list[Any] = []
    left: Left = ""
    length: int = 0
    consumed: int = 0
    position: Any = None
    """Where a stream is."""
    samplers: Any = None
    """The generators' states from which the first loop's sampler has drawn."""


class Progress:
    """Owns the record of the script's loops, and a fetched state until the script has reached its place."""

    def __init__(self, participant: Participant, draws: SamplerDraws, running: RunningNumbers) -> None:
        self._participant, self._draws, self._running = participant, draws, running
        self.past: list[PastLoop] = []
        self._data: DataLoop | None = None
        self.left: Left = ""
        """How the present loop has ended, if it has."""
        self._first_epoch = self._end = 0
        self._figures: list[dict[str, float]] = []
        self._numbers: dict[str, Any] = {}
        self._results: dict[str, str] = {}
        self._calls: Counter[str] = Counter()
        self._pending: tuple[Capture, Place, int] | None = None
        self._ended_elsewhere = False
        """The state that was loaded is of the present loop's end."""

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_open_ended(self) -> bool:
        """Whether the job has gone beyond what its first loop has planned."""
        return (
            bool(self.past or self._participant.split.extra_steps) or self._participant.model.steps == ENDLESS
        )

    @property
    def batches_done(self) -> int:
        """While the script catches up, it gets the number that it had at the same place before."""
        if self._participant.is_catching_up:
            return self._end
        return self._participant.steps_done - self._participant.split.extra_steps

    @property
    def epoch(self) -> int:
        if self._data is None:
            return 0
        whole = max(self.batches_done - self._data.first, 0) // self._data.per_epoch
        return self._first_epoch + whole + (self.left == "exhausted" and self._data.per_epoch == ENDLESS)

    @property
    def is_at_limit(self) -> bool:
        """Whether the job's `train.steps` or `train.epochs` leave a further loop no batch."""
        if self._data is None or self._pending:
            return False
        return not self._participant.limit(1, 1, self._end, self._next_epoch())

    def begin(self, data: DataLoop) -> None:
        first = self._end if self._data else 0
        if earlier := self._data:
            since = self._figures, self._numbers, self._results
            self.past.append(PastLoop(earlier.shape, first, earlier.consumed, *since))
            self._results, self._calls = {}, Counter()
            self._first_epoch = self._next_epoch()
        length = self._participant.limit(data.length, data.per_epoch, first, self._first_epoch)
        data.begin(first, self._first_epoch, length)
        self._participant.order = self._data = data
        self._participant.split.parts = data.parts if data.grouping.accumulate > 1 else None
        self._participant.split.has_pass_per_part = data.grouping.has_pass_per_batch
        self._end, self._figures, self.left, self._ended_elsewhere = first, [], "", False

    def horizon(self) -> Horizon:
        """Returns where the training should end. The script must have reached the job's place."""
        data, done = self._data, self.batches_done
        assert data is not None
        in_loop = data.first + data.length - done if data.length < ENDLESS else math.inf
        allowed = self._participant.limit(ENDLESS, data.per_epoch, data.first, self._first_epoch)
        in_all = data.grouping.steps_to_go(in_loop)
        if allowed < ENDLESS:
            in_all = min(in_all, data.first + allowed - done)
        left = in_loop if math.isinf(in_all) else in_all
        step = None if math.isinf(left) else self._participant.steps_done + max(0, int(left))
        return Horizon(step, is_of_loop=math.isinf(in_all))

    def has_batch(self) -> bool:
        assert self._data is not None
        clock = self._participant.session.clock
        use = clock.turn_to(Use.LOADING)  # A stream is read to find that out.
        found = not self._ended_elsewhere and self._data.count(self.batches_done) > 0
        clock.turn_to(use)
        return found

    def end(self, left: Left) -> None:
        self.left, self._end = left, self.batches_done
        self._numbers = self._running.export("start") if left and self._participant.spec else {}

    @property
    def shared_seed(self) -> int:
        """A seed for what the script draws after its present loop. It is the same on all workers."""
        return derive(self._draws.seed, len(self.past))

    def repeat_batch(self) -> None:
        """The next step is on the last one's batch."""
        self._participant.split.extra_steps += 1

    def whereabouts(self, optimizer: int | None) -> dict[str, Any]:
        assert self._data is not None
        batch = self.batches_done
        samples = [*self._data.checksum(batch), [zlib.crc32(self._data.subset.encode()), 0]]
        return {"place": [len(self.past), batch, optimizer], "samples": samples}

    def export(self, tensors: dict[str, Tensor]) -> tuple[Any, bool]:
        """Returns the place as plain values, and whether the job is open-ended."""
        data = self._data
        assert data is not None
        place = Place(
            self.past,
            self._participant.split.extra_steps,
            data.shape,
            self.left,
            data.length,
            data.consumed,
            data.position(self.batches_done, tensors),
            self._draws.export(tensors),
        )
        return msgspec.to_builtins(place), self.is_open_ended

    def receive(self, turn: Turn) -> None:
        if SCRIPT_STATE not in turn.handover.files:
            return
        capture = Capture.read(turn.handover.files)
        place = msgspec.convert(capture.values.get("place", {}), Place)
        if len(place.past) < len(self.past):
            raise Ended(1, "the job went back to an earlier loop of the script", restart=True, planned=True)
        if self._data is None and place.samplers:
            self._draws.adopt(place.samplers, capture.script)
        self._pending = capture, place, turn.step
        self._participant.is_catching_up = self._participant.is_catching_up or turn.handover.how == "fetched"
        self._participant.is_needed = MANIFEST in turn.handover.files

    def is_behind(self) -> bool:
        """Whether the job has already been through the script's present loop."""
        return self._pending is not None and len(self.past) < len(self._pending[1].past)

    def pass_over(self) -> None:
        assert self._pending and self._data
        past = self._pending[1].past[len(self.past)]
        self._check_shape(past.shape)
        self._data.pass_over(past.consumed)
        self._running.adopt(past.numbers)
        self._participant.is_catching_up, self._end, self.left = True, past.end, "exhausted"

    def take_state(self) -> Capture | None:
        """Returns a fetched state, whose place the script has now reached."""
        if self._pending is None:
            return None
        (capture, place, step), self._pending, data = self._pending, None, self._data
        assert data is not None
        self._check_shape(place.shape or data.shape)
        self.past = place.past
        self._participant.is_catching_up, self._participant.split.extra_steps = False, place.extra_steps
        goes_on = place.left == "broke" and self._participant.welcome.finished == step
        self._ended_elsewhere = bool(place.left) and place.length == data.length and not goes_on
        data.seek(None if self._ended_elsewhere else self.batches_done, place.position, capture.script)
        data.pass_over(place.consumed)
        return capture

    def recorded_figures(self) -> dict[str, float] | None:
        """Returns what the job's `job.evaluate` has returned at this place, while the script catches up."""
        if not (self._pending and self.is_behind()):
            return None
        recorded = self._pending[1].past[len(self.past)].figures
        return recorded[len(self._figures)] if len(self._figures) < len(recorded) else None

    def note_figures(self, figures: dict[str, float]) -> None:
        if self.left:
            self._figures.append(dict(figures))

    def next_call(self, place: str) -> str:
        """Returns a name for a call from this place in the script. A joiner's has the same name."""
        self._calls[place] += bool(self.left)
        return f"{place} {self._calls[place]}"

    def recorded_result(self, call: str) -> str | None:
        if not (self._pending and self.is_behind()):
            return None
        return self._pending[1].past[len(self.past)].results.get(call)

    def note_result(self, call: str, text: str) -> None:
        if self.left:
            self._results[call] = text

    def _next_epoch(self) -> int:
        assert self._data is not None
        return self._first_epoch - (self._data.first - self._end) // self._data.per_epoch

    def _check_shape(self, shape: list[Any]) -> None:
        assert self._data is not None
        if shape != self._data.shape:
            was, now = (
                f"{samples} samples in batches of {batch}" for samples, batch in (shape, self._data.shape)
            )
            raise InputError(
                f"in loop {len(self.past) + 1} the run had {was}, not {now}, {ANOTHER_ORDER}; "
                "undo the change, or start a new run"
            )
