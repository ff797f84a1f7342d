"""The random generators from which a dataset may draw, each with one way to save, restore and seed it."""

import contextlib
import functools
import gc
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pscluster.worker.torch.data.dataset_variables import DatasetVariables
from pscluster.worker.training.sample_order import derive

MAX_OWN_GENERATORS = 32
"""Each costs every pass some microseconds, even if the dataset never draws from it."""

_OWN_TYPES = (random.Random, np.random.RandomState, np.random.Generator)


def _plain(state: Any) -> Any:
    """Returns a generator's state in a form that `==` can compare. Python's own has only numbers."""
    if isinstance(state, dict):
        return tuple(map(_plain, state.values()))
    if isinstance(state, tuple) and isinstance(state[0], str):
        return tuple(map(_plain, state))
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return state.tobytes() if isinstance(state, np.ndarray) else state


class RandomSource(NamedTuple):
    state: Callable[[], Any]
    restore: Callable[[Any], object]
    seed: Callable[[int], object]
    salt: int = 0
    """64 bits that keep its numbers apart from other generators. They are the same on every worker."""

    def has_moved(self, before: Any) -> bool:
        return bool(_plain(before) != _plain(self.state()))


def _restore_numpy(generator: Any, state: Any) -> None:
    """NumPy reads the state's words one by one, which is five times as fast from a list as from an array."""
    generator.set_state((state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state)


def _source(thing: Any) -> RandomSource:
    if thing is random or isinstance(thing, random.Random):
        return RandomSource(thing.getstate, thing.setstate, thing.seed)
    if thing is np.random or isinstance(thing, np.random.RandomState):
        return RandomSource(
            thing.get_state, functools.partial(_restore_numpy, thing), lambda key: thing.seed(key >> 32)
        )
    if isinstance(thing, torch.Generator):
        return RandomSource(thing.get_state, thing.set_state, thing.manual_seed)
    bits = thing.bit_generator
    restore = functools.partial(setattr, bits, "state")
    return RandomSource(lambda: bits.state, restore, lambda key: restore(type(bits)(key).state))


def shared_generators(*, on_gpu: bool = False) -> list[RandomSource]:
    """Returns the global generators of Python, NumPy and PyTorch; with `on_gpu`, also a used GPU's."""
    shared = (random, np.random, torch.default_generator, *(torch.cuda.default_generators if on_gpu else ()))
    return [_source(thing)._replace(salt=derive(0, number)) for number, thing in enumerate(shared)]


@contextlib.contextmanager
def set_aside(sources: Sequence[RandomSource], key: int | None = None) -> Iterator[None]:
    """Whatever is drawn meanwhile leaves no trace in the generators. With a `key`, they start from that."""
    before = [source.state() for source in sources]
    try:
        for source in sources if key is not None else ():
            source.seed((key or 0) ^ source.salt)
        yield
    finally:
        for source, state in zip(sources, before, strict=True):
            source.restore(state)


def find_generators(*roots: Any) -> list[RandomSource]:
    """Returns the three global generators, and those that the script has made.

    Code can reach a generator in too many ways to follow, so the garbage collector is asked for all of them.
    It does not know PyTorch's, which are looked for among the variables of the `roots`.
    """
    behind_shared = (random._inst, np.random.mtrand._rand, torch.default_generator)
    found = [
        value for value in DatasetVariables(*roots).values() if type(value) in (torch.Generator, *_OWN_TYPES)
    ]
    found += [thing for thing in gc.get_objects() if type(thing) in _OWN_TYPES]
    own = {id(thing): thing for thing in found if not any(thing is other for other in behind_shared)}
    sources = shared_generators()
    for source in map(_source, list(own.values())[:MAX_OWN_GENERATORS]):
        # They are found in no fixed order, so each is known by its state, which the script's seed decides.
        checksum = zlib.crc32(repr(_plain(source.state())).encode())
        sources.append(source._replace(salt=derive(1, checksum)))
    return sources
