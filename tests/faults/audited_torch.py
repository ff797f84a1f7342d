"""`audited.py` as a PyTorch script, with the same model and result, for jobs whose workers run the update."""

import sys
import time
from pathlib import Path

import torch
from audited import BATCH, INPUTS, MOMENTUM, OUTPUTS, RATE, SEED, table

import pscluster.torch as ps
from pscluster.worker.script.participant import participant

folder, name = Path(sys.argv[1]), participant().session.me.name
sample_seconds, samples = float(sys.argv[2]), int(sys.argv[3])
x, y = map(torch.from_numpy, table())
model = torch.nn.ParameterDict({"w": torch.zeros(INPUTS, OUTPUTS), "used": torch.zeros(samples)})
job = ps.join(model, torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM))
with (folder / f"step-{name}").open("a", buffering=1) as log:
    for indices in job.batches(torch.arange(samples), batch=BATCH, seed=SEED):
        rows = indices % len(x)
        errors = ((x[rows] @ model["w"]).tanh() - y[rows]).square().sum(1) / 200
        (errors - model["used"][indices]).mean().backward()
        time.sleep(sample_seconds * len(indices))
        print(job.steps_done, file=log)
        job.step()
