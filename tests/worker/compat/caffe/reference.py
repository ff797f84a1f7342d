"""Caffe's solver in float64, written from its formulas. PyTorch only supplies the gradients."""

import math
import re

import torch


def settings_of(text):
    pairs = re.findall(r'(\w+): "?([^\s"]+)', text)
    found = {key: float(value) if re.match(r"[-.\d]", value) else value for key, value in pairs}
    usual = {
        "type": "SGD",
        "momentum": 0,
        "momentum2": 0.999,
        "rms_decay": 0.99,
        "delta": 1e-8,
        "iter_size": 1,
    }
    usual |= {"weight_decay": 0, "regularization_type": "L2", "clip_gradients": -1}
    return usual | found | {"stepvalue": [int(value) for key, value in pairs if key == "stepvalue"]}


def rate(s, t):
    factors = {
        "fixed": lambda: 1,
        "step": lambda: s["gamma"] ** (t // s["stepsize"]),
        "multistep": lambda: s["gamma"] ** sum(value <= t for value in s["stepvalue"]),
        "exp": lambda: s["gamma"] ** t,
        "inv": lambda: (1 + s["gamma"] * t) ** -s["power"],
        "poly": lambda: (1 - t / s["max_iter"]) ** s["power"],
        "sigmoid": lambda: 1 / (1 + math.exp(-s["gamma"] * (t - s["stepsize"]))),
    }
    return s["base_lr"] * factors[s["lr_policy"]]()


def change(s, t, lr, g, h, u):
    """What is taken off the weight, and the two states."""
    mu, e = s["momentum"], s["delta"]
    match s["type"]:
        case "SGD":
            return mu * h + lr * g, mu * h + lr * g, u
        case "Nesterov":
            return (1 + mu) * (mu * h + lr * g) - mu * h, mu * h + lr * g, u
        case "AdaGrad":
            return lr * g / ((h + g * g).sqrt() + e), h + g * g, u
        case "RMSProp":
            h = s["rms_decay"] * h + (1 - s["rms_decay"]) * g * g
            return lr * g / (h.sqrt() + e), h, u
        case "AdaDelta":
            h = mu * h + (1 - mu) * g * g
            step = g * ((u + e) / (h + e)).sqrt()
            return lr * step, h, mu * u + (1 - mu) * step * step
    b2 = s["momentum2"]
    h, u = mu * h + (1 - mu) * g, b2 * u + (1 - b2) * g * g
    return lr * math.sqrt(1 - b2 ** (t + 1)) / (1 - mu ** (t + 1)) * h / (u.sqrt() + e), h, u


def solve(solver, initial, objective, multipliers=None, solvers=1):
    """`objective(weights, number)` is that of one batch. Returns the weights, and each iteration's loss."""
    s, losses, multipliers = settings_of(solver), [], multipliers or {}
    weights = {name: torch.tensor(value, dtype=torch.float64) for name, value in initial.items()}
    learned = [name for name in weights if multipliers.get(name, (1, 1))[0]]
    state = {name: [torch.zeros_like(weights[name])] * 2 for name in learned}
    size, batches = int(s["iter_size"]), int(s["iter_size"]) * solvers
    for t in range(int(s["max_iter"])):
        own = {name: value.clone().requires_grad_() for name, value in weights.items()}
        total = sum(objective(own, t * batches + number) for number in range(batches)) / solvers
        sums = torch.autograd.grad(total, [own[name] for name in learned], materialize_grads=True)
        norm = math.sqrt(sum((g * g).sum() for g in sums))
        factor = s["clip_gradients"] / norm if 0 <= s["clip_gradients"] < norm else 1
        for name, g in zip(learned, sums, strict=True):
            w, (lr_mult, decay_mult) = weights[name], multipliers.get(name, (1, 1))
            g = g * factor / size + s["weight_decay"] * decay_mult * (
                w.sign() if s["regularization_type"] == "L1" else w
            )
            step, *state[name] = change(s, t, rate(s, t) * lr_mult, g, *state[name])
            weights[name] = w - step
        losses.append(total.item() / size)
    return {name: value.numpy() for name, value in weights.items()}, losses
