"""A PyTorch script for overlapped local steps: `overlapped.py FOLDER EPOCHS STEPS FLAGS...`.

Every value of `clock` goes down by 1 in each step of each worker. So with plain averaging it counts the steps
that the model has had, and shows any that a fault has lost or counted twice.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn, optim

BATCH = 24


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock = nn.Parameter(torch.zeros(20_000))
        self.conv = nn.Conv2d(6, 150, 2).to(memory_format=torch.channels_last)
        self.down = nn.Linear(150, 3)
        self.late_clock = nn.Parameter(torch.zeros(20_000))
        self.watch = nn.BatchNorm1d(24, affine=False)

    def forward(self, rows):
        self.watch(rows)
        hidden = self.conv(rows.view(-1, 6, 2, 2)).flatten(1).tanh()
        return (self.down(hidden) - rows[:, :3].sin()).square().mean()

    def backward(self, rows):
        loss = self(rows)
        (loss + self.clock.sum() + self.late_clock.sum()).backward()
        return loss


def build(device, steps):
    torch.manual_seed(0)
    return torch.randn(steps * BATCH, 24).to(device), Net().to(device)


def make_optimizers(net):
    learned = [*net.conv.parameters(), *net.down.parameters()]
    return [optim.RAdam(learned, lr=0.01, eps=1e-6), optim.SGD([net.clock, net.late_clock], lr=1)]


def once(folder, name):
    marker = Path(folder, f"{name}.fired")
    return not marker.exists() and marker.touch() is None


def fragments(job):
    """Returns the fragment of each parameter's values."""
    from pscluster.worker.runtime.rounds.schedule import fragments_of

    plan = job._participant.session.plan
    numbers = torch.zeros(plan.size)
    for number, chunks in enumerate(fragments_of(plan)):
        numbers[plan.spans(chunks)[0]] = number
    return {spec.name: own.clone() for spec, own in zip(plan.tensors, plan.split(numbers), strict=True)}


if __name__ == "__main__":
    import pscluster.torch as ps

    folder, epochs, steps, *flags = sys.argv[1:]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data, net = build("cpu", int(steps))
    net.to(device)
    loader = torch.utils.data.DataLoader(data, batch_size=BATCH)
    optimizers = make_optimizers(net)
    counter = optim.lr_scheduler.LambdaLR(optimizers[1], lambda step: 1)
    job = ps.join(net, optimizers, scheduler=counter)
    name = job._participant.session.me.name
    for epoch in range(int(epochs)):
        with contextlib.suppress(InterruptedError):
            for rows in job.batches(loader):
                assert counter.last_epoch == job.steps_done == job.state.get("steps", 0)
                with Path(folder, f"steps-{name}").open("a") as file:
                    print(job.steps_done, file=file)
                time.sleep(0.02 * ("dawdle" in flags))
                loss, is_due = net.backward(rows.to(device)), job.steps_done >= 20 and name == "worker-1"
                if is_due and "nan" in flags and once(folder, "nan"):
                    net.down.weight.grad[0, 0] = float("nan")
                if is_due and "pause" in flags and once(folder, "pause"):
                    os.kill(os.getpid(), signal.SIGSTOP)
                if job.step(loss):
                    job.state["steps"] = job.steps_done
                job.log(counted=job.steps_done)
                if "break" in flags and job.steps_done >= 30:
                    break
                if "raise" in flags and job.steps_done >= 30:
                    raise InterruptedError
        if job.caught_up:
            state = {key: own.cpu().contiguous() for key, own in net.state_dict().items()}
            save_file(state, Path(folder, f"epoch-{epoch}-{name}.safetensors"))
    save_file(fragments(job), Path(folder, f"fragments-{name}.safetensors"))
