"""The script that `benchmarks.codec_steps` launches. The chief asks for each codec in turn, and times it."""

import sys
from pathlib import Path

import gpt2_step
from timing import measure

import pscluster.torch as ps
from pscluster.worker.script.participant import participant

device, size, wish, *codecs = sys.argv[1:]
own = gpt2_step.Step(device, size)
job = ps.join(own.model, own.optimizer, clip_norm=gpt2_step.CLIP_NORM)
batches = job.batches(range(10**7), epochs=1, collate_fn=len)


def step():
    job.step(own.backward(next(batches)))


step()
if job.is_chief:
    first = None
    for codec in codecs:
        Path(wish).write_text(codec)
        while participant().loop.view.sync.codec != codec:
            step()
        found, in_force = measure(step, blocks=3), participant().loop.view.in_force.codec
        seconds, first = found["seconds"], first or found["seconds"]
        figures = f"{seconds * 1e3:7.1f} ms  {seconds / first:.2f}x  {found['peak_bytes'] / 1e6:,.0f} MB"
        print(f"measured  {codec:7}{figures} of tensors on the GPU; in force: {in_force}", flush=True)
    print("measured all", flush=True)
while True:
    step()
