"""Runs jobs through random faults, side by side, and prints how many of each kind have fired.

    sudo .venv/bin/python -m tests.faults.soak --faults 1000

The jobs take turns at the layouts and at the two update sites. Each must end with one process's weights,
each sample used once, no return to a checkpoint, and no process left. A failed job's folder is kept.
"""

import argparse
import collections
import concurrent.futures
import os
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.faults.soak.faults import FAULTS
from tests.faults.soak.job import soak
from tests.faults.soak.scene import LAYOUTS
from tests.testbed import network, zookeeper


def run_job(seed, faults, kinds):
    """Returns the faults by kind, or None if the job failed. The seed also picks its layout and its site."""
    layout, update = list(LAYOUTS)[seed % len(LAYOUTS)], ("servers", "workers")[seed % 2]
    folder, began = Path(tempfile.mkdtemp(prefix=f"soak-{seed}-")), time.monotonic()
    label = f"seed {seed} ({layout}, update on the {update})"
    try:
        fired, steps = soak(folder, layout, update, seed, faults, kinds)
    except Exception as error:
        (folder / "failure.txt").write_text(traceback.format_exc())
        print(f"{label} FAILED, see {folder}: {str(error).strip().partition(chr(10))[0][:200]}", flush=True)
        return None
    shutil.rmtree(folder)
    print(f"{label}: {faults} faults, {steps} steps, {time.monotonic() - began:.0f} s", flush=True)
    return fired


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--each", type=int, default=25, help="faults in one job")
    parser.add_argument("--side-by-side", type=int, default=4, help="jobs at a time")
    parser.add_argument("--seed", type=int, default=0, help="the first job's; the others count on from it")
    parser.add_argument(
        "--kind", action="append", choices=FAULTS, default=[], metavar="NAME", help="only these"
    )
    options = parser.parse_args()
    if reason := network.missing() or zookeeper.missing():
        parser.error(reason)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    sizes = [min(options.each, options.faults - done) for done in range(0, options.faults, options.each)]
    with concurrent.futures.ProcessPoolExecutor(options.side_by_side) as pool:
        jobs = [pool.submit(run_job, options.seed + n, size, options.kind) for n, size in enumerate(sizes)]
    passed = [fired for job in jobs if (fired := job.result()) is not None]
    total = sum(passed, collections.Counter())
    for kind in FAULTS:
        print(f"{total[kind]:5}  {kind}")
    print(f"{total.total():5}  in all, in the {len(passed)} of {len(jobs)} jobs that passed")
    sys.exit(len(passed) < len(jobs))


main()
