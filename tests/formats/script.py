"""The PyTorch script that wrote `script-1` and `script-3`."""

import torch

import pscluster.torch as ps

torch.manual_seed(0)
data = torch.randn(40, 3)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
job = ps.join(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5))
for x in job.batches(data, batch=8):
    (model(x) - x[:, :1]).square().mean().backward()
    job.step()
