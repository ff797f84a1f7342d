"""One of the benchmark's nets in PyTorch at its best: channels last, fused SGD, and one CUDA graph."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.nets import SGD


class ShiftedLrn(nn.Module):
    """LocalResponseNorm(5) as shifted sums, which keep channels last and which torch.compile can fuse."""

    def forward(self, x):
        squares = F.pad(x * x, (0, 0, 0, 0, 2, 2))
        return x * (1 + 1e-4 / 5 * sum(squares[:, at : at + x.shape[1]] for at in range(5))) ** -0.75


class Characters(nn.Module):
    def __init__(self, characters, units):
        super().__init__()
        self.gru, self.out = nn.GRU(characters, units, batch_first=True), nn.Linear(units, characters)
        self.register_buffer("eye", torch.eye(characters))

    def forward(self, x):
        return self.out(self.gru(self.eye[x])[0]).flatten(0, 1)


def module(layer, shifted):
    get = layer.get
    match layer["type"]:
        case "conv":
            window = layer["kernel"], get("stride", 1), get("padding", 0)
            return nn.LazyConv2d(layer["filters"], *window, groups=get("groups", 1))
        case "pool":
            kind = nn.MaxPool2d if layer["mode"] == "max" else nn.AvgPool2d
            return kind(layer["kernel"], layer["stride"], ceil_mode=True)
        case "dense":
            return nn.Sequential(nn.Flatten(), nn.LazyLinear(layer["units"]))
        case "lrn":
            return ShiftedLrn() if shifted else nn.LocalResponseNorm(5)
    return {"relu": nn.ReLU, "dropout": nn.Dropout}[layer["type"]]()


def make_step(case, device, precision, variant):
    """Returns what takes one step, what waits for it, and what gives the peak of GPU memory."""
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    if len(case.shape) == 1:
        net = Characters(case.classes, case.layers[1]["units"]).to(device)
        x = torch.randint(case.classes, (case.batch, *case.shape), device=device)
    else:
        net = nn.Sequential(*(module(layer, "shifted" in variant) for layer in case.layers))
        net(torch.zeros(1, *case.shape))
        net = net.to(device, memory_format=torch.channels_last)
        x = torch.randn(case.batch, *case.shape).to(device, memory_format=torch.channels_last)
    y = torch.randint(case.classes, (x.numel() if len(case.shape) == 1 else case.batch,), device=device)
    optimizer = torch.optim.SGD(net.parameters(), fused=True, **SGD)

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
            return F.cross_entropy(net(x), y)

    loss = torch.compile(loss) if "compiled" in variant else loss

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    if device == "cpu":
        return step, lambda: None, lambda: 0
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):
            step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # What cuDNN's trials took does not count.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    graph.keeps = step
    return graph.replay, torch.cuda.synchronize, torch.cuda.max_memory_allocated
