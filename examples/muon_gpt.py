"""Trains a small GPT on the bytes of text files, with Muon and AdamW. It needs `datasets` and PyTorch 2.9.

The files are streamed, so they may be larger than memory.

Alone:        python examples/muon_gpt.py input.txt
On a cluster: ps-launch examples/muon_gpt.py --set cluster.workers=2 -- /path/to/input.txt
"""

import argparse

import torch
from datasets import load_dataset
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import pscluster.torch as ps

parser = argparse.ArgumentParser()
parser.add_argument("files", nargs="+")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch", type=int, default=32, help="the sequences of all workers together")
parser.add_argument("--context", type=int, default=128, help="the bytes in a sequence")
parser.add_argument("--width", type=int, default=128, help="a multiple of 32, which is a head's width")
parser.add_argument("--layers", type=int, default=4)
options = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, context, width, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.places.weight[: ids.shape[1]])))


def pack(lines):
    """Joins a run of lines, and cuts it into sequences that have one more byte for the last target."""
    data, size = "\n".join(lines["text"]).encode(), options.context + 1
    return {"ids": [list(data[start : start + size]) for start in range(0, len(data) - size + 1, size)]}


def warm_up_hold_decay(step):
    return min((step + 1) / (0.05 * options.steps), 1, (options.steps - step) / (0.4 * options.steps))


# Every worker reads the whole stream and keeps its part of each batch, so the shuffle has a fixed seed.
stream = load_dataset("text", data_files=options.files, split="train", streaming=True)
stream = stream.map(pack, batched=True, remove_columns="text").shuffle(seed=0, buffer_size=1000)
loader = DataLoader(stream.repeat(None).with_format("torch"), options.batch)

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = GPT(options.context, options.width, options.layers).to(device)
matrices = {name: p for name, p in model.named_parameters() if name.startswith("blocks.") and p.ndim == 2}
others = [p for name, p in model.named_parameters() if name not in matrices]
optimizers = [
    torch.optim.Muon(matrices.values(), lr=0.02, weight_decay=0.01),
    torch.optim.AdamW(others, lr=3e-3, betas=(0.9, 0.95), weight_decay=0),
]
schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_hold_decay) for optimizer in optimizers]

job = ps.join(model, optimizers, scheduler=schedulers, clip_norm=1.0)
for batch in job.batches(loader, steps=options.steps):
    ids = batch["ids"].to(device)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    job.step(loss=loss)

if job.is_chief:
    ids = torch.tensor([list(b"\n")], device=device)
    with torch.no_grad():
        for _ in range(200):
            odds = model(ids[:, -options.context :])[:, -1].softmax(1)
            ids = torch.cat([ids, odds.multinomial(1)], 1)
    print(bytes(ids[0].tolist()).decode(errors="replace"))
