"""The script that pscluster's workers run. The chief prints each held-out loss after the word "tested"."""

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


def test():
    def figures(indices):
        return {"loss": work.model(work.held_out[indices])}

    job.log(held_out=job.evaluate(range(len(work.held_out)), figures, batch=400)["loss"])


for indices in job.batches(DataLoader(range(len(work.train)), batch_sampler=work.batches.tolist())):
    loss = work.model(work.rows(indices))
    loss.backward()
    work.note(job.steps_done)
    if job.step(loss=loss) and not options.asleep and job.steps_done % task.TEST_EVERY == 0:
        test()
