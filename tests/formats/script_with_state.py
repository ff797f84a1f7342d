"""The PyTorch script that wrote `script-4`."""

import torch

import pscluster.torch as ps

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(40, 3), 8, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(3, 4).requires_grad_(False), torch.nn.Linear(4, 1))
optimizer = torch.optim.NAdam(model[1].parameters(), lr=0.1)
average = torch.optim.swa_utils.AveragedModel(model[1])
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
job = ps.join(model, optimizer, state={"average": average, "scheduler": scheduler})
for _ in range(5):
    for x in job.batches(loader):
        aim = x[:, :1] + average.module.bias.detach() + job.state.get("steps", 0) / 100
        (model(x) - aim).square().mean().backward()
        if job.step():
            average.update_parameters(model[1])
            job.state["steps"] = job.state.get("steps", 0) + 1
    scheduler.step()
