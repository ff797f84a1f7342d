"""One rank of DDP on `Adapters`, which computes by sleeping: `FOLDER RANK VALUES STEPS SHARES SECONDS`.

SHARES and SECONDS have each rank's samples and its time for one, with commas between them. Rank 0 writes the
median step, at the better of two bucket sizes, to FOLDER/seconds.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.adapters import Adapters, adamw, update

folder, (rank, values, steps) = Path(sys.argv[1]), map(int, sys.argv[2:5])
shares, seconds = [*map(int, sys.argv[5].split(","))], float(sys.argv[6].split(",")[rank])
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=len(shares))
medians = []
for bucket in (5, 25):
    model = Adapters(values)
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=bucket, gradient_as_bucket_view=True
    )
    optimizer, times = adamw(model), []
    for step in range(-2, steps):  # DDP settles its buckets in the first two, which need no sleep.
        began = time.perf_counter()
        if step >= 0:
            time.sleep(seconds * shares[rank])
        samples = torch.arange(sum(shares)).split(shares)[rank] + step * sum(shares)
        (wrapped(samples) * (len(shares) * shares[rank] / sum(shares))).backward()
        update(model, optimizer)
        times.append(time.perf_counter() - began)
    medians.append(statistics.median(times[2:]))
if rank == 0:
    (folder / "seconds").write_text(str(min(medians)))
dist.destroy_process_group()
