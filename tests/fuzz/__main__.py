"""Fuzzes the readers, and exits with 1 if one falls. Run it as `python -m tests.fuzz`."""

import argparse
import os
import sys
from pathlib import Path

from tests.fuzz import TARGETS
from tests.fuzz.runner import case, fuzz, prepared


def replay(target, seed, number, folder):
    """Reads one case in this process and without caps, and leaves its files in the folder."""
    folder.mkdir()
    os.environ["PSCLUSTER_CACHE"] = str(folder.absolute() / "cache")
    with prepared(target, folder) as seeds:
        chosen, data = case(target, seeds, seed, number)
        Path(chosen.file).unlink(), Path(chosen.file).write_bytes(data)
        print(f"reading {folder / chosen.file}", flush=True)
        chosen.read()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=30, help="of CPU time, for each target")
    parser.add_argument("--cases", type=int, default=10**9, help="the most for each target")
    parser.add_argument("--replay", nargs=2, metavar=("CASE", "FOLDER"), help="write one case, and read it")
    options, fallen = parser.parse_args(), False
    if options.replay:
        (name,) = options.targets
        return replay(TARGETS[name], options.seed, int(options.replay[0]), Path(options.replay[1]))
    for name in options.targets or TARGETS:
        outcome = fuzz(TARGETS[name], options.seed, range(options.cases), options.seconds)
        print(f"{name}: {outcome.cases} cases, {outcome.refused} refused", flush=True)
        for kind, (number, details) in outcome.findings.items():
            print(f"FOUND {kind}; see {name} --seed {options.seed} --replay {number} FOLDER\n{details}")
        fallen |= bool(outcome.findings)
    sys.exit(fallen)


main()
