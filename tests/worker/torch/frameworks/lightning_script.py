"""A Lightning script for the tests: `lightning_script.py FOLDER OPTIONS`, where OPTIONS is JSON.

It leaves all that the tests compare in FOLDER. With the option `plain`, it is stock Lightning.
"""

import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
pl = importlib.import_module(options.get("package", "lightning.pytorch"))
IGNORED, CLASSES = -100, 3


def samples(count, seed):
    draws = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=draws)
    y = (x[:, :CLASSES] + 0.5 * torch.randn(count, CLASSES, generator=draws)).argmax(1)
    return x, y.where(torch.arange(count) % 5 > 0, IGNORED)


def once(name):
    """Returns true for the first process that asks."""
    try:
        (folder / f"{name}.fired").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


class Data(pl.LightningDataModule):
    def setup(self, stage):
        self.train_set = TensorDataset(*samples(options.get("samples", 102), 0))

    def train_dataloader(self):
        if options.get("stream"):
            return DataLoader(Stream(self.train_set), 16)
        return DataLoader(self.train_set, 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*samples(40, 2)), 16)

    test_dataloader = val_dataloader


class PreparedData(Data):
    def prepare_data(self):
        with (folder / "prepared").open("a") as file:
            print(os.getpid(), file=file)

    def setup(self, stage):
        assert (folder / "prepared").read_text()
        super().setup(stage)


class Classifier(pl.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = nn.Linear(6, 12), nn.Linear(12, CLASSES)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES, ignore_index=IGNORED)
        self.f1 = torchmetrics.F1Score(
            "multiclass", num_classes=CLASSES, average="macro", ignore_index=IGNORED
        )
        self.area = torchmetrics.AUROC("multiclass", num_classes=CLASSES, ignore_index=IGNORED)
        self.batches_begun = 0

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def on_train_batch_start(self, batch, batch_idx):
        self.batches_begun += 1

    def training_step(self, batch, batch_idx):
        x, y = batch
        scores = self(x)
        loss = F.cross_entropy(scores, y, reduction=options.get("reduction", "mean"))
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        self.log("mean_input", x.mean(), on_step=False, on_epoch=True)
        self.accuracy(scores, y)
        self.f1(scores, y)
        self.log_dict({"accuracy": self.accuracy, "f1": self.f1}, on_step=True, on_epoch=True)
        if self.current_epoch % 2:  # These cannot travel with the gradient.
            self.area.update(scores.float().softmax(1), y)
            self.log("area", self.area, on_step=False, on_epoch=True)
            self.log("largest_input", x.max(), on_epoch=True, reduce_fx="max")
            if batch_idx == 1:
                self.log("second_batch", x.sum(), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss * 1e30 if self.global_step == options.get("overflow") else loss

    def validation_step(self, batch, batch_idx):
        if options.get("slow_chief") and self.trainer.is_global_zero and not options.get("plain"):
            time.sleep(1)
            with (folder / "validated").open("a") as file:
                file.write("x")
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).float()

    def configure_optimizers(self):
        trained = [own for own in self.parameters() if own.requires_grad]
        optimizer = torch.optim.SGD(trained, self.hparams.rate, momentum=0.9)
        kinds = torch.optim.lr_scheduler
        schedulers = {
            "step": lambda: {
                "scheduler": kinds.ExponentialLR(optimizer, 0.95),
                "interval": "step",
                "frequency": 2,
            },
            "epoch": lambda: {"scheduler": kinds.ExponentialLR(optimizer, 0.8), "frequency": 2},
            "plateau": lambda: {
                "scheduler": kinds.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.1),
                "monitor": "train_loss_epoch",
            },
        }
        return [optimizer], [schedulers[name]() for name in options.get("schedulers", ["step", "epoch"])]


class WarmedUp(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        for group in optimizer.param_groups:
            group["lr"] = self.hparams.rate * min(1, (self.global_step + 1) / 8)
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.02 * (self.current_epoch + 1), "value")


class Editing(Classifier):
    def on_after_backward(self):
        self.head.weight.grad.clamp_(-0.01, 0.01)


class Adversaries(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(CLASSES, 1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        first, second = self.optimizers()
        self.toggle_optimizer(first)
        scores = self(x)
        self.accuracy(scores, y)
        loss = F.softplus(-self.critic(scores)).mean()
        first.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(first, 0.1, "norm")
        first.step()
        self.untoggle_optimizer(first)
        self.toggle_optimizer(second)
        other = (F.softplus(self.critic(self(x))) + F.softplus(-self.critic(x[:, :CLASSES]))).mean()
        second.zero_grad()
        self.manual_backward(other)
        second.step()
        self.untoggle_optimizer(second)
        self.lr_schedulers().step()
        self.log_dict({"first": loss, "second": other, "accuracy": self.accuracy}, on_epoch=True)

    def configure_optimizers(self):
        own = [*self.body.parameters(), *self.head.parameters()]
        optimizers = [torch.optim.SGD(each, 0.1, momentum=0.9) for each in (own, self.critic.parameters())]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95)]


class Witness(pl.Callback):
    """It counts its hooks, and adds up the losses that it is shown."""

    def __init__(self):
        self.calls, self.losses = {}, []

    def count(self, name):
        self.calls[name] = self.calls.get(name, 0) + 1

    def on_train_epoch_start(self, trainer, module):
        self.count("epoch start")

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.count(f"start {batch_idx}")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count(f"end {batch_idx} of step {trainer.global_step % 4}")
        self.losses.append(float(outputs.get("loss", 0)))

    def on_validation_end(self, trainer, module):
        self.count("validation")
        is_due = trainer.global_step == options.get("die_before_saving")
        is_due = is_due or self.calls["validation"] - 1 == options.get("die_at_validation")
        if is_due and trainer.is_global_zero and once("die"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_epoch_end(self, trainer, module):
        self.count("epoch end")
        print(f"the end of epoch {trainer.current_epoch}")


class Norms(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("norm", module.head.weight.grad.norm())


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


def main():
    if options.get("own_disks"):
        (disk := folder / f"disk-{os.getpid()}").mkdir()
        os.chdir(disk)
    torch.manual_seed(0)
    model = globals()[options.get("module", "Classifier")]()
    saver = pl.callbacks.ModelCheckpoint(
        **({"monitor": "val_loss", "save_top_k": 2, "save_last": True} | options.get("saver", {}))
    )
    further = {
        "norms": Norms,
        "average": getattr(pl.callbacks, "WeightAveraging", pl.Callback),  # It came with Lightning 2.6.
        "unfreezing": Unfreezing,
        "stop": lambda: pl.callbacks.EarlyStopping("val_loss", min_delta=0.02, patience=2),
        "accumulation": lambda: pl.callbacks.GradientAccumulationScheduler({0: 3, 2: 2}),
    }
    witness = Witness()
    settings = {"max_epochs": 3, "log_every_n_steps": 1, "devices": 1, "accelerator": "cpu"}
    settings |= options.get("trainer", {})
    if settings.get("precision") == "16-mixed":
        scaler = torch.amp.GradScaler(settings["accelerator"], init_scale=1024.0, growth_interval=5)
        settings["plugins"] = pl.plugins.MixedPrecision(
            settings.pop("precision"), settings["accelerator"], scaler
        )
    if not options.get("plain"):
        import pscluster.lightning

        settings["strategy"] = pscluster.lightning.Strategy()
    loggers = [pl.loggers.CSVLogger("." if options.get("own_disks") else folder, "csv")]
    if options.get("board"):
        loggers.append(pl.loggers.TensorBoardLogger(folder, "board"))
    trainer = pl.Trainer(
        logger=loggers,
        callbacks=[
            witness,
            saver,
            pl.callbacks.LearningRateMonitor(),
            *(further[name]() for name in options.get("callbacks", ())),
        ],
        **settings,
    )
    data = PreparedData() if options.get("prepares") else Data()
    trainer.fit(model, datamodule=data, ckpt_path=options.get("ckpt_path"))
    torch.save(model.state_dict(), folder / "weights.pt")
    result = {
        "place": [trainer.current_epoch, trainer.global_step, model.batches_begun],
        "calls": witness.calls,
        "losses": witness.losses,
        "best": Path(saver.best_model_path).name,
        "test": trainer.test(ckpt_path="best", datamodule=data, verbose=False)[0]["test_loss"],
        "prediction": trainer.predict(model, data.val_dataloader())[0][0].tolist(),
    }
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
