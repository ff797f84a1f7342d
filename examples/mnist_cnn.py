"""A small CNN on MNIST. FOLDER has the four `*-ubyte.gz` files.

Alone:        python examples/mnist_cnn.py FOLDER
On a cluster: ps-launch examples/mnist_cnn.py --set cluster.workers=2 -- /path/to/FOLDER
"""

import gzip
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import pscluster.torch as ps


def read(name, header):
    data = bytearray(gzip.decompress((Path(sys.argv[1]) / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header)


def mnist(part):
    images = read(f"{part}-images-idx3", 16).view(-1, 1, 28, 28) / 255
    return torch.utils.data.TensorDataset(images, read(f"{part}-labels-idx1", 8).long())


@torch.no_grad()
def evaluate():
    images, labels = test.tensors
    logits = torch.cat([model(part.to(device)).cpu() for part in images.split(500)])
    job.log(
        test_loss=F.cross_entropy(logits, labels), test_accuracy=(logits.argmax(1) == labels).float().mean()
    )


train, test = mnist("train"), mnist("t10k")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.997)

job = ps.join(model, optimizer, scheduler=scheduler)
for x, y in job.batches(train, batch=128, epochs=2):
    loss = F.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    if job.step(loss=loss) and job.is_chief and job.steps_done % 200 == 0:
        evaluate()

if job.is_chief:
    evaluate()
