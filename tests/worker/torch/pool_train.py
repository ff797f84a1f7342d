"""The script of test_pools.py. Each worker ends by comparing its model with one that it trains by itself.

Without a GPU, shared memory of the host stands in for one. A fault is given as `NAME=WORKER@STEP`.
"""

import copy
import json
import signal
import sys
from pathlib import Path

import host_device
import torch
from pool_faults import Faults
from torch import nn

import pscluster.torch as ps
from pscluster.worker.script.participant import participant
from pscluster.worker.torch.update import pooled

STEPS, BATCH, WIDTH = 16, 12, 96
me, device = participant().session.me.name, "cuda" if torch.cuda.is_available() else "cpu"
faults = Faults(sys.argv[1:], me)
options, is_due = faults.options, faults.is_due


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(WIDTH, WIDTH)
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(24)))
        self.filter = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.ballast = nn.Parameter(torch.zeros(int(options.get("ballast", 1))))
        self.register_buffer("passes", torch.zeros(3))

    def forward(self, x):
        """Only samples that begin with a large value use `rare`, so some workers have no gradient for it."""
        self.passes += 1
        if (chosen := x[:, :1] > 1).any():
            x = x + chosen * self.rare(x)
        for layer in self.body:
            x = x + 0.2 * layer(x)
        return self.filter(x.view(-1, 4, 4, 6)).square().mean() + self.ballast[-1]


def blocks_in_use():
    """Returns the number of blocks that this process keeps alive, or the bytes in use on the whole GPU."""
    if device == "cpu":
        return Path("/proc/self/maps").read_text().count(host_device.NAME)
    free, total = torch.cuda.mem_get_info()
    return total - free


pooled.open_device = lambda own: faults.spoil(
    pooled.TorchDevice(own) if device == "cuda" else host_device.HostDevice()
)
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)
model, data = Net().to(device), torch.randn(STEPS * BATCH, WIDTH)
twin, first_workers = copy.deepcopy(model), participant().welcome.workers
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
job = ps.join(model, optimizer, clip_norm=0.5, overlap=True if "overlap" in options else None)
for x in job.batches(data, batch=BATCH, steps=STEPS, shuffle=False):
    step, view = job.steps_done, participant().loop.view
    faults.step = step
    with open(f"{me}.passes", "a") as file:
        record = {"step": step, "pooled": len(view.pooled), "workers": len(view.workers)}
        print(json.dumps(record | {"memory": blocks_in_use()}), file=file)
    if job.is_chief and step >= 8:
        faults.wake_the_frozen()
    if step == 12 and len(view.workers) < first_workers:
        participant().session.sees_new_view(60)  # The worker that was lost is on its way back.
    loss = model(x.to(device))
    (loss * (torch.nan if options.get("poisoned") == f"{me}@{step}" else 1)).backward()
    if is_due("adds_gradient"):
        (0 * model.filter.bias.sum()).backward()
    if is_due("dies"):
        signal.raise_signal(signal.SIGKILL)
    job.step(loss)

optimizer = torch.optim.SGD(twin.parameters(), lr=0.05, momentum=0.9)
for number, x in enumerate(data.split(BATCH)):
    if not options.get("poisoned", "").endswith(f"@{number}"):
        twin(x.to(device)).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
torch.testing.assert_close(
    model.state_dict(), twin.state_dict(), rtol=0, atol=float(options.get("error", 1e-5))
)
print("as one process, with the bits", sum(int(own.view(torch.int32).sum()) for own in model.parameters()))
