"""The script that pscluster's workers run. The chief logs the held-out loss along the run."""

import argparse

import torch
from torch.utils.data import DataLoader

import pscluster.torch as ps
from benchmarks.slow_links import task
from benchmarks.slow_links.work import Learning, Sleeping
from pscluster.worker.script.participant import participant

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument(
    "--asleep", metavar="FOLDER", help="sleep in place of computing, and note the times there"
)
parser.add_argument("--size", default="full")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--shares", type=int, nargs="*", default=[], help="numbers of rows that get a CUDA graph")
options = parser.parse_args()

torch.set_num_threads(1)
size = task.SIZES[options.size]
if options.asleep:
    work = Sleeping(size, options.steps, options.asleep, participant().session.me.name)
else:
    work = Learning(size, options.seed, options.steps, options.shares)
job = ps.join(work.model, work.optimizer, scheduler=work.scheduler, clip_norm=work.clip)


def rounds():
    """Returns the overlapped rounds, if there are any. An ordinary script has no need of them."""
    return participant().session._turns.rounds


def test():
    """Tests the weights that the workers agree on, as the peers do, and this worker's own."""
    own = agreed = work.model.state_dict()
    if rounds() and (flat := rounds().agreed()) is not None:
        plan = rounds()._around.plan
        parts = {tensor.name: part for tensor, part in zip(plan.tensors, plan.split(flat), strict=True)}
        agreed = {name: torch.from_numpy(parts[name]) for name in own}
    job.log(held_out=work.test(agreed), own=work.test(own))


for indices in job.batches(DataLoader(range(len(work.train)), batch_sampler=work.batches.tolist())):
    loss = work.model(work.rows(indices))
    loss.backward()
    work.note(job.steps_done, rounds().version if rounds() else job.steps_done)
    if job.step(loss=loss) and job.is_chief and not options.asleep and job.steps_done % task.TEST_EVERY == 0:
        test()
