"""The trial's tasks. Every tensor has a first dimension for the workers, so that one pass serves them all."""

import gzip

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import mnist
from benchmarks.slow_links import task


class Language:
    clip = task.CLIP

    def __init__(self, size):
        self.size = task.SIZES[size]
        self.batch, self.rate = self.size.batch, self.size.rate
        self.train, self.held_out = task.rows(self.size)

    def initial(self, seed):
        return list(task.GPT(self.size, seed).parameters())

    def optimizer(self, weights):
        rate = torch.tensor(self.rate, device=weights.device)
        return torch.optim.AdamW([weights], rate, fused=True, capturable=weights.is_cuda, **task.ADAMW)

    def rate_factor(self, step, steps):
        return task.rate_factor(step, steps)

    def predict(self, tensors, rows):
        """Returns the logits and their targets. A norm's gain is folded into the matrix after it."""

        def normed(x, gain, matrix):
            return F.layer_norm(x, x.shape[-1:]) @ (matrix * gain[:, None]).mT

        table, places, *blocks, last_gain = tensors
        workers, context = len(rows), self.size.context
        every_byte = torch.arange(task.BYTES, device=rows.device).to(rows.dtype)
        x = (rows[..., :-1, None] == every_byte).to(table.dtype).flatten(1, 2) @ table
        x = (x.unflatten(1, (-1, context)) + places[:, None]).flatten(1, 2)
        for first in range(0, len(blocks), 6):
            first_gain, mix, out, second_gain, up, down = blocks[first : first + 6]
            heads = task.attend(normed(x, first_gain, mix).view(-1, context, mix.shape[1]))
            x = x + heads.reshape(workers, -1, self.size.width) @ out.mT
            x = x + F.gelu(normed(x, second_gain, up)) @ down.mT
        return normed(x, last_gain, table), rows[..., 1:].flatten(1).long()


class Images:
    """MNIST at a constant rate. A row is an image's bytes and then its label."""

    batch, clip = 128, None

    def __init__(self, net, rule):
        self.net, self.rule, self.rate = net, rule, {"sgd": 0.05, "adam": 1e-3}[rule]
        self.train, self.held_out = self.read("train"), self.read("t10k")

    @staticmethod
    def read(part):
        files = ((mnist.DATA / f"{part}-{n}-ubyte.gz") for n in ("images-idx3", "labels-idx1"))
        x, y = (
            torch.frombuffer(bytearray(gzip.decompress(f.read_bytes())), dtype=torch.uint8) for f in files
        )
        return torch.cat([x[16:].view(-1, 784), y[8:, None]], 1)

    def initial(self, seed):
        torch.manual_seed(seed)
        if self.net == "mlp":
            layers = [nn.Linear(784, 256), nn.Linear(256, 10)]
        else:
            layers = [nn.Conv2d(1, 16, 5), nn.Conv2d(16, 32, 5), nn.Linear(512, 64), nn.Linear(64, 10)]
        return list(nn.Sequential(*layers).parameters())

    def optimizer(self, weights):
        if self.rule == "sgd":
            return torch.optim.SGD([weights], torch.tensor(self.rate), momentum=0.9, fused=True)
        return torch.optim.Adam([weights], torch.tensor(self.rate), fused=True)

    def rate_factor(self, step, steps):
        return 1

    def predict(self, tensors, rows):
        x, workers = rows[..., :-1] / 255, len(rows)
        *filters, hidden, hidden_bias, out, out_bias = tensors
        if filters:
            x = x.transpose(0, 1).unflatten(2, (28, 28))
            for weight, bias in zip(filters[::2], filters[1::2], strict=True):
                x = F.conv2d(x, weight.flatten(0, 1), bias.flatten(), stride=2, groups=workers).relu()
            x = x.reshape(len(x), workers, -1).transpose(0, 1)
        x = (x @ hidden.mT + hidden_bias[:, None]).relu()
        return x @ out.mT + out_bias[:, None], rows[..., -1].long()


def named(name):
    """Returns the task for a size of the GPT, or for a net and an optimiser such as `conv-sgd`."""
    return Language(name) if name in task.SIZES else Images(*name.split("-"))
