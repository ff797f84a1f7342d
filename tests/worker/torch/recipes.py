"""One model with every awkward kind of tensor, and several ways to train it. Nothing here uses pscluster."""

import math
from dataclasses import dataclass, field

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

WORDS, WIDTH, LENGTH = 40, 32, 6
UNFREEZE_STEP, DECAY_STEP = 7, 12
LARGEST_SCALE = 2.0**10


class Net(nn.Module):
    """Smooth, so that rounding does not grow. `up.weight` is large enough for ZeroMQ to lend it."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.3)
        self.conv = nn.Conv2d(WIDTH, WIDTH, (3, 2), padding=(1, 0)).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(WIDTH, 2048).requires_grad_(False)
        self.late = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.up, self.down = nn.Linear(WIDTH, 640), nn.Linear(640, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(3, 3)
        self.rare = nn.Parameter(torch.randn(WIDTH) / 4)
        self.gain, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0, 3))
        self.narrow = nn.Parameter(torch.randn(WIDTH).bfloat16(), requires_grad=False)
        # Its output is not used: batch norm in training follows the split, but its running mean does not.
        self.watch = nn.BatchNorm1d(WIDTH)
        self.register_buffer("position", torch.randn(LENGTH, WIDTH) / 3)
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -math.inf).triu(1))
        self.register_buffer("flags", torch.rand(5) < 0.5)
        self.register_buffer("large", torch.randint(2**60, 2**62, (3,)))

    def forward(self, tokens, rare):
        x = self.embed(tokens) + self.position + self.narrow.float() / 4
        x = self.mask.softmax(-1) @ x
        if rare.any():
            x = x + rare[:, None, None] * self.rare
        self.watch(x.detach().float().transpose(1, 2))
        image = x.transpose(1, 2)[..., None]
        x = x + self.conv(torch.cat([image, image.tanh()], 3))[..., 0].transpose(1, 2).tanh()
        x = x + self.late(x).tanh() + self.frozen(x)[..., :WIDTH].tanh()
        return self.head(x + self.down(self.up(x).tanh())) * self.gain


def dataset(samples):
    """Targets have from none to all of their tokens. One sample in 29 uses `Net.rare`."""
    random = torch.Generator().manual_seed(1)
    tokens, targets = torch.randint(WORDS, (2, samples, LENGTH), generator=random)
    lengths = (torch.arange(samples) * 5 + 3) % (LENGTH + 1)
    return torch.utils.data.TensorDataset(tokens, targets, lengths, (torch.arange(samples) % 29 == 1).float())


def _warm_then_steps(o):
    parts = [schedulers.LinearLR(o, 0.3, total_iters=5), schedulers.MultiStepLR(o, [12, 20, 38], 0.7)]
    return schedulers.SequentialLR(o, parts, [5])


@dataclass(frozen=True)
class Recipe:
    optimizer: type
    options: dict
    scheduler: object = None
    samples: int = 101
    data: dict = field(default_factory=lambda: {"batch": 32, "epochs": 12})
    clip_norm: float | None = None
    tokens: bool = False
    overlap: bool | None = None
    scaler: bool = False
    autocast: bool = False
    compiled: str = ""
    poisoned: int | None = None
    """A step in which one worker's loss is NaN."""
    tolerance: float = 1e-5

    @property
    def steps_per_epoch(self):
        return (math.floor if self.data.get("drop_last") else math.ceil)(self.samples / self.data["batch"])

    @property
    def steps(self):
        return self.data.get("steps") or self.data["epochs"] * self.steps_per_epoch


RECIPES = {
    "sgd": Recipe(
        optim.SGD,
        {"lr": 0.02, "momentum": 0.9, "nesterov": True, "weight_decay": 0.02},
        _warm_then_steps,
        data={"batch": 33, "epochs": 12, "micro_batch": 4, "num_workers": 1},
        clip_norm=1.0,
        tokens=True,
        overlap=True,
        poisoned=15,
    ),
    "adamw": Recipe(
        optim.AdamW,
        # At the default eps, one weight's first gradient is near zero, and its update follows the rounding.
        {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6},
        lambda o: schedulers.OneCycleLR(o, 2e-3, total_steps=81),
        data={"batch": 32, "steps": 80},
        clip_norm=1.0,
        tokens=True,
        scaler=True,
    ),
    "adam": Recipe(
        optim.Adam,
        {"lr": 1e-3, "amsgrad": True, "weight_decay": 0.01},
        lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step / 10)),
        data={"batch": 32, "epochs": 16, "drop_last": True},
        overlap=True,
        scaler=True,
    ),
    "adagrad": Recipe(
        optim.Adagrad,
        {"lr": 0.01, "lr_decay": 0.01, "initial_accumulator_value": 0.1},
        lambda o: schedulers.CosineAnnealingWarmRestarts(o, 7, 2),
        compiled="eager",
        poisoned=3,
    ),
    "rmsprop": Recipe(
        optim.RMSprop,
        {"lr": 3e-4, "momentum": 0.5, "centered": True, "eps": 1e-4},
        lambda o: schedulers.CyclicLR(o, 1e-4, 4e-4, 5, mode="triangular2"),
        data={"batch": 32, "epochs": 12, "micro_batch": 5, "shuffle": False},
    ),
    "adadelta": Recipe(optim.Adadelta, {"lr": 0.3}, samples=3, data={"batch": 8, "steps": 48}),
    "bf16": Recipe(
        optim.SGD,
        {"lr": 0.02, "momentum": 0.5, "dampening": 0.2},
        lambda o: schedulers.CosineAnnealingLR(o, 48),
        autocast=True,
        tolerance=2e-3,
    ),
    "inductor": Recipe(optim.SGD, {"lr": 0.02}, compiled="inductor", overlap=True),
}


class Training:
    """What a plain script and a pscluster script have in common."""

    def __init__(self, recipe, device, seed=0):
        torch.backends.cudnn.allow_tf32 = False
        torch.manual_seed(seed)
        self.recipe, self.device, self.data = recipe, device, dataset(recipe.samples)
        self.net = Net().to(device)
        trained = [p for p in self.net.parameters() if p is not self.net.narrow]
        groups = [
            {"params": [p for p in trained if p.dim() > 1]},
            {
                "params": [p for p in trained if p.dim() < 2],
                "weight_decay": 0,
                "lr": recipe.options["lr"] / 2,
            },
        ]
        self.optimizer = recipe.optimizer(groups, **recipe.options)
        self.scheduler = recipe.scheduler(self.optimizer) if recipe.scheduler else None
        first_scale = 2.0**45 if recipe.optimizer is optim.AdamW else LARGEST_SCALE
        self.scaler = torch.amp.GradScaler(device, first_scale, growth_interval=9, enabled=recipe.scaler)

    def begin_step(self, step):
        """Changes that are made once, so that a worker which joins later has to be told of them."""
        if step == UNFREEZE_STEP:
            self.net.late.requires_grad_(True)
        if step == DECAY_STEP:
            group = self.optimizer.param_groups[0]
            group["weight_decay"] = group["weight_decay"] * 2 + 0.01

    def loss(self, model, batch, step, faulty):
        """The mean loss, and what it is the mean over. Overflows and NaN strike only if `faulty`."""
        tokens, targets, lengths, rare = (tensor.to(self.device) for tensor in batch)
        if self.recipe.tokens:
            targets = targets.masked_fill(torch.arange(LENGTH, device=self.device) >= lengths[:, None], -100)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.recipe.autocast):
            loss = F.cross_entropy(model(tokens, rare).flatten(0, 1), targets.flatten())
        if faulty and (step == self.recipe.poisoned or self.scaler.get_scale() > LARGEST_SCALE):
            loss = loss * math.inf
        return loss, int(lengths.sum()) if self.recipe.tokens else len(tokens)
