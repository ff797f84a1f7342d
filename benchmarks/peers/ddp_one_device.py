"""Several processes on one device, with no communication and under DDP with gloo. Prints JSON.

python -m benchmarks.peers.ddp_one_device WORKERS MODULE [ARGUMENTS OF ITS `Step`...] [--no-ddp]

NCCL refuses two ranks on one GPU. DDP gets the best of several bucket sizes, and sends no buffers.
"""

import gc
import importlib
import json
import os
import sys
import tempfile

import torch
import torch.distributed as dist

from benchmarks.timing import block, measure

BUCKET_MEGABYTES = (5, 12, 25)


def work(rank, workers, store, module, arguments, with_ddp):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // workers))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=workers)

    def run(bucket=None):
        gc.collect()  # The last run's model must not count towards this one's memory.
        step = importlib.import_module(f"benchmarks.{module}").Step(*arguments)
        if bucket:
            step.model = torch.nn.parallel.DistributedDataParallel(
                step.model,
                bucket_cap_mb=bucket,
                gradient_as_bucket_view=True,
                broadcast_buffers=False,
                init_sync=False,
            )
        dist.barrier()
        first = block(step.plain, 1)
        dist.barrier()
        found = measure(step.plain, 3 if workers > 1 else 1) | {"first": first}
        dist.barrier()
        return found

    found = run()
    found["plain"] = found.pop("seconds")
    if workers > 1 and with_ddp:
        best = min(map(run, BUCKET_MEGABYTES), key=lambda own: own["seconds"])
        found |= {"ddp": best["seconds"], "ddp_memory": best}
    if rank == 0:
        print("measured", json.dumps(found), flush=True)
    dist.barrier()
    os._exit(0)  # gloo's teardown aborts now and then.


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    workers, words = int(sys.argv[1]), [word for word in sys.argv[3:] if word != "--no-ddp"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = workers, f"{folder}/store", sys.argv[2], words, "--no-ddp" not in sys.argv
        # Forking saves a second import of PyTorch. It is safe, since this process has not touched CUDA.
        torch.multiprocessing.start_processes(work, arguments, nprocs=workers, start_method="fork")
