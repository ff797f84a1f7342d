"""Local mode in one PyTorch process, with each outer rule as its paper writes it."""

import torch


class Outer:
    def __init__(self, name, workers, start):
        self.name, self.workers = name, workers
        self.model = self.start = start
        self.velocity = torch.zeros_like(start)

    def merge(self, ends, weights):
        """Takes where the workers ended a period, and returns where each begins the next."""
        if self.name == "elastic":
            pulls = [0.9 / self.workers * (end - self.model) for end in ends]
            self.model = self.model + sum(pulls)
            return [end - pull for end, pull in zip(ends, pulls, strict=True)]
        change = sum(w * (self.start - end) for w, end in zip(weights, ends, strict=True)) / sum(weights)
        if self.name == "diloco":
            self.velocity = 0.9 * self.velocity + change
            self.model = self.start = self.start - 0.7 * (change + 0.9 * self.velocity)
        else:
            eta = 0 if self.name == "average" else 1 - 1 / self.workers
            self.velocity = eta * self.velocity + change
            self.model = self.model - self.velocity
            self.start = self.model - eta * self.velocity
        return [self.start] * self.workers


def train_locally(name, nets, make_optimizer, step, batches, period):
    """`step(worker, optimizer, number, indices)` takes one step. The first net ends as the job's model."""

    def flat(net):
        return torch.cat([param.detach().flatten() for param in net.parameters()])

    def put(net, values):
        with torch.no_grad():
            for param, part in zip(
                net.parameters(), values.split([p.numel() for p in net.parameters()]), strict=True
            ):
                param.copy_(part.view(param.shape))

    count, outer = len(nets), Outer(name, len(nets), flat(nets[0]))
    optimizers = [make_optimizer(net) for net in nets]
    for first in range(0, len(batches), period):
        samples = [0] * count
        for worker, optimizer in enumerate(optimizers):
            if name == "block_momentum" and isinstance(optimizer, torch.optim.SGD):
                optimizer.state.clear()
            for number, indices in enumerate(batches[first : first + period], first):
                edges = [-(-len(indices) * k // count) for k in (worker, worker + 1)]
                if len(own := indices[slice(*edges)]):
                    step(worker, optimizer, number, own)
                    samples[worker] += len(own)
        for net, values in zip(nets, outer.merge([flat(net) for net in nets], samples), strict=True):
            put(net, values)
    put(nets[0], outer.model)
