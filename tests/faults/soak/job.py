"""Runs one job through seeded random faults, one after another."""

import collections
import contextlib
import random
import time

import psutil

from tests.faults.audit import assert_nothing_was_lost
from tests.faults.soak.faults import FAULTS
from tests.faults.soak.scene import LAYOUTS, Scene

WARM_FAULTS = 15
"""A process that has lived through so many faults should not grow any more."""


def soak(folder, layout, update, seed, faults, kinds=()):
    """Returns the faults by kind, and the steps taken. `kinds` are struck in turn, in place of a draw.

    What it does goes to `faults.log` in the folder.
    """
    chance, fired, sizes = random.Random(seed), collections.Counter(), collections.defaultdict(list)
    with (
        contextlib.closing(Scene(folder, LAYOUTS[layout], update)) as scene,
        (folder / "faults.log").open("w", buffering=1) as log,
    ):
        try:
            scene.start()
            for number in range(faults):
                weights = {name: fault.weight for name, fault in FAULTS.items() if fault.applies(scene)}
                (drawn,) = chance.choices(list(weights), list(weights.values()))
                kind = kinds[number % len(kinds)] if kinds else drawn
                time.sleep(chance.random() * 0.2)
                print(f"{time.time():.1f} step {scene.status['step']}: {kind}", file=log)
                FAULTS[kind].strike(scene, chance)
                fired[kind] += 1
                _note_sizes(scene, sizes)
            steps = scene.finish()
            assert_nothing_was_lost(scene.run, sources=("servers", "workers"))
            _assert_flat(sizes)
        except BaseException:
            print(f"{time.time():.1f} failed\n{scene.describe()}", file=log)
            raise
    return fired, steps


def _note_sizes(scene, sizes):
    members = [
        m for m in scene.status["workers"] + scene.status["servers"] if m["host"] == scene.layout.spared
    ]
    for name, pid in [("launcher", scene.run.process.pid), *((m["id"], m["pid"]) for m in members)]:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            sizes[name, pid].append((process.memory_info().rss / 1e6, process.num_fds()))


def _assert_flat(sizes):
    for process, own in sizes.items():
        if later := own[WARM_FAULTS + 5 :]:
            megabytes, descriptors = map(max, zip(*own[: WARM_FAULTS + 5], strict=True))
            assert later[-1][0] < megabytes + 10, (process, own)
            assert min(count for _, count in later[-10:]) <= descriptors + 2, (process, own)
