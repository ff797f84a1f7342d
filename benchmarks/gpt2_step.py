"""A training step of a model of GPT-2's shape with random weights, for pscluster and its peers alike."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

CLIP_NORM, HEAD = 1.0, 64
BATCH = 8
"""Sequences for each worker."""


class Shape(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    tokens: int


SHAPES = {"full": Shape(12, 768, 50_304, 1024), "small": Shape(12, 64, 512, 8)}
"""The full one has 124M values. Its vocabulary is GPT-2's, rounded up to a multiple of 64."""


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_widening = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.attend(self.before_attention(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.narrow(F.gelu(self.widen(self.before_widening(x))))


class Gpt2(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.positions = nn.Parameter(0.01 * torch.randn(shape.tokens, shape.width))
        self.layers = nn.Sequential(*(Layer(shape.width) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tokens):
        x = self.layers(F.embedding(tokens, self.embedding) + self.positions)
        return F.linear(self.norm(x), self.embedding)


class Step:
    """bf16 autocast, fused AdamW, clipping, and data that is on the device already."""

    def __init__(self, device="cuda", size="full"):
        torch.manual_seed(0)
        shape, self.device = SHAPES[size], device
        with torch.device(device):
            self.model = Gpt2(shape)
            # A worker may come to have more than an equal share of the batch.
            self.text = torch.randint(shape.vocabulary, (64 * BATCH, shape.tokens + 1))
        self.trained = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def backward(self, sequences=BATCH):
        text = self.text[:sequences]
        with torch.autocast(self.device, torch.bfloat16):
            loss = F.cross_entropy(self.model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        return loss

    def plain(self):
        self.backward()
        nn.utils.clip_grad_norm_(self.trained, CLIP_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
