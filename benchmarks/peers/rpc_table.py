"""PyTorch RPC servers that hold a sparse embedding, each the keys of one remainder. Prints JSON.

A step is ours: distinct keys, pull, look up, backward, push. Nothing makes the workers wait for each other.
"""

import json
import os
import statistics
import sys
import tempfile
import threading
import time

import torch
from torch.distributed import rpc

from benchmarks.table_keys import DIM, RATE, TIMED_STEPS, WARM_STEPS, skewed

held, lock = {}, threading.Lock()


def set_threads(count):
    held["threads"] = count


def pull(keys):
    torch.set_num_threads(held["threads"])
    return held["weight"].data.index_select(0, keys)


def push_to_optimizer(keys, gradient):
    torch.set_num_threads(held["threads"])
    with lock:
        shape = held["weight"].shape
        held["weight"].grad = torch.sparse_coo_tensor(keys[None], gradient, shape, is_coalesced=True)
        held["optimizer"].step()


def push_by_hand(keys, gradient):
    torch.set_num_threads(held["threads"])
    with lock:
        weight, sums = held["weight"].data, held["optimizer"].state[held["weight"]]["sum"]
        total = sums.index_select(0, keys).addcmul_(gradient, gradient)
        sums.index_copy_(0, keys, total)
        rows = weight.index_select(0, keys).addcdiv_(gradient, total.sqrt_().add_(1e-10), value=-RATE)
        weight.index_copy_(0, keys, rows)


def step(keys, gradient, servers, push):
    own, places = torch.unique(keys, return_inverse=True)
    if servers == 1:
        rows = rpc.rpc_sync("0", pull, (own,)).requires_grad_()
        rows.index_select(0, places).backward(gradient)
        return rpc.rpc_sync("0", push, (own, rows.grad))
    parts = [(own % servers == server).nonzero()[:, 0] for server in range(servers)]
    local, rows = [own[part] // servers for part in parts], torch.empty(len(own), DIM)
    for part, reply in zip(
        parts, [rpc.rpc_async(str(s), pull, (k,)) for s, k in enumerate(local)], strict=True
    ):
        rows.index_copy_(0, part, reply.wait())
    rows.requires_grad_().index_select(0, places).backward(gradient)
    grads = [rows.grad.index_select(0, part) for part in parts]
    return torch.futures.wait_all([rpc.rpc_async(str(s), push, (local[s], grads[s])) for s in range(servers)])


def work(rank, rows, count, workers, servers, store):
    torch.sparse.check_sparse_tensor_invariants.disable()
    if rank < servers:
        held["weight"] = torch.nn.Embedding(-(-rows // servers), DIM, sparse=True).weight
        held["optimizer"] = torch.optim.Adagrad([held["weight"]], RATE)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}", rpc_timeout=600)
    rpc.init_rpc(str(rank), rank=rank, world_size=workers + servers, rpc_backend_options=options)
    cores, gradient, medians = len(os.sched_getaffinity(0)), torch.rand(count, DIM) - 0.5, {}
    for threads in sorted({1, max(1, cores // max(workers, servers))}) if rank >= servers else ():
        torch.set_num_threads(threads)
        for server in range(servers):
            rpc.rpc_sync(str(server), set_threads, (threads,))
        for push in (push_to_optimizer, push_by_hand):
            times = []
            for number in range(rank - servers, (WARM_STEPS + TIMED_STEPS) * workers, workers):
                keys, began = torch.from_numpy(skewed(rows, count, number)), time.perf_counter()
                step(keys, gradient, servers, push)
                times.append(time.perf_counter() - began)
            medians[push.__name__] = min(
                statistics.median(times[WARM_STEPS:]), medians.get(push.__name__, 1e9)
            )
    if rank == servers:
        print(json.dumps(medians), flush=True)
    rpc.shutdown()


if __name__ == "__main__":
    rows, count, workers, servers = map(int, sys.argv[1:])
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo"
    # By default glibc maps and unmaps every large tensor. pscluster's members turn that off for themselves.
    os.environ["MALLOC_MMAP_THRESHOLD_"], os.environ["MALLOC_TRIM_THRESHOLD_"] = str(32 << 20), str(1 << 30)
    with tempfile.TemporaryDirectory() as folder:
        arguments = rows, count, workers, servers, f"{folder}/store"
        torch.multiprocessing.spawn(work, arguments, nprocs=workers + servers)
