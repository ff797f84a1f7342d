"""Trains several teams of simulated workers at once. On a GPU, all their steps are one CUDA graph."""

from itertools import accumulate

import torch
from torch.nn import functional as F

from benchmarks.slow_links import task
from benchmarks.slow_links.trial.codecs import RUN
from benchmarks.slow_links.trial.outer import Team

SMALLEST = 4096
"""Smaller tensors go exactly."""


class Simulation:
    """Owns the weights and the optimiser of `teams` times `workers` workers, as rows of one matrix."""

    def __init__(self, model, teams, workers, steps, device="cpu"):
        self.model, self.teams, self.workers, self.steps = model, teams, workers, steps
        self.train, self.held_out = model.train.to(device), model.held_out.to(device)
        self.shapes = [tensor.shape for tensor in model.initial(0)]
        self.starts = [0, *accumulate(-(-shape.numel() // RUN) * RUN for shape in self.shapes)]
        self.weights = torch.zeros(teams * workers, self.starts[-1], device=device)
        self.weights.grad = torch.zeros_like(self.weights)
        self.exact = torch.ones(1, self.starts[-1], dtype=torch.bool, device=device)
        for tensor in self.tensors(self.exact):
            tensor.fill_(tensor.numel() < SMALLEST)
        self.rows = self.train[: model.batch].repeat(teams, 1).view(teams, model.batch, -1)
        self.optimizer = model.optimizer(self.weights)
        self.dtype = torch.bfloat16 if self.weights.is_cuda else torch.float32
        self.take_step = self.captured() if self.weights.is_cuda else self.step

    def tensors(self, matrix):
        places = zip(self.starts, self.shapes, strict=False)
        return [matrix[:, start : start + shape.numel()].unflatten(1, shape) for start, shape in places]

    def step(self):
        tensors = [tensor.requires_grad_() for tensor in self.tensors(self.weights.to(self.dtype).detach())]
        logits, targets = self.model.predict(
            tensors, self.rows.view(len(self.weights), -1, self.rows.shape[2])
        )
        loss = -logits.log_softmax(2, torch.float32).gather(2, targets[..., None]).mean(1).sum()
        gradients = self.weights.grad
        for place, gradient in zip(self.tensors(gradients), torch.autograd.grad(loss, tensors), strict=True):
            place.copy_(gradient)
        if self.model.clip:
            norms = gradients.view(len(gradients), -1, RUN).norm(dim=2).norm(dim=1, keepdim=True)
            gradients *= (self.model.clip / (norms + 1e-6)).clamp_max(1)
        self.optimizer.step()

    def captured(self):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
            self.step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        return graph.replay

    def test(self, weights):
        """Returns the held-out loss and accuracy."""
        logits, targets = self.model.predict(self.tensors(weights[None].to(self.dtype)), self.held_out[None])
        accuracy = (logits.argmax(2) == targets).float().mean()
        return torch.stack([F.cross_entropy(logits[0].float(), targets[0]), accuracy])

    def run(self, methods, seed=0, every=100):
        """Returns each method's figures: its anchor's loss along the run, and the model's at the end."""
        self.weights.zero_()
        for place, tensor in zip(self.tensors(self.weights), self.model.initial(seed), strict=True):
            place.copy_(tensor.detach().to(place.device))
        for state in self.optimizer.state[self.weights].values():
            state.zero_()
        own = self.weights.split(self.workers)
        teams = [Team(method, rows, self.exact[0]) for method, rows in zip(methods, own, strict=False)]
        batches = task.batches(len(self.train), self.model.batch, self.steps, seed).to(self.train.device)
        curves = []
        for step, batch in enumerate(batches):
            self.optimizer.param_groups[0]["lr"].fill_(
                self.model.rate * self.model.rate_factor(step, self.steps)
            )
            self.rows.copy_(self.train[batch])
            self.take_step()
            for index, team in enumerate(teams):
                if step + 1 < self.steps:
                    team.after(step + 1)
                if team.method.reset and (step + 1) % team.method.period == 0:
                    self.optimizer.state[self.weights]["momentum_buffer"].split(self.workers)[index].zero_()
            if (step + 1) % every == 0:
                curves.append(torch.stack([self.test(team.anchor) for team in teams]))
        ends = [self.test(team.flushed()).tolist() for team in teams]
        return [
            {
                "loss": loss,
                "accuracy": accuracy,
                "anchor_accuracy": curve[-1][1],
                "curve": [c[0] for c in curve],
            }
            for (loss, accuracy), curve in zip(ends, torch.stack(curves, 1).tolist(), strict=True)
        ]
