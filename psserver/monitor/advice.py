"""What a user can change about each limit of a job. A cure names only settings that this job accepts."""

from collections.abc import Callable
from typing import NamedTuple

from pscluster.common.model.tensors import Sync
from pscluster.common.spec.data import set_key
from pscluster.common.spec.job import JobSpec

GAIN = 1.1
"""`auto` is advised only if it is expected to be so many times as fast."""


class Terms(NamedTuple):
    """What the advice depends on."""

    spec: JobSpec
    sync: Sync
    """The setting in force."""
    under_auto: Callable[[], tuple[str, float] | None] = lambda: None
    """Returns in words what `auto` would choose, and how many times as fast that is, if known."""
    streams: bool = False
    """Whether the data has no length."""

    def larger_batch(self) -> str:
        """A resume refuses another batch."""
        return f"{'try a larger batch' if self.spec.script else 'raise train.batch'} in a new run"

    def faster_loading(self) -> str:
        if self.spec.script and self.streams:  # Unless a stream splits itself, each process gives all of it.
            return "let the stream split itself by get_worker_info, and give its DataLoader more num_workers"
        if self.spec.script:
            return "give the DataLoader more num_workers"
        return "keep the data on a faster disk, or in a form that needs no decoding"

    def between_steps(self) -> tuple[str, str]:
        """Returns in words what workers do between their steps, and how to have less of it."""
        spec = self.spec
        if spec.script:
            return "the script's work between steps", "do less there, or do it less often"
        keys = [*self._test_keys(), *(["checkpoint.every"] if spec.checkpoint.every else [])]
        words = "testing or saving" if spec.data and spec.data.is_tested else "saving"
        return words, f"raise {' or '.join(keys)}" if keys else ""

    def fewer_bytes(self) -> str:
        given = self.spec.sync
        if given.is_auto:
            return f"auto is following it; if this lasts, {self.larger_batch()}"
        has_other_keys = given.model_dump(exclude_defaults=True, exclude={"mode"})
        setting = (
            "try `sync: {mode: auto}` with no other key there" if has_other_keys else "try sync.mode=auto"
        )
        if not given.kind.shares_steps:  # A resume cannot leave local mode, nor as a rule async mode.
            return f"{setting}, in a new run"
        if (expected := self.under_auto()) is None:
            return setting
        choice, gain = expected
        if gain < GAIN:
            return self.larger_batch()
        return f"{setting}, which should be about {gain:.{0 if gain >= 10 else 1}f} times as fast ({choice})"

    def _test_keys(self) -> list[str]:
        """Returns the keys that say how often the job tests. A set's own `every` overrules the job's."""
        data, train = self.spec.data, self.spec.train
        if data is None:
            return []
        tests = {set_key(phase): own.every for phase, own in data.sources.items() if own is not data.train}
        keys = [".".join(("data", *map(str, key), "every")) for key, every in tests.items() if every]
        follows_job = bool(data.holdout) or len(keys) < len(tests)
        return ["train.test_every", *keys] if follows_job and train.test_every != 0 else keys
