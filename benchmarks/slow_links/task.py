"""The task of every system here: a GPT of 10.8M values learns the bytes of a dictionary.

The text is gcide.dict.dz from Debian's `dict-gcide`. $GCIDE names another place for it.
"""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

WORKERS, STEPS, TEST_EVERY, GOAL = 4, 2400, 80, 0.90
BYTES, HEAD = 256, 64
ADAMW = {"betas": (0.9, 0.95), "weight_decay": 0.1}
CLIP, WARM_UP, DECAY = 1.0, 100, 0.3


class Size(NamedTuple):
    layers: int
    width: int
    context: int
    batch: int
    rate: float


SIZES = {
    "full": Size(6, 384, 256, 64, 1.5e-3),
    "small": Size(4, 128, 128, 32, 3e-3),
    "tiny": Size(2, 64, 16, 8, 3e-3),
}
"""`small` is cheap enough for wide searches, and `tiny` checks the scripts on a CPU."""


def rows(size):
    """Returns the rows to train on and those held out. A row has one byte more than the context.

    The smaller models are tested on only about 1,000 rows, or their tests would cost more than their steps.
    """
    text = gzip.decompress(Path(os.environ.get("GCIDE", "/usr/share/dictd/gcide.dict.dz")).read_bytes())
    every = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, size.context + 1, size.context + 1)
    held_out = torch.arange(len(every)) % 100 == 0
    stride = 1 if size == SIZES["full"] else int(held_out.sum()) // 1000
    return every[~held_out], every[held_out][::stride]


def batches(samples, batch, steps, seed):
    """Returns the indices of each step's samples, which are shuffled anew for each epoch."""
    generator = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(samples, generator=generator) for _ in range(steps * batch // samples + 1)]
    return torch.cat(epochs)[: steps * batch].view(steps, batch)


def rate_factor(step, steps):
    return min((step + 1) / WARM_UP, 1, (steps - step) / (DECAY * steps))


def attend(mixed):
    """Returns causal attention over queries, keys and values that lie side by side in the last dimension."""
    parts = mixed.unflatten(-1, (3, -1, HEAD)).unbind(2)
    heads = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), is_causal=True)
    return heads.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm = nn.LayerNorm(width, bias=False)
        self.mix = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.second_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        x = x + self.out(attend(self.mix(self.first_norm(x))))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    """Takes rows of bytes, and returns the mean loss of predicting each byte from those before it."""

    def __init__(self, size, seed):
        super().__init__()
        self.bytes = nn.Embedding(BYTES, size.width)
        self.places = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width, bias=False)
        generator = torch.Generator().manual_seed(seed)
        for tensor in self.parameters():
            if tensor.dim() == 2:
                nn.init.normal_(tensor, std=0.02, generator=generator)

    def forward(self, rows):
        rows = rows.long()
        with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda, cache_enabled=False):
            x = self.blocks(self.bytes(rows[:, :-1]) + self.places.weight)
            logits = F.linear(self.norm(x), self.bytes.weight)
            return F.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())
