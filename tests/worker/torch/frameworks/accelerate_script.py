"""A script for Accelerate with many of the usual features: `accelerate_script.py OPTIONS_AS_JSON`.

With PLAIN set, it takes Accelerate's own class. It writes into the working folder, or into `folder`.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate.tracking import GeneralTracker
from accelerate.utils import GradientAccumulationPlugin, GradScalerKwargs, ProjectConfiguration
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from pscluster.worker.torch.update.overlap import Overlap

if os.environ.get("PLAIN"):
    from accelerate import Accelerator
else:
    from pscluster.accelerate import Accelerator

DEFAULTS = {"folder": ".", "style": "accumulate", "accumulate": 3, "epochs": 4, "most_steps": 14, "batch": 8}
DEFAULTS |= {"precision": "no", "stream": False, "resume": "", "optimizers": 1, "span_epochs": False}
DEFAULTS |= {
    "average": True,
    "scale": 65536.0,
    "backoff": 0.5,
    "reload": False,
    "overlap": False,
    "own_order": False,
}
WORDS = 11


class Lines(GeneralTracker):
    name, requires_logging_directory, tracker = "lines", False, None

    def __init__(self, path):
        super().__init__()
        self.path = path

    def log(self, values, step=None, **_):
        with self.path.open("a") as file:
            print(json.dumps({"at": step} | {name: float(own) for name, own in values.items()}), file=file)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Average:
    def __init__(self, model):
        self.values = model[0].weight.detach().clone()

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"].to(self.values.device)


def samples(count):
    """Each has another number of targets that count."""
    words, targets = torch.randint(WORDS, (2, count, 6))
    targets[torch.arange(6) > torch.randint(6, (count, 1))] = -100
    return [{"words": own, "targets": other} for own, other in zip(words, targets, strict=True)]


def loss_of(model, batch):
    return functional.cross_entropy(model(batch["words"]).flatten(0, 1), batch["targets"].flatten())


def evaluate(accelerator, model, loader):
    model.eval()
    losses = []
    for batch in loader:
        with torch.no_grad():
            losses.append(accelerator.gather_for_metrics(loss_of(model, batch).repeat(len(batch["words"]))))
    return {"eval_loss": torch.cat(losses).mean().item(), "evaluated": len(torch.cat(losses))}


def main(args):
    folder, by_hand = Path(args.folder), args.style == "by_hand"
    if args.overlap:  # A job would choose that only for a larger model.
        Overlap.suits = lambda *_: True
    accelerator = Accelerator(
        mixed_precision=args.precision,
        gradient_accumulation_plugin=GradientAccumulationPlugin(
            num_steps=1 if by_hand else args.accumulate, sync_with_dataloader=not args.span_epochs
        ),
        log_with=Lines(folder / "log.jsonl"),
        project_config=ProjectConfiguration(folder, automatic_checkpoint_naming=not args.resume),
        kwargs_handlers=[GradScalerKwargs(init_scale=args.scale, backoff_factor=args.backoff)],
    )
    if args.precision == "fp16" and accelerator.scaler is None:  # Accelerate makes one only for a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", **accelerator.scaler_handler.to_kwargs())
        accelerator.native_amp = True
    if accelerator.is_main_process:
        accelerator.init_trackers("test")
    torch.manual_seed(0)
    data, order = samples(83), torch.Generator().manual_seed(1) if args.own_order else None
    held_out = accelerator.prepare(DataLoader(samples(13), 5))
    loader = DataLoader(Stream(data) if args.stream else data, args.batch, not args.stream, generator=order)
    model = nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, WORDS))
    optimizers = [torch.optim.SGD(model[args.optimizers - 1 :].parameters(), lr=0.5, momentum=0.8)]
    optimizers += [torch.optim.SGD(model[0].parameters(), lr=0.3)][: args.optimizers - 1]
    loader, model, *optimizers = accelerator.prepare(loader, model, *optimizers)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95))
    average = Average(model)
    accelerator.register_for_checkpointing(average)
    accelerator.log(evaluate(accelerator, model, held_out), step=0)
    completed = batches = 0
    if args.resume:
        accelerator.load_state(args.resume)
    for epoch in range(args.epochs):
        model.train()
        total = 0
        active = accelerator.skip_first_batches(loader, 6) if args.resume and not epoch else loader
        for step, batch in enumerate(tqdm(active, disable=True)):
            with accelerator.accumulate(model):
                loss = loss_of(model, batch)
                total += loss.detach().float()
                loss = loss / (args.accumulate if by_hand else 1)
                accelerator.backward(loss)
                if is_due := step % args.accumulate == 0 if by_hand else accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.2)
                if is_due or not by_hand:
                    for optimizer in optimizers:
                        optimizer.step()
                    scheduler.step()
                    for optimizer in optimizers:
                        optimizer.zero_grad()
            batches += 1
            if is_due and accelerator.sync_gradients:
                completed += 1
                if args.average:
                    average.values.lerp_(model[0].weight.detach(), 0.1)
                figures = {"loss": loss.item(), "norm": norm, "rate": scheduler.get_last_lr()[0]}
                figures |= {"skipped": accelerator.optimizer_step_was_skipped, "batches": batches}
                accelerator.log(figures | {"batch": step}, step=completed)
                if completed % 2 == 0:
                    accelerator.save_state(folder / f"step_{completed}")
                if completed >= args.most_steps:
                    break
        figures = evaluate(accelerator, model, held_out) | {"total": total.item(), "epoch": epoch}
        accelerator.log(figures, step=completed)
        accelerator.save(model.state_dict(), folder / f"epoch_{epoch}.pt")
        if args.reload and epoch == 1:
            accelerator.wait_for_everyone()
            model.load_state_dict(torch.load(folder / "epoch_1.pt"))
    accelerator.wait_for_everyone()
    accelerator.save_model(model, folder / "final")
    accelerator.save(average.values, folder / "average.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main(SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1])))
