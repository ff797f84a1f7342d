"""A step of GPT-2's shape with each codec against the exact one: two workers on one GPU.

python -m benchmarks.codec_steps [pool] [host] [--codecs none onebit] [--device cpu --size small]

`pool` has the defaults. `host` has the gradients go through host memory, as they do between hosts, but
with no link to spare: it shows what a codec costs. One job takes all codecs in turn.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import gpu_name, hardware, script_run
from pscluster.common.codec.registry import CODECS
from tests.harness import wait_until

PARTS = {"pool": {}, "host": {"sum_on_gpus": False}}

# Every process of the job runs this first. The coordinator then takes the codec that the chief wishes for.
SITE = """
from pathlib import Path
from msgspec.structs import replace
from pscluster.psserver.coordinator.proposer import Proposer

def better(self, view, found, model, now):
    codec = Path(__file__).with_name("wish").read_text()
    if codec and codec != view.sync.codec:
        return replace(view, number=view.number + 1, sync=replace(view.sync, codec=codec)), codec

Proposer.better = better
"""


def run_part(part, options, wish):
    wish.write_text("")
    cluster = {"workers": 2, "gpus": "none" if options.device == "cpu" else "only", **PARTS[part]}
    arguments = [options.device, options.size, str(wish), *options.codecs]
    with script_run("codec_steps_worker.py", arguments, train={"batch": 16}, cluster=cluster) as run:

        def is_done():
            time.sleep(0.2)
            assert run.process.poll() is None, run.output
            return "measured all" in run.output

        try:
            wait_until(is_done, lambda: run.output, 180)
        finally:
            print(part, *re.findall(r"measured(  .*)", run.output), sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=["full", "small"], default="full")
    options = parser.parse_args()
    print(f"{gpu_name() if options.device == 'cuda' else 'no GPU'}; {hardware()}", flush=True)
    with tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(SITE)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        for part in options.parts:
            run_part(part, options, Path(site, "wish"))


if __name__ == "__main__":
    main()
