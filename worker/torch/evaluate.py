"""`job.evaluate`: the workers share a set's batches, and all of them get the same means."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from pscluster.common.errors import InputError
from pscluster.common.protocol.messages import Evaluate
from pscluster.common.protocol.totals import add_up
from pscluster.worker.runtime.session import Session
from pscluster.worker.torch.data.arguments import FROM_A_LOADER, is_stream, loader_options
from pscluster.worker.torch.data.generators import set_aside, shared_generators
from pscluster.worker.torch.data.samples import PassKey, SeededSamples

Figures = dict[str, float]
DEFAULT_BATCH = 64
ROUND_SECONDS = 0.25
"""A worker asks for as many batches as it can compute in this time."""
WEIGHT = "weight"


class Evaluation:
    """One call of `job.evaluate`. A batch's sums do not depend on which worker computes them."""

    def __init__(
        self,
        data: Any,
        function: Callable[[Any], Mapping[str, Any]],
        batch: int | None,
        options: dict[str, Any],
    ) -> None:
        loader = data if isinstance(data, DataLoader) else None
        if loader is not None:
            for name in [*options, *(["batch"] if batch else ())]:
                raise InputError(f"job.evaluate takes no {name} with a DataLoader; give it to the DataLoader")
            data, options = loader.dataset, loader_options(loader)
        if batch is not None and batch < 1:
            raise InputError(f"batch must be at least 1, not {batch}")
        if is_stream(data):
            raise InputError("job.evaluate needs a set with a length; take the stream's samples into a list")
        for name in options.keys() - {"collate_fn", *FROM_A_LOADER}:
            raise InputError(f"job.evaluate does not take {name}; make a DataLoader with it, and pass that")
        sampler: Any = (DataLoader(data, batch or DEFAULT_BATCH) if loader is None else loader).batch_sampler
        if not callable(function):
            raise InputError("job.evaluate takes a function second, which gives a batch's figures as a dict")
        with set_aside(shared_generators(), 0):
            self._batches = [list(indices) for indices in sampler]
        if not self._batches:
            raise InputError("the set to evaluate on is empty")
        self._samples, self._function, self._options = SeededSamples(data, 0, options), function, options
        self._most = max(map(len, self._batches))
        """The samples in one pass. It is halved when memory runs out."""
        self.size = sum(map(len, self._batches))

    def run(self, model: nn.Module, session: Session | None, key: str) -> Figures:
        """Without a `session`, this worker computes on the whole set."""
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.no_grad():
                totals = (
                    self._share(session, key) if session else add_up(self._sums(range(len(self._batches))))
                )
        finally:
            for module, mode in modes:  # A layer's own `train` may do more than set the flag.
                if module.training != mode:
                    module.train(mode)
        names = [name for name in totals if not name.startswith(" ")]
        return {
            name: totals[name] / totals[f" {name}"] if totals[f" {name}"] else float("nan") for name in names
        }

    def _share(self, session: Session, key: str) -> Figures:
        sums: dict[int, Figures] = {}
        wanted = 1
        while (answer := session.assignment(Evaluate(key, len(self._batches), wanted, sums))).batches:
            began = time.monotonic()
            sums = self._sums(answer.batches)
            seconds = (time.monotonic() - began) / len(answer.batches)
            wanted = max(1, min(4 * wanted, int(ROUND_SECONDS / max(seconds, 1e-6))))
        return answer.totals

    def _sums(self, numbers: Any) -> dict[int, Figures]:
        keys = [PassKey(number << 24, self._batches[number]) for number in numbers]
        # Processes take time to start, so they only pay for a long run of batches.
        workers = self._options.get("num_workers", 0) if len(keys) >= 8 else 0
        own: dict[str, Any] = {"worker_init_fn": self._samples.enter_process, "generator": torch.Generator()}
        loader = DataLoader(
            self._samples, None, sampler=keys, num_workers=workers, collate_fn=_as_it_is, **own
        )
        return {number: self._of(key, *read) for number, key, read in zip(numbers, keys, loader, strict=True)}

    def _of(self, key: PassKey, batch: Any, samples: int) -> Figures:
        """Returns each figure's sum; and, under its name behind a space, what that is the sum over."""
        if len(key.indices) <= self._most:
            try:
                return _weighted(self._function(batch), samples) if samples else {}
            except torch.cuda.OutOfMemoryError:
                if len(key.indices) == 1:
                    raise
                self._most = len(key.indices) // 2
        starts = range(0, len(key.indices), self._most)
        keys = [PassKey(key.position + at, key.indices[at : at + self._most]) for at in starts]
        return add_up({number: self._of(own, *self._samples[own]) for number, own in enumerate(keys)})


def _as_it_is(batch: Any) -> Any:
    return batch


def _weighted(figures: Any, samples: int) -> Figures:
    if not isinstance(figures, Mapping):
        raise InputError(
            f"the function of job.evaluate gave a {type(figures).__name__}; let it give a dict, such as "
            "{'loss': loss}"
        )
    numbers = {}
    for name, value in figures.items():
        try:
            numbers[str(name).strip()] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the figure {name} is not one number; give its mean over the batch") from None
    weight = numbers.pop(WEIGHT, samples)
    sums = {name: value * weight if weight else 0.0 for name, value in numbers.items()}
    return sums | {f" {name}": weight for name in numbers}
