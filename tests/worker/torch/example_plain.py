"""Runs an example as one plain PyTorch process: `example_plain.py [--reversed] SCRIPT ARGS...`.

`PlainJob` stands in for all of pscluster, which cannot be imported here. The working folder gets
`model.safetensors`, and `figures.json` with each step's loss and all that the script has logged.
`--reversed` turns each batch around, which changes only the order of its sums.
"""

import itertools
import json
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file, save_model


def listed(things):
    return things if isinstance(things, list) else [things] if things else []


class PlainJob:
    is_chief = True
    reverses = False

    def __init__(self, model, optimizer, scheduler=None, clip_norm=None, state=None, export=None):
        self.model, self.clip_norm = model, clip_norm
        self.optimizers, self.schedulers = listed(optimizer), listed(scheduler)
        self.state, self.losses, self.logged = {}, [], []

    @property
    def steps_done(self):
        return len(self.losses)

    def batches(self, loader, steps=None):
        collate = loader.collate_fn
        if self.reverses:
            loader.collate_fn = lambda samples: collate(samples[::-1])
        yield from itertools.islice(loader, steps)
        loader.collate_fn = collate

    def step(self, loss):
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        for own in self.optimizers + self.schedulers:
            own.step()
        self.model.zero_grad()
        self.losses.append(loss.item())
        return True

    def evaluate(self, loader, function):
        sums = Counter()
        # A DataLoader draws a seed for each pass, which would move the next epoch's shuffle.
        with torch.no_grad(), torch.random.fork_rng([]):
            for batch in loader:
                sums.update({name: float(mean) * len(batch[0]) for name, mean in function(batch).items()})
        return {name: total / len(loader.dataset) for name, total in sums.items()}

    def save(self, path, module):
        save_model(module, path)

    def log(self, **figures):
        self.logged.append(figures)


def main():
    PlainJob.reverses = sys.argv[1] == "--reversed"
    del sys.argv[: 2 if PlainJob.reverses else 1]
    adapter = SimpleNamespace(join=PlainJob)
    sys.modules.update({"pscluster": SimpleNamespace(torch=adapter), "pscluster.torch": adapter})
    job = runpy.run_path(sys.argv[0], run_name="__main__")["job"]
    frozen = {
        name for name, own in job.model.named_parameters(remove_duplicate=False) if not own.requires_grad
    }
    weights = job.model.state_dict()
    save_file({name: own.cpu() for name, own in weights.items() if name not in frozen}, "model.safetensors")
    Path("figures.json").write_text(json.dumps({"losses": job.losses, "logged": job.logged}))


if __name__ == "__main__":
    main()
