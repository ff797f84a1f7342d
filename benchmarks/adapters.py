"""A PyTorch model with as many trained tensors as `lora_step`'s, and next to no arithmetic.

Its gradient depends on the weights and on the samples, so a lost or repeated step shows in the result.
"""

import torch
from torch import nn

TENSORS, CLIP_NORM = 224, 1.0


class Adapters(nn.Module):
    """Called with the numbers of some samples, it returns their mean loss."""

    def __init__(self, values):
        super().__init__()
        self.trained = nn.ParameterList(part.clone() for part in torch.zeros(values).tensor_split(TENSORS))
        size = len(self.trained[0])
        self.frozen = nn.Parameter(torch.arange(size).cos().sign() / size**0.5, requires_grad=False)

    def forward(self, samples):
        outputs = torch.stack([own @ self.frozen[: len(own)] for own in self.trained]).tanh()
        targets = (samples[:, None].double() * torch.arange(1, TENSORS + 1) / 1000).sin().float()
        return (outputs - targets).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.trained, lr=1e-4, fused=True)


def update(model, optimizer):
    nn.utils.clip_grad_norm_(model.trained, CLIP_NORM)
    optimizer.step()
    optimizer.zero_grad()


def in_one_process(values, batch, steps):
    """Returns the weights that a plain loop has after so many steps."""
    model = Adapters(values)
    optimizer = adamw(model)
    for samples in torch.arange(steps * batch).split(batch):
        model(samples).backward()
        update(model, optimizer)
    return {name: tensor.detach().numpy() for name, tensor in model.trained.named_parameters("trained")}
