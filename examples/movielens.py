"""Matrix factorisation of MovieLens ratings. FILE is a `ratings.csv`, gzipped or not.

Alone:        python examples/movielens.py FILE
On a cluster: ps-launch examples/movielens.py --set cluster.workers=2 -- /path/to/FILE
"""

import sys

import numpy as np
import torch
from torch import nn

import pscluster.torch as ps

FACTORS, L2 = 16, 0.05


class Factorisation(nn.Module):
    """A row is a user's or a film's factors, and then its bias. The ids are the keys, as they are."""

    def __init__(self, mean):
        super().__init__()
        self.mean = mean
        self.users = ps.Embedding("users", FACTORS + 1, optimizer="adagrad", lr=0.05)
        self.films = ps.Embedding("films", FACTORS + 1, optimizer="adagrad", lr=0.05)

    def forward(self, pairs):
        user, film = self.users(pairs[:, 0]), self.films(pairs[:, 1])
        rating = self.mean + user[:, -1] + film[:, -1] + (user[:, :-1] * film[:, :-1]).sum(1)
        return rating, user.square().sum(1) + film.square().sum(1)


table = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, usecols=(0, 1, 2))
device = "cuda" if torch.cuda.is_available() else "cpu"
pairs, ratings = torch.tensor(table[:, :2]).long(), torch.tensor(table[:, 2]).float().to(device)
held_out = np.arange(len(table)) % 10 == 0
train = np.flatnonzero(~held_out)
model = Factorisation(ratings[train].mean().item()).to(device)

job = ps.join(model)  # The tables bring their own optimiser, and there is nothing else to train.
for rows in job.batches(train, batch=1024, epochs=8, collate_fn=torch.tensor):
    predicted, size = model(pairs[rows])
    loss = ((predicted - ratings[rows]).square() + L2 * size).mean()
    loss.backward()
    job.step(loss=loss)

if job.is_chief:
    with torch.no_grad():
        job.log(test_rmse=(model(pairs[held_out])[0] - ratings[held_out]).square().mean().sqrt())
