"""Local mode in one PyTorch process, with each outer rule as its paper writes it."""

import torch


def flat(net):
    return torch.cat([param.detach().flatten() for param in net.parameters()])


def put(net, values):
    params = list(net.parameters())
    with torch.no_grad():
        for param, part in zip(params, values.split([own.numel() for own in params]), strict=True):
            param.copy_(part.view(param.shape))


def part_of(indices, worker, count):
    return indices[slice(*(-(-len(indices) * k // count) for k in (worker, worker + 1)))]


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
    count, outer = len(nets), Outer(name, len(nets), flat(nets[0]))
    optimizers = [make_optimizer(net) for net in nets]
    for first in range(0, len(batches), period):
        samples = [0] * count
        for worker, optimizer in enumerate(optimizers):
            if name == "block_momentum" and isinstance(optimizer, torch.optim.SGD):
                optimizer.state.clear()
            for number, indices in enumerate(batches[first : first + period], first):
                if len(own := part_of(indices, worker, count)):
                    step(worker, optimizer, number, own)
                    samples[worker] += len(own)
        for net, values in zip(nets, outer.merge([flat(net) for net in nets], samples), strict=True):
            put(net, values)
    put(nets[0], outer.model)


def train_overlapped(nets, make_optimizer, step, batches, period, fragment_of, outer):
    """Overlapped local steps, with every reply on time. All nets end as the job's model.

    `fragment_of` has each value's fragment, and `outer` is the rate and the momentum.
    """
    count, fragments, (rate, momentum) = len(nets), int(fragment_of.max()) + 1, outer
    optimizers, agreed = [make_optimizer(net) for net in nets], flat(nets[0])
    velocity, away, samples = torch.zeros_like(agreed), {}, torch.zeros(fragments, count)
    first = -(-period // fragments)

    def send(fragment, ahead):
        mask = fragment_of == fragment
        changes = [(flat(net) - agreed) * mask for net in nets]
        mean = sum(part * own for part, own in zip(samples[fragment], changes, strict=True))
        mean, samples[fragment] = mean / samples[fragment].sum(), 0
        velocity[mask] = momentum * velocity[mask] + mean[mask]
        away[fragment] = changes, rate * (mean + ahead * velocity * mask)

    def merge(fragment):
        changes, reply = away.pop(fragment)
        agreed.add_(reply)
        for net, own in zip(nets, changes, strict=True):
            put(net, flat(net) + reply - own)

    for number, indices in enumerate(batches):
        for fragment in range(fragments):
            leaves = first + fragment * period // fragments
            returns = max(first + (fragment + 1) * period // fragments, leaves + 1)
            if number >= returns and (number - returns) % period == 0:
                merge(fragment)
            if number >= leaves and (number - leaves) % period == 0:
                send(fragment, momentum)
        for worker, optimizer in enumerate(optimizers):
            own = part_of(indices, worker, count)
            step(worker, optimizer, number, own)
            samples[:, worker] += len(own)
    for fragment in range(fragments):
        if fragment in away:
            merge(fragment)
        send(fragment, 0)
        merge(fragment)
