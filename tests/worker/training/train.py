"""A PyTorch script for any mode, and the parts of it that its oracles need."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn, optim

SAMPLES, BATCH, STEPS = 101, 32, 42
OPTIMIZERS = {
    "sgd": lambda params: optim.SGD(params, lr=0.02, momentum=0.9),
    "radam": lambda params: optim.RAdam(params, lr=0.003, eps=1e-6),
    "lbfgs": lambda params: optim.LBFGS(params, lr=0.05, max_iter=2),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(24, 1024).requires_grad_(False)
        self.up, self.down, self.unused = nn.Linear(24, 700), nn.Linear(700, 3), nn.Linear(70, 70)
        self.watch = nn.BatchNorm1d(24, affine=False)

    def forward(self, rows):
        self.watch(rows.repeat(2, 1))
        x = rows + self.frozen(rows)[:, :24]
        return (self.down(self.up(x).tanh()) - rows[:, :3].sin()).square().mean()


def build(device):
    torch.manual_seed(0)
    return torch.randn(SAMPLES, 24), Net().to(device)


def rate(step):
    return 1 / (1 + step / 20)


if __name__ == "__main__":
    import pscluster.torch as ps
    from pscluster.worker.script.participant import participant

    folder, name, *flags = sys.argv[1:]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data, net = build(device)
    if "unlike" in flags and not participant().welcome.leads:
        nn.init.zeros_(net.up.weight)
    optimizer = OPTIMIZERS[name](net.parameters())
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, rate)
    scaler = torch.amp.GradScaler(device, 2.0**10, enabled="scaler" in flags)
    job = ps.join(net, optimizer, scheduler=scheduler, scaler=scaler, overlap="overlap" in flags or None)
    for rows in job.batches(data, batch=BATCH, steps=STEPS, num_workers=int("loader" in flags)):
        assert optimizer.param_groups[0]["lr"] == optimizer.defaults["lr"] * rate(job.steps_done)

        if "fetches" in flags and (files := participant().loop.turn.handover.files):
            print("fetched", sorted(files))
        if "dawdle" in flags:  # The coordinator then has time for several views.
            time.sleep(0.08)
        if "freeze" in flags and job.steps_done >= 2:
            net.up.requires_grad_(False)

        def backward(rows=rows):
            net.zero_grad()
            loss = net(rows.to(device))
            scaler.scale(loss).backward()
            return loss

        loss, marker = backward(), Path(folder, "fired")
        if job.steps_done >= 20 and not marker.exists() and not job.is_chief:
            if "kill" in flags:
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if "adds" in flags:
                marker.touch()
                (1e-3 * (net.up.weight.sum() + net.down.weight.sum())).backward()
            if "nan" in flags:
                marker.touch()
                net.up.weight.grad[0, 0] = float("nan")
        job.step(loss, closure=backward if name == "lbfgs" else None)
        if "break" in flags and job.is_chief and job.steps_done >= 30:
            break
    save_file(net.cpu().state_dict(), Path(folder, f"{job.steps_done}-{os.getpid()}.safetensors"))
