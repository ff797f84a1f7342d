"""Runs many schedules and lists those that violate an invariant; or traces one."""

import argparse
import functools
import gc
import multiprocessing
import sys
import time
from collections import Counter

from tests.simulation.oracle import Violation
from tests.simulation.world import World

BLOCK, SHOWN = 250, 20


def run_block(kind, seeds):
    seen, violations = Counter(), []
    gc.freeze()  # Otherwise each full collection walks all of Numba.
    for seed in seeds:
        try:
            seen += World(seed, **kind).run().seen
        except Violation as violation:
            violations.append(f"seed {seed}: {violation}")
        except Exception as error:
            violations.append(f"seed {seed}: crash: {error!r}")
    return seen, violations


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    parser.add_argument("--trace", type=int, metavar="SEED", help="print every event of one schedule")
    parser.add_argument("--tables", action="store_true", help="give the model embedding tables")
    parser.add_argument("--state", action="store_true", help="let a part of each version live on the workers")
    parser.add_argument("--overlap", action="store_true", help="let the exchange overlap the steps")
    parser.add_argument("--pulses", action="store_true", help="judge members by pulse, and hold the GIL")
    options = parser.parse_args()
    kind = {name: getattr(options, name) for name in ("tables", "state", "overlap", "pulses")}
    if options.trace is not None:
        World(options.trace, tracing=True, **kind).run()
        return 0
    seeds = range(options.first, options.first + options.schedules)
    blocks = [seeds[start : start + BLOCK] for start in range(0, len(seeds), BLOCK)]
    began, seen, violations = time.monotonic(), Counter(), []
    with multiprocessing.Pool(options.jobs) as pool:
        for more, found in pool.imap(functools.partial(run_block, kind), blocks):
            for line in found[: max(0, SHOWN - len(violations))]:
                print(line[:300], flush=True)
            seen += more
            violations += found
    print(", ".join(f"{name} {count}" for name, count in sorted(seen.items())))
    print(f"{len(seeds)} schedules in {time.monotonic() - began:.0f} s: {len(violations)} violations")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
