"""How fast raw 3x256x256 records come out of the page cache, in shuffled batches of 256.

python -m benchmarks.reader [lmdb|kvfile] [RECORDS]

The peers read an LMDB with the lmdb package and protobuf: in one thread, and under PyTorch's DataLoader with
a process for each core. A kvfile is read by the same code as an LMDB, and needs no lmdb package.
"""

import importlib.util
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.jobs import hardware
from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.fetch.gather import cores
from pscluster.worker.data.formats import write
from pscluster.worker.data.inspect import inspect_data
from pscluster.worker.proto.schema import CAFFE
from pscluster.worker.training.sample_order import BatchOrder

SHAPE, BATCH, SECONDS = (3, 256, 256), 256, 4


def make(path, kind, count):
    image = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    store, record = (
        (write.write_lmdb, write.datum) if kind == "lmdb" else (write.write_kvfile, write.singa_record)
    )
    store(path, write.numbered(record(image + np.uint8(row % 256), row % 1000) for row in range(count)))


def show(label, read):
    for step in range(8):
        read(step)
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        read(steps := steps + 1)
    rate = steps * BATCH / (time.perf_counter() - began)
    print(f"  {label:28} {rate:9,.0f} records/s  {rate * np.prod(SHAPE) / 1e9:5.1f} GB/s", flush=True)


class Peer:
    def __init__(self, path, count):
        import lmdb

        self.count = count
        self.database = lmdb.open(str(path), readonly=True, lock=False, readahead=False)
        self.transaction = self.database.begin(buffers=True)

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        record = CAFFE.Datum.FromString(self.transaction.get(b"%08d" % row))
        return np.frombuffer(record.data, np.uint8).reshape(SHAPE), record.label


def peers(path, order, out):
    peer = Peer(path, order.samples)

    def read(step):
        for at, row in enumerate(order.indices(step).tolist()):
            out["data"][at], out["label"][at] = peer[row]

    show("lmdb and protobuf", read)
    if importlib.util.find_spec("torch"):
        from torch.utils.data import DataLoader

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        rows = (order.indices(step).tolist() for step in range(10**9))
        batches = iter(
            DataLoader(peer, batch_sampler=rows, num_workers=cores(), multiprocessing_context="fork")
        )
        for _ in range(2 * cores()):
            next(batches)
        show(f"DataLoader, {cores()} processes", lambda _: next(batches))


def main(kind="lmdb", count=8192):
    print(f"{hardware()}; {int(count):,} records in a {kind}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PSCLUSTER_CACHE"], path = folder, Path(folder, "set")
        make(path, kind, int(count))
        spec, began = DataSpec(train={"format": kind, "path": str(path)}), time.perf_counter()
        data = open_sets(spec, inspect_data(spec))["train"]
        print(f"  checked and indexed in {time.perf_counter() - began:.2f} s")
        out = {name: np.zeros((BATCH, *form.stored), form.dtype) for name, form in data.forms.items()}
        order = BatchOrder(len(data), BATCH, 0, wrap=True)
        show("pscluster", lambda step: data.read(order.indices(step), out))
        if kind == "lmdb":
            peers(path, order, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
