"""What codecs leave of their input. Each takes and returns rows of 512 values.

| Name | Bits a value | |
|---|---|---|
| `int8`, `int4` | 8.06, 4.25 | Even steps up to the largest magnitude among 512 or 64 values |
| `twobit` | 2.125 | A sign, and one of two mean magnitudes |
| `onebit` | 1.125 | One of two means |
| `top16`, `top32`, `top64` | 0.31, 0.5, 0.81 | The signs of the largest, their Elias-Fano places, one mean |
"""

from functools import partial

import torch

RUN = 512


def even(runs, levels, block):
    blocks = runs.reshape(-1, block)
    step = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / levels
    return ((blocks / step).round() * step).view_as(runs)


def two_means(runs, upper):
    count, above = upper.sum(1, keepdim=True), (runs * upper).sum(1, keepdim=True)
    below = runs.sum(1, keepdim=True) - above
    return torch.where(upper, above / count, below / (RUN - count))


def twobit(runs):
    sizes = runs.abs()
    return two_means(sizes, sizes > sizes.square().mean(1, keepdim=True).sqrt()).copysign(runs)


def top(runs, count):
    sizes, places = runs.abs().topk(count, sorted=False)
    sent = sizes.mean(1, keepdim=True).copysign(runs.gather(1, places))
    return torch.zeros_like(runs).scatter_(1, places, sent)


CODECS = {
    "none": torch.clone,
    "int8": partial(even, levels=127, block=RUN),
    "int4": partial(even, levels=7, block=64),
    "twobit": twobit,
    "onebit": lambda runs: two_means(runs, runs >= 0),
    **{f"top{count}": partial(top, count=count) for count in (16, 32, 64, 128)},
}
