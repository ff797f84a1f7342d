"""A script that breaks its habits now and then, beside a twin that one plain loop trains in the same way.

It counts its steps with `enumerate`, so a step that the script had to compute again would show.
"""

import copy
import sys
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pscluster.torch as ps
from pscluster.worker.script.participant import participant
from pscluster.worker.torch.update import landing, overlap, push, transfer

SAMPLES, WIDTH, APART = 8, 128, 5
micro_batch, scaled, *surprises = int(sys.argv[1]) or None, sys.argv[2] == "scaled", *sys.argv[3:]
me, device = participant().session.me.name, "cuda" if torch.cuda.is_available() else "cpu"
overlap.PATIENCE_GROWTH, overlap.MEMORY_STEPS = 1, 1  # Every surprise must find gradients that have left.
if not micro_batch:  # A GPU then treats the matrices as it would a large model's.
    transfer.SMALL_VALUES, transfer.SMALL_MODEL_VALUES, landing.LANDING_VALUES = WIDTH**2, 0, 1
early_steps, send_run = set(), push.Pusher._send_run


def noting(pusher, own, weight, run):
    taken = send_run(pusher, own, weight, run)
    if own.early:
        early_steps.add(own.turn.step)
        time.sleep(0.01)  # The servers then answer while backward still runs.
    return taken


push.Pusher._send_run = noting


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))

    def forward(self, x):
        x = self.layers[0](x)
        for layer in (*self.layers[1:], self.layers[-1]):  # The last one gets two gradients in a backward.
            x = x + checkpoint(layer, x.tanh(), use_reentrant=True) / 4
        return x


def prepare(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    return net, optimizer, scheduler, torch.amp.GradScaler(device, 64, growth_interval=3, enabled=scaled)


def backward(net, optimizer, scaler, x, surprise):
    scaler.scale(net(x).square().mean()).backward()
    last = net.layers[-1]
    seen = last.weight.grad.clone()
    if surprise == "backward":
        scaler.scale(net(x).abs().mean()).backward()
    elif surprise == "zero_grad":
        last.zero_grad()
    elif surprise == "sign":
        last.weight.grad.data.neg_()
    elif surprise == "unscale":
        scaler.unscale_(optimizer)
    elif surprise == "rate":
        optimizer.param_groups[0]["lr"] = 0.03
    return seen


torch.manual_seed(0)
data, first = torch.randn(SAMPLES, WIDTH, device=device), Net().to(device)
twin, plain, plain_scheduler, plain_scaler = prepare(copy.deepcopy(first))
model, optimizer, scheduler, scaler = prepare(first)
job = ps.join(model, optimizer, scheduler=scheduler, scaler=scaler, overlap=True)
steps, passes = APART * len(surprises) + 3, SAMPLES // 2 // (micro_batch or SAMPLES // 2)
batches = job.batches(range(SAMPLES), batch=SAMPLES, steps=steps, micro_batch=micro_batch, shuffle=False)
for count, rows in enumerate(batches):
    step, is_last = count // passes, count % passes == passes - 1
    surprise = surprises[step // APART] if step % APART == APART - 1 else ""
    leaves_out = surprise in ("weight", "nan") and SAMPLES - 1 in rows
    x = data[rows] * (torch.nan if leaves_out and surprise == "nan" else 1)
    seen = backward(model, optimizer, scaler, x, surprise if is_last or surprise != "rate" else "")
    if not surprise:  # What the script reads in `.grad` is its own pass's, whatever has left.
        own = backward(copy.deepcopy(twin), None, plain_scaler, x, "")
        assert (seen - own).norm() < 1e-4 * own.norm()
    assert job.step(weight=0 if leaves_out else None) == is_last
    if is_last:
        kept = SAMPLES - len(rows) * (surprise in ("weight", "nan"))
        backward(twin, plain, plain_scaler, data[:kept], surprise)
        plain_scaler.step(plain), plain_scaler.update(), plain.zero_grad(), plain_scheduler.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
assert early_steps >= {APART * number + APART - 1 for number in range(len(surprises))}, early_steps
print("compared", job.steps_done, "steps in", count + 1, "passes")
