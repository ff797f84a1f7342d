"""A worker's memory with a data set, and with one ten times larger, after a whole epoch of the larger.

python -m benchmarks.streaming [FORMAT...]

"Own" is the anonymous memory that the worker holds. "Resident" adds the pages of mapped files: the libraries,
and the set's index, which the kernel shares among workers and takes back at need.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from benchmarks.jobs import hardware
from pscluster.worker.data.formats import write
from tests.harness import ENDLESS, Run, pid_of

SAMPLES = {"lmdb": 20_000, "kvfile": 20_000, "hdf5": 20_000, "images": 2_000}
BATCH = 256
IMAGES = np.random.default_rng(0).integers(0, 256, (1000, 3, 32, 32), np.uint8)


def make(path, kind, count):
    samples = ((IMAGES[row % len(IMAGES)], row % 10) for row in range(count))
    if kind == "lmdb":
        write.write_lmdb(path, write.numbered(write.datum(*sample) for sample in samples))
    elif kind == "kvfile":
        write.write_kvfile(path, write.numbered(write.singa_record(*sample) for sample in samples))
    elif kind == "hdf5":
        import h5py

        with h5py.File(path, "w") as file:
            file["data"], file["label"] = np.resize(IMAGES, (count, 3, 32, 32)), np.arange(count) % 10
    else:
        for row, (image, label) in enumerate(samples):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(path / f"{label}/{row}.jpg")


def memory(kind, count, steps):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make(folder / "set", kind, count)
        job = {
            "model": {"layers": [{"type": "dense", "units": 10}]},
            "data": {"train": {"format": kind, "path": "set", "mean": 128, "std": 4096}},
            "train": {"steps": ENDLESS, "batch": BATCH},
            "cluster": {"workers": 1, "gpus": "none"},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        run = Run(folder / "job.yaml", folder / "run", cwd=folder, env={"PSCLUSTER_CACHE": name})
        try:
            status = run.until(lambda status: status["step"] > steps, "an epoch")
            text = Path(f"/proc/{pid_of(status, status['workers'][0]['id'])}/status").read_text()
            run.interrupt()
        finally:
            run.kill()
    return [int(re.search(rf"{key}:\s*(\d+)", text)[1]) / 1024 for key in ("RssAnon", "VmHWM")]


def main(kinds):
    print(hardware())
    for kind in kinds:
        for count in (SAMPLES[kind], 10 * SAMPLES[kind]):
            own, peak = memory(kind, count, 10 * SAMPLES[kind] // BATCH)
            size = count * IMAGES[0].size / 2**20
            print(
                f"  {kind:7} {count:8,} samples, {size:4.0f} MiB of pixels: own {own:6.1f} MiB, resident at "
                f"most {peak:6.1f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or SAMPLES)
