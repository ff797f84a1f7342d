"""One rank of a peer over gloo: `peer.py FOLDER RANK METHOD STEPS [--asleep]`. Rank `all` forks all four.

METHOD is a name and its settings, such as `postlocal period=80`. Rank 0 writes to FOLDER/curve the
held-out loss of the model that the ranks agree on, and that of their mean at the end.
"""

import argparse
import contextlib
import json
import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters

from benchmarks.slow_links import task
from benchmarks.slow_links.work import Learning, Sleeping

PATIENCE = timedelta(minutes=5)


@contextlib.contextmanager
def powersgd(work, rank, start):
    """Uses one bucket: each costs three all-reduces in a row, and several can hang under gloo."""
    model = nn.parallel.DistributedDataParallel(
        work.model, bucket_cap_mb=1000, gradient_as_bucket_view=True, init_sync=False
    )
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=start)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield model, work.model.state_dict


@contextlib.contextmanager
def postlocal(work, period):
    """Has no warm-up, whose every step would send the whole model. DDP's wrapper then has nothing to do."""
    averager = PeriodicModelAverager(period, warmup_steps=period - 1)
    work.optimizer.register_step_post_hook(lambda *_: averager.average_parameters(work.model.parameters()))
    yield work.model, work.model.state_dict


def even_parts(tensors, count):
    parts = [nn.ParameterList() for _ in range(count)]
    for tensor in sorted(tensors, key=torch.numel, reverse=True):
        min(parts, key=lambda part: sum(map(torch.numel, part))).append(tensor)
    return parts


@contextlib.contextmanager
def diloco(work, period, fragments, delay, zeta, eta, blend=0.0):
    """Runs torchft's streaming DiLoCo, with the lighthouse on the first host."""
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host = "127.0.0.1" if os.environ["GLOO_SOCKET_IFNAME"] == "lo" else own_address()
    address = [None]
    if dist.get_rank() == 0:
        lighthouse = LighthouseServer(
            f"{host}:0", task.WORKERS, quorum_tick_ms=10, heartbeat_timeout_ms=60_000
        )
        address = [f"http://{host}:{lighthouse.address().rpartition(':')[2]}"]
    dist.broadcast_object_list(address)
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=PATIENCE),
        load_state_dict=work.model.load_state_dict,
        state_dict=work.model.state_dict,
        min_replica_size=task.WORKERS,
        use_async_quorum=False,
        init_sync=False,
        max_retries=0,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=address[0],
        replica_id=f"worker-{dist.get_rank()}",
        hostname=host,
    )
    parts = even_parts(work.model.parameters(), fragments)
    outer = [torch.optim.SGD(part, zeta, eta, nesterov=True) for part in parts]
    device = next(work.model.parameters()).device
    options = {"fragment_sync_delay": delay, "fragment_update_alpha": blend, "use_bucketization": True}
    with DiLoCo(manager, parts, work.optimizer, outer, period, device, **options) as running:
        names = {tensor: name for name, tensor in work.model.named_parameters()}
        anchor = {
            names[tensor]: fragment.original_parameters[key]
            for part, fragment in zip(parts, running._fragments, strict=True)
            for key, tensor in part.named_parameters()
        }
        yield work.model, lambda: anchor


def own_address():
    import psutil

    return next(own.address for own in psutil.net_if_addrs()["eth0"] if own.family == socket.AF_INET)


def train(rank, options):
    torch.set_num_threads(1)
    size, (name, *words) = task.SIZES[options.size], options.method.split()
    settings = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in words)}
    if options.asleep:
        work = Sleeping(size, options.steps, options.folder, f"worker-{rank}")
    else:
        work = Learning(size, options.seed, options.steps, [size.batch // task.WORKERS])
    store = f"file://{options.folder}/store"
    dist.init_process_group("gloo", store, PATIENCE, task.WORKERS, rank)
    tests, curve = rank == 0 and not options.asleep, []
    method = {"powersgd": powersgd, "postlocal": postlocal, "diloco": diloco}[name]
    with method(work, **settings) as (model, agreed):
        dist.barrier()
        for step, batch in enumerate(work.batches):
            work.optimizer.zero_grad()
            model(work.rows(batch.chunk(task.WORKERS)[rank])).backward()
            work.note(step)
            if work.clip:
                nn.utils.clip_grad_norm_(work.model.parameters(), work.clip)
            work.optimizer.step()
            if work.scheduler:
                work.scheduler.step()
            if tests and (step + 1) % task.TEST_EVERY == 0:
                curve.append((step + 1, work.test(agreed())))
                print(*curve[-1], flush=True)
        if not options.asleep:
            average_parameters(work.model.parameters(), dist.group.WORLD)
        if tests:
            found = {"curve": curve, "loss": work.test(work.model.state_dict())}
            Path(options.folder, "curve").write_text(json.dumps(found))
        dist.barrier()
        os._exit(0)  # gloo's teardown aborts now and then.


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for positional in ("folder", "rank", "method"):
        parser.add_argument(positional)
    parser.add_argument("steps", type=int)
    parser.add_argument("--asleep", action="store_true")
    parser.add_argument("--size", default="full")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.rank == "all":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Forking saves three imports of PyTorch. It is safe, since this process has not touched CUDA.
        torch.multiprocessing.start_processes(train, (given,), task.WORKERS, start_method="fork")
    else:
        train(int(given.rank), given)
