"""One model twice over: with pscluster's tables, and with `nn.Embedding(sparse=True)` in a plain loop.

As a script it is a job's worker, with faults that strike once in all of that job's runs.
"""

import argparse
import os
import signal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import pscluster.torch as ps
from pscluster.deploy.status.client import fetch_status
from pscluster.tables import TableSpec, initial_rows
from pscluster.worker.script.participant import participant

BATCH, SAMPLES, SEED = 12, 96, 5
POOL = np.array([0, 2**63 - 1, -(2**63), 2**53 + 1, 2**53, *range(-40, 0), *range(1, 60)])
UNSEEN = torch.tensor([10**12, -(10**12)])
SPECS = (
    TableSpec("users", 4, "adagrad", 0.3),
    TableSpec("tags", 3, "adam", 0.3),
    TableSpec("wide", 1, "sgd", 0.3),
)


class Recipe(NamedTuple):
    steps: int = 30
    clip_norm: float | None = None
    micro_batch: int | None = None
    scaler: bool = False
    bad_step: int | None = None
    overlap: bool | None = None


RECIPES = {
    "plain": Recipe(),
    "hard": Recipe(clip_norm=0.4, micro_batch=3, bad_step=4),
    "scaled": Recipe(clip_norm=0.4, scaler=True, bad_step=4, overlap=True),
}


def make_data():
    """Keys repeat within samples and across them. The third batch has no tags at all."""
    random, samples = np.random.default_rng(1), []
    for number in range(SAMPLES):
        draw = lambda count: torch.tensor((random.zipf(1.3, count) - 1) % len(POOL))  # noqa: E731
        tags = draw(0 if number // BATCH == 2 else random.integers(4))
        samples.append((draw(2), tags, draw(3), torch.tensor(random.normal(size=4), dtype=torch.float32)))
    return samples


def collate(samples):
    users, tags, wide, numbers = zip(*samples, strict=True)
    offsets = torch.tensor([0, *map(len, tags[:-1])]).cumsum(0)
    return torch.stack(users), torch.cat(tags), offsets, torch.stack(wide), torch.stack(numbers)


class Net(nn.Module):
    def __init__(self, served):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.served = nn.Linear(11, 1), served
        if served:
            self.users = ps.Embedding("users", 4, std=0.3, initial_accumulator_value=0.1, lr_decay=0.01)
            self.tags = ps.EmbeddingBag("tags", 3, "adam", 0.01, std=0.3, eps=1e-4)
            self.wide = ps.EmbeddingBag("wide", 1, "sgd", 0.1, std=0.3, mode="sum", padding_idx=0)
            return
        users, tags, wide = (torch.from_numpy(initial_rows(spec, SEED, POOL)) for spec in SPECS)
        self.users = nn.Embedding.from_pretrained(users, freeze=False, sparse=True)
        self.tags = nn.EmbeddingBag.from_pretrained(tags, freeze=False, sparse=True)
        self.wide = nn.EmbeddingBag.from_pretrained(
            wide, freeze=False, sparse=True, mode="sum", padding_idx=0
        )

    def loss(self, batch, step, recipe):
        users, tags, offsets, wide, numbers = (part.to(self.head.weight.device) for part in batch)
        if self.served:
            users, tags, wide = (torch.from_numpy(POOL).to(own.device)[own] for own in (users, tags, wide))
        first = self.users(users[:, 0])
        if step == recipe.bad_step and self.served:  # Only the table's gradient is not finite.
            first.register_hook(lambda gradient: gradient * torch.inf)
        features = torch.cat([first, self.users(users[:, 1]), self.tags(tags, offsets)], 1)
        out = self.head(features) + (self.wide(wide, per_sample_weights=numbers[:, 1:]) if step % 4 else 0)
        return (out[:, 0] - numbers[:, 0]).square().mean()


def expected(recipe, steps=None):
    """The head's weights, and each table's rows for all of `POOL`."""
    net, data = Net(served=False), make_data()
    optimizers = [
        torch.optim.SGD(net.head.parameters(), 0.05, momentum=0.5),
        torch.optim.Adagrad(net.users.parameters(), 0.05, 0.01, initial_accumulator_value=0.1),
        torch.optim.SparseAdam(net.tags.parameters(), 0.01, eps=1e-4),
        torch.optim.SGD(net.wide.parameters(), 0.1),
    ]
    for step in set(range(steps or recipe.steps)) - {recipe.bad_step}:
        net.zero_grad()
        optimizers[3].param_groups[0]["lr"] = 0.1 / (1 + step // 10)
        net.loss(collate(data[step * BATCH % SAMPLES :][:BATCH]), step, recipe).backward()
        grads = [param.grad for param in net.parameters() if param.grad is not None]
        norm = torch.cat([grad.to_dense().flatten() for grad in grads]).norm()
        for grad in grads if recipe.clip_norm else ():
            grad.mul_(min(1.0, recipe.clip_norm / (float(norm) + 1e-6)))
        with torch.sparse.check_sparse_tensor_invariants(False):
            for optimizer in optimizers:
                optimizer.step()
    return {name: value.numpy() for name, value in net.state_dict().items()}


def train(recipe, device, steps=None, before_step=lambda job: None):
    net = Net(served=True).to(device)
    scaler = torch.amp.GradScaler(device, enabled=recipe.scaler, growth_interval=7)
    optimizer = torch.optim.SGD(net.head.parameters(), 0.05, momentum=0.5)
    job = ps.join(net, optimizer, clip_norm=recipe.clip_norm, scaler=scaler, overlap=recipe.overlap)
    options = {"batch": BATCH, "steps": steps or recipe.steps, "micro_batch": recipe.micro_batch}
    for batch in job.batches(make_data(), **options, seed=SEED, shuffle=False, collate_fn=collate):
        net.wide.lr = 0.1 / (1 + job.steps_done // 10)
        before_step(job)
        loss = net.loss(batch, job.steps_done, recipe)
        scaler.scale(loss).backward()
        if job.step(loss):
            with torch.no_grad():
                net.users(UNSEEN)
    return net, job


def values_of(net):
    """As `expected` names them."""
    keys = torch.from_numpy(POOL)
    with torch.no_grad():
        found = {f"head.{name}": value for name, value in net.head.state_dict().items()}
        found |= {"users.weight": net.users(keys), "tags.weight": net.tags(keys[:, None])}
        found["wide.weight"] = net.wide(keys[:, None])
        found["wide.weight"][0] = float(initial_rows(SPECS[2], SEED, POOL[:1])[0, 0])  # The padding.
    return {name: value.cpu().numpy() for name, value in found.items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kill-server", type=int)
    parser.add_argument("--kill-worker", type=int)
    options, me = parser.parse_args(), participant().session.me.name

    def due(fault, job):
        marker = options.folder / f"{fault}.fired"
        return job.steps_done == getattr(options, fault) and not marker.exists() and not marker.touch()

    def strike(job):
        if me == "worker-1" and due("kill_worker", job):
            os.kill(os.getpid(), signal.SIGKILL)
        if job.is_chief and due("kill_server", job):
            status = fetch_status((options.folder / "run" / "status_url").read_text().strip(), 30)
            os.kill(status["servers"][0]["pid"], signal.SIGKILL)

    net, job = train(
        RECIPES[options.recipe], "cuda" if torch.cuda.is_available() else "cpu", before_step=strike
    )
    job.save(options.folder / "saved.safetensors")
    if job.is_chief:
        np.savez(options.folder / "seen.npz", **values_of(net))


if __name__ == "__main__":
    main()
