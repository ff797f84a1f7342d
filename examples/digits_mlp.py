"""A small network on the bundled digits, which needs no download. The guides in docs/guides train it.

Alone:        python examples/digits_mlp.py
On two hosts: ps-launch --hosts hosts.txt examples/digits_mlp.py
"""

import argparse
from importlib.resources import files

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--width", type=int, default=64)
options = parser.parse_args()

table = torch.from_numpy(np.loadtxt(str(files("pscluster.configs") / "data/digits.csv.gz"), delimiter=","))
x, y = table[:, :-1].float() / 16, table[:, -1].long()
is_test = torch.arange(len(y)) % 5 == 0

torch.manual_seed(0)
width = options.width
model = nn.Sequential(
    nn.Linear(64, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

job = ps.join(model, optimizer)
for inputs, labels in job.batches(TensorDataset(x[~is_test], y[~is_test]), batch=64, steps=options.steps):
    loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    job.step(loss=loss)

job.save("digits.safetensors")
if job.is_chief:
    print(f"accuracy {(model(x[is_test]).argmax(1) == y[is_test]).float().mean():.3f}")
