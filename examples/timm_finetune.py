"""Fine-tunes an image classifier from `timm`, and keeps the best moving average of its weights.

FOLDER has `train` and `val`, each with a folder of images for every class.

Alone:        python examples/timm_finetune.py FOLDER
On a cluster: ps-launch examples/timm_finetune.py --set cluster.workers=2 -- /path/to/FOLDER
"""

import argparse
import math
from pathlib import Path

import timm
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--out", default="best.safetensors")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch", type=int, default=64, help="the images of all workers together")
parser.add_argument("--size", type=int, default=224, help="the images' height and width")
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--loaders", type=int, default=2, help="the processes that read images for each worker")
parser.add_argument("--no-aug", action="store_true", help="leaves out the random crops and flips")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
train, val = ImageFolder(options.folder / "train"), ImageFolder(options.folder / "val")
model = timm.create_model(options.model, pretrained=True, num_classes=len(train.classes)).to(device)
# Batch norm keeps its pretrained statistics, since a worker sees only a part of each batch. To train them
# with a result that does not depend on the number of workers, give job.batches() pieces= instead.
for module in model.modules():
    if isinstance(module, torch.nn.BatchNorm2d):
        module.eval()

config = timm.data.resolve_model_data_config(model, {"img_size": options.size})
train.transform = timm.data.create_transform(**config, is_training=True, no_aug=options.no_aug)
val.transform = timm.data.create_transform(**config)
train_loader = DataLoader(train, options.batch, shuffle=True, num_workers=options.loaders)
val_loader = DataLoader(val, options.batch, num_workers=options.loaders)

steps = options.epochs * len(train_loader)
optimizer = create_optimizer_v2(model, "sgd", lr=options.lr, momentum=0.9, weight_decay=1e-4)
scheduler = CosineLRScheduler(optimizer, steps, warmup_t=steps // 10, t_in_epochs=False)
ema = ModelEmaV3(model, decay=0.999, use_warmup=True)


def figures_of(batch):
    logits, labels = ema.module(batch[0].to(device)), batch[1].to(device)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"val_loss": F.cross_entropy(logits, labels), "val_accuracy": accuracy}


# The script steps timm's scheduler itself, so that goes into state= beside the average.
job = ps.join(model, optimizer, clip_norm=1.0, state={"ema": ema, "scheduler": scheduler})
for _ in range(options.epochs):
    for images, labels in job.batches(train_loader):
        loss = F.cross_entropy(model(images.to(device)), labels.to(device), label_smoothing=0.1)
        loss.backward()
        if job.step(loss=loss):
            scheduler.step_update(job.steps_done)
            ema.update(model, step=job.steps_done)
    figures = job.evaluate(val_loader, figures_of)
    job.log(**figures)
    if figures["val_loss"] < job.state.get("best", math.inf):
        job.state["best"] = figures["val_loss"]
        job.save(options.out, ema.module)
