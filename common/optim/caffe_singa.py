"""The formulas of Caffe's solvers and SINGA's updaters, in the two halves that `rules` describes.

They depart from PyTorch's in three ways. The rate lies inside the momentum. SINGA has epsilon under the
root, and Caffe adds it to a root that no bias correction has touched. SINGA corrects no bias at all.
Weight decay is added beforehand, by `decayed` or `clamped`.
"""

import math
from collections.abc import Mapping
from typing import Any

S = Any
Options = Mapping[str, float]


def decayed(w: S, g: S, mult: S, of_w: S, of_sign: S) -> S:
    return mult * g + (of_w * w + of_sign * w.sign())


def decayed_coefficients(o: Options) -> tuple[float, ...]:
    decay = o["weight_decay"]
    return o["gradient_mult"], *((0, decay) if o["regularization"] == 1 else (decay, 0))


def clamped(w: S, g: S, low: S, high: S, mult: S, decay: S) -> S:
    """SINGA clips the sum of a tied tensor's gradients, and only then takes their mean."""
    return mult * g.maximum(low).minimum(high) + decay * w


def clamped_coefficients(o: Options) -> tuple[float, ...]:
    return o["clip_low"], o["clip_high"], o["gradient_mult"], o["weight_decay"]


def sgd(w: S, g: S, lr: S) -> tuple[S, ...]:
    return (w - lr * g,)


def sgd_coefficients(o: Options, count: int) -> tuple[float, ...]:
    return (o["lr"],)


def momentum(w: S, g: S, old: S, lr: S, keep: S, of_new: S, of_old: S) -> tuple[S, ...]:
    new = keep * old + lr * g
    return w - (of_new * new - of_old * old), new


def momentum_coefficients(o: Options, count: int) -> tuple[float, ...]:
    keep = o["momentum"]
    return o["lr"], keep, *((1 + keep, keep) if o["nesterov"] else (1, 0))


def _epsilon(style: str, o: Options) -> tuple[float, float]:
    """Returns the epsilon that goes under the square root, and the one that is added beside it."""
    return (o["eps"], 0) if style == "singa" else (0, o["eps"])


def rooted(w: S, g: S, v: S, keep: S, take: S, lr: S, under: S, beside: S) -> tuple[S, ...]:
    """Takes a step of AdaGrad or RMSProp, which both divide by the root of accumulated squares."""
    v = keep * v + take * g * g
    return w - lr * g / ((v + under).sqrt() + beside), v


def rooted_coefficients(style: str, o: Options, count: int) -> tuple[float, ...]:
    keep, take = (o["alpha"], 1 - o["alpha"]) if "alpha" in o else (1, 1)
    return keep, take, o["lr"], *_epsilon(style, o)


def adadelta(w: S, g: S, v: S, moved: S, keep: S, take: S, lr: S, eps: S) -> tuple[S, ...]:
    v = keep * v + take * g * g
    delta = g * ((moved + eps) / (v + eps)).sqrt()
    return w - lr * delta, v, keep * moved + take * delta * delta


def adadelta_coefficients(o: Options, count: int) -> tuple[float, ...]:
    return o["rho"], 1 - o["rho"], o["lr"], o["eps"]


def adam(w: S, g: S, m: S, v: S, take1: S, keep2: S, take2: S, lr: S, under: S, beside: S) -> tuple[S, ...]:
    m = m + take1 * (g - m)
    v = keep2 * v + take2 * g * g
    return w - lr * m / ((v + under).sqrt() + beside), m, v


def adam_coefficients(style: str, o: Options, count: int) -> tuple[float, ...]:
    beta1, beta2 = o["beta1"], o["beta2"]
    correction = math.sqrt(1 - beta2**count) / (1 - beta1**count) if style == "caffe" else 1
    return 1 - beta1, beta2, 1 - beta2, o["lr"] * correction, *_epsilon(style, o)


def adamax(w: S, g: S, m: S, top: S, take1: S, keep2: S, lr: S, eps: S) -> tuple[S, ...]:
    m = m + take1 * (g - m)
    top = (keep2 * top).maximum(abs(g)) + eps
    return w - lr * m / top, m, top


def adamax_coefficients(o: Options, count: int) -> tuple[float, ...]:
    return 1 - o["beta1"], o["beta2"], o["lr"], o["eps"]
