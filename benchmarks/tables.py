"""An embedding table of 32 values a row with Adagrad: memory, the step's time, and PyTorch RPC beside it.

python -m benchmarks.tables --rows 2000000 20000000 --workers 1 --servers 1
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from benchmarks.jobs import HERE, hardware
from benchmarks.table_keys import DIM, TIMED_STEPS, WARM_STEPS, skewed
from tests.harness import Run

EVEN_STEPS = 100
"""Taken while a checkpoint is written. Even keys are its worst case, since steps touch the most rows."""


def peak(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def ours(rows, options):
    """Returns the worker's figures, and each role's peak memory before the checkpoint and by the end."""
    filled = -(-rows // (options.keys * options.workers))
    saved = filled + WARM_STEPS + TIMED_STEPS + 1
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        cluster = {"workers": options.workers, "servers": options.servers, "replicas": options.replicas}
        job = {
            "script": str(HERE / "table_steps.py"),
            "args": [folder, rows, options.keys, options.workers, filled],
            "train": {"steps": saved + min(EVEN_STEPS, saved - 1)},
            "cluster": {"gpus": "none", "balance": "off", **cluster},
            "checkpoint": {"every": saved, "keep": 1},
        }
        Path(folder, "job.yaml").write_text(yaml.safe_dump(job))
        run, peaks, before = Run(Path(folder, "job.yaml"), Path(folder, "run"), cwd=folder), {}, 0
        try:
            status = run.until(lambda status: status["state"] == "running")
            while run.process.poll() is None:
                with contextlib.suppress(OSError, TypeError):  # The job is ending.
                    peaks["servers"] = sum(peak(server["pid"]) for server in status["servers"])
                    peaks["coordinator"] = peak(status["coordinator"]["pid"])
                    before = peaks["servers"] if run.status()["step"] < saved - 10 else before
                time.sleep(0.2)
            run.wait()
        finally:
            run.kill()
        assert [event["step"] for event in run.events("checkpoint")][:1] == [saved]
        assert np.load(run.out / "tables/table/keys.npy", "r").shape == (rows,)
        return json.loads(Path(folder, "figures.json").read_text()) | peaks | {"before": before}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--keys", type=int, default=4096 * 26, help="of one worker in a step")
    for role in ("workers", "servers", "replicas"):
        parser.add_argument(f"--{role}", type=int, default=1)
    parser.add_argument("--folder", help="for the checkpoints, which take 650 bytes a row")
    options, first = parser.parse_args(), None
    print(f"{hardware()}; {options.workers} workers, {options.servers} servers, {options.replicas} copies")
    for rows in options.rows:
        sizes = map(str, (rows, options.keys, options.workers, options.servers))
        peer = [sys.executable, "-W", "ignore", "-m", "benchmarks.peers.rpc_table", *sizes]
        theirs = json.loads(subprocess.run(peer, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
        own, raw = ours(rows, options), rows * DIM * 2 * 4 * options.replicas
        step, first = own["skewed"], first or own["skewed"]
        print(f"\n{rows:,} rows; {options.keys:,} keys, {len(set(skewed(rows, options.keys, 0))):,} distinct")
        print(f"  pscluster's step               {step * 1e3:7.1f} ms  {step / first:.2f}x the first table's")
        for label, name in (("torch.optim", "push_to_optimizer"), ("Adagrad by hand", "push_by_hand")):
            print(f"  RPC, {label:25} {theirs[name] * 1e3:7.1f} ms  {theirs[name] / step:.2f}x ours")
        print(f"  filling                        {own['filling']:7.1f} s")
        print(f"  slowest step in a checkpoint   {own['slowest'] * 1e3:7.1f} ms")
        for label, name in (("servers' peak, filled", "before"), ("servers' peak, checkpointing", "servers")):
            print(
                f"  {label:30} {own[name] / 1e6:7.0f} MB  {own[name] / raw:.2f}x the raw {raw / 1e6:.0f} MB"
            )
        print(f"  worker, filled                 {own['worker, filled'] / 1e6:7.0f} MB")
        for name in ("worker", "coordinator"):
            print(f"  {name + chr(39) + 's peak':30} {own[name] / 1e6:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
