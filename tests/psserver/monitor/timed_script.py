"""Trains with naps in place of work, and writes down what each has really taken.

Its arguments are a folder, the kind of script, and as JSON the steps and each part's seconds. A part may give
them by worker. While the folder has a file `stall`, the work between steps does not end, and with a file
`raise` it raises.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from pscluster.worker.script.participant import participant

BATCH, SAMPLES = 60, 60_000
folder, kind, plan = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
me, steps, epochs = participant().session.me.name, plan["steps"], plan.get("epochs", 1)
notes = (folder / f"times-{me}.jsonl").open("a", buffering=1)


def nap(part, samples=0):
    seconds, began = plan.get(part, 0), time.monotonic()
    time.sleep(seconds.get(me, 0) if isinstance(seconds, dict) else seconds)
    while part == "script" and (folder / "stall").exists():
        time.sleep(0.05)
    if part == "script" and (folder / "raise").exists():
        raise ValueError(os.fsdecode(b"the <b>rate</b> of caf\xe9 is off"))
    print(json.dumps([part, began, time.monotonic(), samples]), file=notes)


def client():
    import pscluster

    weights, own = np.zeros(plan.get("values", 4), np.float32), pscluster.Client()
    own.register({"w": weights}, samples=SAMPLES, batch=BATCH, steps=steps, optimizer=plan.get("optimizer"))
    while step := own.pull(copy=False):
        nap("computing", len(step.indices))
        own.push({"w": step.grads["w"]}, loss=1.0)
        nap("script")


def parts():
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x, labels=None):
            nap("computing", len(x))
            return {"loss": torch.nn.functional.mse_loss(super().forward(x), x[:, :1])}

    def collate(rows):
        nap("loading")
        return {"x": torch.stack([row["x"] for row in rows])}

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return BATCH * steps

        def __getitem__(self, index):
            return {"x": torch.full((4,), index % 7 / 7)}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index in range(BATCH * steps):
                if index % BATCH == 0:
                    nap("loading")
                yield Rows()[index]

    torch.manual_seed(0)
    model = Model(4, 1)
    data, collate_fn = (Stream(), None) if plan.get("stream") else (Rows(), collate)
    loader = torch.utils.data.DataLoader(data, BATCH, collate_fn=collate_fn)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), loader


def pytorch():
    import pscluster.torch as ps

    model, optimizer, loader = parts()
    job = ps.join(model, optimizer)
    for _ in range(epochs):
        for batch in job.batches(loader):
            loss = model(**batch)["loss"]
            loss.backward()
            job.step(loss)
            nap("script")


def accelerate():
    from pscluster.accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*parts())
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        nap("script")


def trainer():
    import transformers

    import pscluster.transformers

    class Slow(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            nap("script")

    model, optimizer, loader = parts()
    settings = {"per_device_train_batch_size": BATCH, "num_train_epochs": epochs, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder / "out", report_to=[], disable_tqdm=True, **settings)
    own = transformers.Trainer(
        model, arguments, loader.collate_fn, loader.dataset, callbacks=[Slow()], optimizers=(optimizer, None)
    )
    pscluster.transformers.distribute(own).train()


def lightning():
    import lightning

    import pscluster.lightning

    model, optimizer, loader = parts()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            nap("script")

        def configure_optimizers(self):
            return optimizer

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(strategy=pscluster.lightning.Strategy(), max_epochs=epochs, **quiet).fit(
        Module(), loader
    )


globals()[kind]()
if plan.get("fails_at_end"):
    raise KeyError("best")
