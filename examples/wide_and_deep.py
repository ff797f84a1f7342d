"""Wide and deep on the Adult census data. FOLDER has `adult.data` and `adult.test`, gzipped or not.

Alone:        python examples/wide_and_deep.py FOLDER
On a cluster: ps-launch examples/wide_and_deep.py --set cluster.workers=2 -- /path/to/FOLDER
"""

import functools
import hashlib
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import pscluster.torch as ps

NUMBERS = [0, 4, 10, 11, 12]  # Age, years of school, capital gain and loss, hours a week.
CATEGORIES = [1, 3, 5, 6, 7, 8, 9, 13]
WIDE = [*([column] for column in [*CATEGORIES, *NUMBERS]), [3, 6], [5, 6], [7, 9], [1, 6]]


@functools.cache
def key(*words):
    """Any int64 will do, so a feature needs no vocabulary. Python's own `hash` differs between workers."""
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest(), signed=True)


def read(name):
    path = next(Path(sys.argv[1]).glob(f"{name}*"))
    cells = np.char.strip(np.loadtxt(path, "U32", comments="|", delimiter=","))
    rows = cells.tolist()
    deep = torch.tensor([[key(column, row[column]) for column in CATEGORIES] for row in rows])
    wide = torch.tensor([[key(*cross, *(row[column] for column in cross)) for cross in WIDE] for row in rows])
    numbers = torch.tensor(cells[:, NUMBERS].astype(np.float32)).log1p()
    return wide, deep, numbers, torch.tensor(np.char.startswith(cells[:, -1], ">")).float()


class WideAndDeep(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.wide = ps.EmbeddingBag("wide", 1, optimizer="adagrad", lr=0.2, mode="sum")
        self.deep = ps.Embedding("deep", 8, optimizer="adagrad", lr=0.05)
        inputs = 8 * len(CATEGORIES) + len(NUMBERS)
        self.tower = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, wide, deep, numbers):
        features = torch.cat([self.deep(deep).flatten(1), (numbers.to(device) - self.mean) / self.std], 1)
        return (self.wide(wide) + self.tower(features))[:, 0]


train, test = read("adult.data"), read("adult.test")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = WideAndDeep(train[2].mean(0), train[2].std(0)).to(device)

job = ps.join(model, torch.optim.Adam(model.parameters(), lr=2e-3))
for rows in job.batches(range(len(train[0])), batch=256, epochs=3):
    *inputs, labels = (part[rows] for part in train)
    loss = F.binary_cross_entropy_with_logits(model(*inputs), labels.to(device))
    loss.backward()
    job.step(loss=loss)

if job.is_chief:
    with torch.no_grad():
        job.log(test_accuracy=((model(*test[:3]).cpu() > 0) == test[3]).float().mean())
