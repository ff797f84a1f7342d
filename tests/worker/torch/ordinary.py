"""Scripts as people write them. `CASES[name](join)` runs one, with `ps.join` or with `PlainJob`.

Each returns its model, and whatever else it has computed. As a program, this runs a case in a job, with
faults that strike at given steps, once in all of the job's runs.
"""

import argparse
import copy
import itertools
import math
import os
import signal
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class PlainJob:
    """One plain PyTorch process, with nothing of pscluster's."""

    is_chief = caught_up = True

    def __init__(self, model, optimizers, scheduler=(), clip_norm=None, **_):
        listed = (own if isinstance(own, list | tuple) else [own] for own in (optimizers, scheduler))
        self.model, self.clip_norm, (self.optimizers, self.schedulers) = model, clip_norm, listed
        self.state, self.steps_done = (
            vars(model).setdefault("_plain", ({}, [0]))[0],
            vars(model)["_plain"][1][0],
        )

    def batches(self, data, batch=None, steps=None, **_):
        for own in itertools.islice(data if isinstance(data, DataLoader) else DataLoader(data, batch), steps):
            self.model.zero_grad()
            before = self.steps_done
            yield own
            assert self.steps_done == before + 1

    def step(self, loss=None, optimizer=None, weight=None):
        if self.clip_norm:
            clip_grad_norm_(self.optimizers[0].param_groups[0]["params"], self.clip_norm)
        for own in [optimizer] if optimizer else self.optimizers:
            own.step()
            own.zero_grad()
        for own in self.schedulers:
            if optimizer in (None, own.optimizer) and not isinstance(own, schedulers.ReduceLROnPlateau):
                own.step()
        self.steps_done += optimizer in (None, self.optimizers[0])
        vars(self.model)["_plain"][1][0] = self.steps_done
        return True

    def evaluate(self, data, function, batch):
        with torch.no_grad():
            figures = function(data[:])
        return {name: float(value) for name, value in figures.items()}


class Packed(nn.Parameter):
    """Stands for a quantised weight: a subclass of `Parameter` that holds bytes."""


class Adapted(nn.Module):
    """A frozen base in three types, with an adapter, a complex parameter and a layer that thaws later."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4096).bfloat16().requires_grad_(False)
        self.packed = Packed(torch.randint(255, (24, 24), dtype=torch.uint8), requires_grad=False)
        self.late = nn.Linear(24, 24).requires_grad_(False)
        self.down, self.up, self.head = nn.Linear(8, 4), nn.Linear(4, 24, bias=False), nn.Linear(24, 5)
        self.phase = nn.Parameter(torch.randn(24, dtype=torch.cfloat))
        self.temperature = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        hidden = x @ self.base.weight[:24].float().T + self.up(self.down(x))
        hidden = (hidden @ (self.packed / 2550 + torch.eye(24, device=x.device))).tanh()
        hidden = hidden + self.late(hidden).tanh() + (hidden * self.phase).imag / 4
        return self.head(hidden) * self.temperature.exp()


def labelled(count, seed):
    """One label in five is to be ignored, so a mean loss is not over the samples."""
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=random)
    return TensorDataset(x, x[:, :5].argmax(1).masked_fill(torch.rand(count, generator=random) < 0.2, -100))


class Stream(IterableDataset):
    """It can go on from a `state_dict`, and counts in a file what it has read."""

    def __init__(self, data, counter=None):
        self.data, self.counter, self.next = data, counter, 0

    def __iter__(self):
        while self.next < len(self.data):
            self.next += 1
            if self.counter:
                with self.counter.open("a") as file:
                    file.write(".")
            yield self.data[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Signum(optim.SGD):
    """No server can run this: it is a subclass, and keeps state of another type, and in its group."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.param_groups[0]["counts"] = torch.zeros(2)

    def step(self):
        count = float(self.param_groups[0]["counts"].add_(1)[0])
        for param in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            trace = self.state[param].setdefault("trace", torch.zeros_like(param, dtype=torch.float64))
            param.grad.add_(trace.lerp_(param.grad.double(), 1 / count).tanh().float())
        super().step()


def fine_tune(join, fault=lambda job: None, folder=None):
    """Epochs with a validation, and then a second phase on a stream. It has 6 * 5 + 12 steps."""
    torch.manual_seed(0)
    model = Adapted().to(DEVICE)
    matrices = [model.down.weight, model.up.weight]
    first = Signum(matrices, lr=0.2, momentum=0.5)
    second = optim.AdamW([p for p in model.parameters() if all(p is not m for m in matrices)], 0.02, eps=1e-5)
    warm_up, plateau = (
        schedulers.LinearLR(first, 0.2),
        schedulers.ReduceLROnPlateau(second, patience=0, threshold=0.15),
    )
    ema = AveragedModel(model.head, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    unmentioned = AveragedModel(model.down)
    job = join(model, [first, second], scheduler=[warm_up, plateau], state={"ema": ema})
    loader = DataLoader(labelled(73, 1), 18, shuffle=True, generator=torch.Generator().manual_seed(2))
    validation, history, passes = labelled(45, 3), [], 0

    def figures_of(batch):
        return {"size": model(batch[0].to(DEVICE)).square().mean()}

    for epoch in range(6):
        for x, y in job.batches(loader):
            if job.steps_done == 12:
                model.late.requires_grad_(True)
            loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            clip_grad_norm_(model.parameters(), 0.4)
            fault(job)
            if job.step(loss=loss):
                model.temperature.data.clamp_(max=0.15)
                ema.update_parameters(model.head)
                job.state["seen"] = job.state.get("seen", 0) + 1
            passes += 1
            unmentioned.update_parameters(model.down)
        size = job.evaluate(validation, figures_of, batch=8)["size"]
        history.append(size)
        plateau.step(-size if epoch < 2 else size)
        if size > job.state.get("best", -math.inf):
            job.state["best"] = size
    job = join(model, optim.SGD(model.head.parameters(), 0.1, momentum=0.9), clip_norm=0.5)
    stream = Stream(labelled(115, 4), folder and folder / f"read-{os.getpid()}")
    for x, y in job.batches(stream, batch=10):
        loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        loss.backward()
        fault(job)
        job.step(loss=loss)
    numbers = [*history, job.state["best"], job.state["seen"], job.steps_done, passes]
    numbers.append(second.param_groups[0]["lr"])
    averages = nn.ModuleDict({"ema": ema, "unmentioned": unmentioned}).state_dict()
    return job, model, {"numbers": torch.tensor(numbers), **averages}


def gan(join, fault=lambda job: None, folder=None):
    """The generator's turn comes first, so a batch that is cut short must be taken back whole. 24 batches."""
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model = nn.ModuleDict({"generator": nn.Linear(8, 8), "critic": critic}).to(DEVICE)
    first, second = (optim.Adam(own.parameters(), 0.01, eps=1e-5) for own in model.values())
    job = join(model, [first, second], scheduler=schedulers.ExponentialLR(second, 0.95))
    for _ in range(4):
        for x, _ in job.batches(DataLoader(labelled(72, 1), 12)):
            fake = model.generator(x.flip(1).sin().to(DEVICE))
            F.softplus(-critic(fake)).mean().backward()
            job.step(optimizer=first)
            second.zero_grad()
            loss = F.softplus(-critic(x.to(DEVICE))).mean() + F.softplus(critic(fake.detach())).mean()
            loss.backward()
            fault(job)
            job.step(loss=loss, optimizer=second)
    return job, model, {"numbers": torch.tensor([job.steps_done, second.param_groups[0]["lr"]])}


def noisy(join, fault=lambda job: None, folder=None):
    """Dropout and batch norm, in pieces. Its oracle is a job of one worker. 24 steps."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 5)
    )
    job = join(model.to(DEVICE), optim.SGD(model.parameters(), 0.1, momentum=0.5))
    for x, y in job.batches(labelled(96, 1), batch=24, steps=24, pieces=4):
        loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        loss.backward()
        fault(job)
        job.step(loss=loss)
    return job, model, {}


def sums(join, fault=lambda job: None, folder=None):
    """A loss that is a sum, unreadable samples, a teacher within the model, and a later group."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"student": nn.Linear(8, 8), "late": nn.Linear(8, 8)}).to(DEVICE)
    model["teacher"] = copy.deepcopy(model.student).requires_grad_(False)
    optimizer = optim.RMSprop(model.student.parameters(), 0.002, eps=1e-2)
    job = join(model, optimizer)
    samples = [None if number % 7 == 3 else x for number, (x, _) in enumerate(labelled(72, 1))]
    loader = DataLoader(
        samples, 12, collate_fn=lambda own: default_collate([x for x in own if x is not None])
    )
    for _ in range(4):
        for x in job.batches(loader):
            if job.steps_done == 9:
                optimizer.add_param_group({"params": model.late.parameters(), "lr": 0.001})
            x = x.to(DEVICE)
            loss = F.mse_loss(model.late(model.student(x)), model.teacher(x.flip(1)), reduction="sum")
            loss.backward()
            fault(job)
            if job.step(loss=loss):
                for teacher, student in zip(
                    model.teacher.parameters(), model.student.parameters(), strict=True
                ):
                    teacher.data.lerp_(student.data, 0.1)
    return job, model, {}


CASES = {own.__name__: own for own in (fine_tune, gan, noisy, sums)}


def main():
    import pscluster.torch as ps
    from pscluster.deploy.status.client import fetch_status

    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("--folder", type=Path, required=True)
    for option in ("kill-chief", "kill-server", "await-all", "interrupt"):
        parser.add_argument(f"--{option}", type=int)
    options = parser.parse_args()

    def status():
        return fetch_status((options.folder / "run" / "status_url").read_text().strip(), 30)

    def fault(job):
        def due(name):
            marker = options.folder / f"{name}.fired"
            if job.steps_done != getattr(options, name) or not job.is_chief or marker.exists():
                return False
            marker.touch()
            return True

        with (options.folder / f"passes-{os.getpid()}").open("a") as file:
            print(job.steps_done, file=file)
        if due("kill_chief"):
            os.kill(os.getpid(), signal.SIGKILL)
        if due("kill_server"):
            os.kill(status()["servers"][0]["pid"], signal.SIGKILL)
        if due("await_all"):
            while not all(worker["state"] != "starting" for worker in status()["workers"]) or not all(
                worker["share"] for worker in {own["id"]: own for own in status()["workers"]}.values()
            ):
                time.sleep(0.1)
        if due("interrupt"):
            os.kill(status()["coordinator"]["pid"], signal.SIGINT)
            while status()["state"] == "running":
                time.sleep(0.05)

    job, _, more = CASES[options.case](ps.join, fault, options.folder)
    more = {name: value.cpu().contiguous() for name, value in more.items()}
    save_file(more, options.folder / f"results-{'chief' if job.is_chief else os.getpid()}.safetensors")


if __name__ == "__main__":
    main()
