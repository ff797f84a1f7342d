"""A worker's own part of a step, which is the same under every system: real, or a sleep in its place."""

import copy
import os
import time
from pathlib import Path

import torch

from benchmarks.slow_links import task

STEP_SECONDS = 0.1
STRIPES = 8
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
"""Counting does not start CUDA, so the peers may still fork."""


class _Given(torch.autograd.Function):
    """Hands gradients that are already known to autograd, so that every system's hooks see them."""

    @staticmethod
    def forward(context, loss, gradients, *parameters):
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context, factor):
        if factor.is_cuda or factor != 1:
            return None, None, *torch._foreach_mul(context.gradients, factor)
        return None, None, *(gradient.detach() for gradient in context.gradients)


class Replayed(task.GPT):
    """The GPT, whose forward and backward passes are one CUDA graph for each of the given numbers of rows.

    The graphs run on a twin, so that a system is free to move the model's own tensors.
    """

    def capture(self, samples):
        twin, stream, graphs = copy.deepcopy(self), torch.cuda.Stream(), {}
        tensors = list(twin.parameters())
        for rows in samples:
            graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.autograd.grad(task.GPT.forward(twin, rows), tensors)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                loss = task.GPT.forward(twin, rows)
                graphs[len(rows)] = graph, rows, loss.detach(), torch.autograd.grad(loss, tensors)
        self.twin_tensors, self.graphs = tensors, graphs

    def forward(self, rows):
        if not (rows.is_cuda and torch.is_grad_enabled() and len(rows) in self.graphs):
            return super().forward(rows)
        graph, own_rows, loss, gradients = self.graphs[len(rows)]
        parameters = list(self.parameters())
        with torch.no_grad():
            torch._foreach_copy_(self.twin_tensors, parameters)
        own_rows.copy_(rows)
        graph.replay()
        return _Given.apply(loss, gradients, *parameters)


class Learning:
    """Trains the GPT, on the GPU if there is one. `shares` are the numbers of rows that a pass may have."""

    clip = task.CLIP

    def __init__(self, size, seed, steps, shares):
        self.train, self.held_out = (rows.to(DEVICE) for rows in task.rows(size))
        self.batches = task.batches(len(self.train), size.batch, steps, seed)
        self.model, self.tester = Replayed(size, seed).to(DEVICE), task.GPT(size, seed).to(DEVICE)
        if DEVICE == "cuda":
            self.model.capture([self.train[:share].clone() for share in shares])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), size.rate, fused=True, **task.ADAMW)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda s: task.rate_factor(s, steps)
        )

    def rows(self, indices):
        return self.train[indices.to(self.train.device, non_blocking=True)]

    @torch.no_grad()
    def test(self, weights):
        """Returns the held-out loss of a model that has these weights, by name."""
        self.tester.load_state_dict(weights)
        return self.tester(self.held_out).item()

    def note(self, step, version=0):
        """Does nothing: the times of a run beside others on one GPU mean nothing."""


class Asleep(task.GPT):
    """Has the GPT's tensors. A pass sleeps in proportion to its rows, and gives fixed random gradients.

    The tensors are on the GPU if there is one, as those of a step of 100 ms would be. The optimiser is a part
    of a step's compute, so a pass sleeps less by the CPU time that it last took.
    """

    def __init__(self, size, seed):
        super().__init__(size, seed)
        self.to(DEVICE)
        self.row_seconds, self.slept = STEP_SECONDS * task.WORKERS / size.batch, 0.0
        self.tensors, self.optimizer = list(self.parameters()), Stripes(self.parameters())
        self.gradients = [torch.randn_like(tensor) for tensor in self.tensors]

    def forward(self, rows):
        time.sleep(max(self.row_seconds * len(rows) - self.optimizer.seconds, 0))
        self.slept += self.row_seconds * len(rows)
        return _Given.apply(torch.ones((), device=DEVICE), self.gradients, *self.tensors)


class Stripes(torch.optim.Optimizer):
    """SGD on one stripe of each tensor in turn. All hosts share a few cores, which AdamW would swamp."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-4})
        self.seconds = 0.0

    @torch.no_grad()
    def step(self, closure=None):
        began = time.thread_time()
        for group in self.param_groups:
            for tensor in group["params"]:
                turn = int(self.state[tensor].setdefault("step", torch.zeros(())).add_(1)) % STRIPES
                stripe, gradient = (whole.view(STRIPES, -1)[turn] for whole in (tensor, tensor.grad))
                stripe.sub_(gradient, alpha=group["lr"])
        self.seconds = time.thread_time() - began


class Sleeping:
    """Stands in for `Learning`, and notes when each pass ended in a file of its own in `folder`."""

    clip = scheduler = None

    def __init__(self, size, steps, folder, name):
        self.model = Asleep(size, 0)
        self.optimizer = self.model.optimizer
        self.batches = torch.arange(steps * size.batch).view(steps, -1)
        self.train = range(self.batches.numel())
        Path(folder, f"{name}.device").write_text(DEVICE)
        self.times = Path(folder, f"{name}-{os.getpid()}.times").open("w", buffering=1)  # noqa: SIM115

    def rows(self, indices):
        return indices

    def note(self, step, version=0):
        """`version` changes when one of pscluster's rounds ends."""
        clocks = self.model.slept, time.process_time(), time.thread_time()
        print(time.time(), step, version, *clocks, file=self.times)
