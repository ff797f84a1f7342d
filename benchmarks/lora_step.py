"""A training step of LoRA on a model of Llama's shape with random weights, for pscluster and its peers."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

RANK, CLIP_NORM, HEAD = 16, 1.0, 64
BATCH = 4
"""Sequences for each worker."""


class Shape(NamedTuple):
    layers: int
    width: int
    key_width: int
    hidden: int
    vocabulary: int
    tokens: int


SHAPES = {"full": Shape(16, 2048, 512, 8192, 128_256, 512), "small": Shape(2, 128, 64, 256, 2000, 8)}
"""The full one is Llama 3.2 1B's."""


def frozen(*shape):
    return nn.Parameter(torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02), requires_grad=False)


class Adapted(nn.Module):
    """A frozen bf16 matrix, and the two float32 ones that train."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = frozen(outputs, inputs)
        self.down = nn.Parameter(torch.randn(RANK, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, x):
        return F.linear(x, self.weight) + F.linear(F.linear(x, self.down), self.up)


def normalised(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.query, self.out = (Adapted(shape.width, shape.width) for _ in range(2))
        self.key, self.value = (Adapted(shape.width, shape.key_width) for _ in range(2))
        self.gate, self.widen = (Adapted(shape.width, shape.hidden) for _ in range(2))
        self.narrow = Adapted(shape.hidden, shape.width)

    def forward(self, x, cos, sin):
        h = normalised(x)
        query, key = (
            own * cos + own.roll(HEAD // 2, -1) * sin for own in (heads(self.query(h)), heads(self.key(h)))
        )
        h = F.scaled_dot_product_attention(query, key, heads(self.value(h)), is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = normalised(x)
        return x + self.narrow(F.silu(self.gate(h)) * self.widen(h))


class Llama(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.embedding = frozen(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))

    def forward(self, tokens):
        rates = 500_000 ** -(torch.arange(0, HEAD, 2, device=tokens.device) / HEAD)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        cos, sin = angles.cos().repeat(1, 2).bfloat16(), torch.cat([-angles, angles], 1).sin().bfloat16()
        x = F.embedding(tokens, self.embedding)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.linear(normalised(x), self.embedding)


class Step:
    """bf16 autocast, fused AdamW, clipping, and data that is on the device already."""

    def __init__(self, device="cuda", size="full"):
        torch.manual_seed(0)
        shape, self.device = SHAPES[size], device
        with torch.device(device):
            self.model = Llama(shape)
            # A worker may come to have more than an equal share of the batch.
            self.text = torch.randint(shape.vocabulary, (64 * BATCH, shape.tokens + 1))
        self.trained = [param for param in self.model.parameters() if param.requires_grad]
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
