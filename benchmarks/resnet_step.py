"""ResNet-50's training step, for pscluster and its peers alike. It needs torchvision."""

import torch
import torchvision
from torch.nn import functional as F

BATCH = 64
"""For each worker."""


class Step:
    """bf16, channels last, a fused optimiser, and data that is on the GPU already."""

    def __init__(self, optimizer="sgd"):
        torch.backends.cudnn.benchmark = True
        self.model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
        if optimizer == "sgd":
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9, fused=True)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        # A worker may come to have more than an equal share of the batch.
        self.x = torch.randn(2 * BATCH, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
        self.y = torch.randint(1000, (2 * BATCH,), device="cuda")

    def backward(self, images=BATCH):
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(self.model(self.x[:images]), self.y[:images])
        loss.backward()
        return loss

    def plain(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
