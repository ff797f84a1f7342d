"""Runs a target's cases in a fork, under caps on time and memory, and collects what goes wrong.

A case is one valid file with a few mutations. It follows from the target's name, the seed and its number.
"""

import contextlib
import ctypes
import itertools
import logging
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from pscluster.common.errors import InputError
from tests.fuzz.mutate import mutate

CPU_SECONDS, WALL_SECONDS = 4.0, 120
MEMORY_BYTES = 128 << 20
"""A case may raise its process's peak by so much, and write as much to a file. No input is over 512 KiB."""
_FORK = multiprocessing.get_context("fork")


@dataclass
class Seed:
    """A valid file, and how the product reads it."""

    file: str
    read: Callable[[], object]
    errors: type[Exception] | tuple[type[Exception], ...] = InputError
    """What `read` may raise. Its message must have `named`, unless it has a key, which stands for a line."""
    named: str | None = None
    """By default the file's name."""
    words: Sequence[str] = ()
    """Words of the format that the file lacks."""
    schema: object = None
    """The class of its protobuf message."""

    def fault(self, data):
        """Reads `data` in the file's place. Returns whether it was refused, and what is wrong with that."""
        path = Path(self.file)
        valid = path.rename(".valid")  # A new file, since readers may still map the last one.
        path.write_bytes(data)
        os.utime(path, ns=(time.time_ns(),) * 2)
        peak = _peak()
        try:
            self.read()
            refused, fault = False, None
        except self.errors as error:
            is_placed = (path.name if self.named is None else self.named) in str(error)
            refused, fault = (
                True,
                None if is_placed or getattr(error, "key", ()) else _told("unplaced", error),
            )
        except Exception as error:
            refused, fault = False, _told(type(error).__name__, error)
        finally:
            valid.replace(path)
        if _peak() - peak > MEMORY_BYTES:
            return refused, (f"memory for {self.file}", f"{_peak() - peak:,} bytes for {len(data):,}")
        return refused, fault


@dataclass
class Outcome:
    cases: int = 0
    refused: int = 0
    findings: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each kind of fault, the number of its first case and the details."""


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _told(kind, error):
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if "/pscluster/" in frame.filename] or frames)[-1]
    details = "".join(line[:400] for line in traceback.format_exception(error, limit=-6))
    return f"{kind} at {Path(last.filename).name}:{last.lineno}", details


def case(target, seeds, seed, number):
    """Returns a case's `Seed`, and the bytes for its file."""
    rng = random.Random(f"{target.__name__} {seed} {number}")
    chosen = rng.choice(seeds)
    return chosen, mutate(rng, chosen, Path(chosen.file).read_bytes())


@contextlib.contextmanager
def prepared(target, folder):
    """Yields the target's seeds. Each has been read once, which shows that it is valid and loads its code."""
    with contextlib.chdir(folder):
        seeds = list(target())
        assert seeds
        for seed in seeds:
            seed.read()
        yield seeds


def _work(target, seed, numbers, seconds, cap, folder, current, pipe):
    warnings.simplefilter("ignore")
    logging.disable()
    os.environ["PSCLUSTER_CACHE"] = f"{folder}/cache"
    for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGXFSZ):  # These must also end a loop in C.
        signal.signal(number, signal.SIG_DFL)
    with prepared(target, folder) as seeds:
        most = psutil.Process().memory_info().vms + 8 * MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_FSIZE, (MEMORY_BYTES, MEMORY_BYTES))
        end = time.process_time() + seconds
        for number in itertools.takewhile(lambda _: time.process_time() < end, numbers):
            chosen, data = case(target, seeds, seed, number)
            current.value = number
            signal.setitimer(signal.ITIMER_PROF, cap), signal.alarm(WALL_SECONDS)
            answer = chosen.fault(data)
            signal.setitimer(signal.ITIMER_PROF, 0), signal.alarm(0)
            current.value = -1
            pipe.send((number, *answer))


def fuzz(target, seed, numbers, seconds=float("inf"), cap=CPU_SECONDS):
    """Runs the cases in the range `numbers`, for at most `seconds` of CPU time. Each gets `cap` of those."""
    outcome, current = Outcome(), _FORK.RawValue(ctypes.c_int64, -1)
    while numbers and seconds > 0:
        reader, writer = _FORK.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as folder, reader, contextlib.suppress(EOFError):
            arguments, before = (target, seed, numbers, seconds, cap, folder, current, writer), os.times()
            child = _FORK.Process(target=_work, args=arguments, daemon=True)
            child.start(), writer.close()
            while True:
                number, refused, fault = reader.recv()
                outcome.cases, outcome.refused = outcome.cases + 1, outcome.refused + refused
                if fault:
                    outcome.findings.setdefault(fault[0], (number, fault[1]))
        child.join()
        if not child.exitcode:
            break
        assert current.value >= 0, f"the harness of {target.__name__} has failed"
        is_slow = -child.exitcode in (signal.SIGPROF, signal.SIGALRM)
        kind = "a hang" if is_slow else f"a crash with status {child.exitcode}"
        outcome.findings[f"{kind} in case {current.value}"] = current.value, ""
        outcome.cases, numbers = outcome.cases + 1, range(current.value + 1, numbers.stop)
        seconds -= sum(os.times()[2:4]) - sum(before[2:4])
        current.value = -1
    return outcome
