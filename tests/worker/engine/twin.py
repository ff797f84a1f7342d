"""The PyTorch oracle: built from the same layer dicts as the engine, with none of its arithmetic."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from tests.worker.engine.rig import dropout_mask


class Twin(nn.Module):
    """`model` is a job's `model` section, and `initial` maps tensor names to arrays.

    Inputs may be arrays or tensors, and `.double()` gives a float64 reference. As in the engine,
    each `loss` call in training mode is one pass: batch norm sees the samples of that call.
    """

    def __init__(self, model, input_shape, initial, seed):
        super().__init__()
        self.seed = seed
        self.loss_name = model.get("loss")
        self.sample_shape = (1, *input_shape) if len(input_shape) == 2 else tuple(input_shape)
        self.wiring = []
        counts, previous = Counter(), "data"
        values = {"data": torch.zeros(1, *self.sample_shape)}
        for layer in model["layers"]:
            counts[layer["type"]] += 1
            name = layer.get("name", f"{layer['type']}{counts[layer['type']]}")
            sources = layer.get("inputs", previous)
            sources = [sources] if isinstance(sources, str) else sources
            module = _module(layer, values[sources[0]].shape[1:])
            if module is not None:
                self.add_module(name, module.eval())
            self.wiring.append((name, layer, sources))
            with torch.no_grad():
                values[name] = self._run(name, layer, [values[source] for source in sources], None)
            previous = name
        assert list(self.state_dict()) == list(initial)
        with torch.no_grad():
            for name, tensor in self.state_dict().items():
                assert tensor.shape == initial[name].shape, name
                tensor.copy_(torch.tensor(initial[name]))
        self.train()

    def forward(self, x, step=0, first=0):
        value = self._tensor(x).reshape(-1, *self.sample_shape)
        values = {"data": value}
        position = (step, first) if self.training else None
        for name, layer, sources in self.wiring:
            value = values[name] = self._run(name, layer, [values[source] for source in sources], position)
        return value

    def loss(self, x, y, step, first=0):
        """The mean loss of the samples, the first of which has place `first` in the global batch."""
        output = self(x, step, first)
        if self.loss_name == "mse":
            return F.mse_loss(output, self._tensor(y).reshape(output.shape))
        return F.cross_entropy(output.flatten(1), torch.as_tensor(y))

    def _tensor(self, array):
        return torch.as_tensor(array).to(next(self.parameters()).dtype)

    def _run(self, name, layer, inputs, position):
        x = inputs[0]
        match layer["type"]:
            case "add":
                return sum(inputs)
            case "concat":
                return torch.cat(inputs, dim=1)
            case "dense":
                return self.get_submodule(name)(x.flatten(1))
            case "dropout" if position is None:
                return x
            case "dropout":
                (step, first), rate = position, layer.get("rate", 0.5)
                mask = dropout_mask(self.seed, step, name, first, tuple(x.shape), rate)
                return x * torch.from_numpy(mask) / (1 - rate)
            case "batch_norm" if x[:, 0].numel() == 1:
                norm = self.get_submodule(name)
                return F.batch_norm(
                    x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
                )
        return self.get_submodule(name)(x)


def _module(layer, shape):
    get = layer.get
    match layer["type"]:
        case "dense":
            return nn.Linear(shape.numel(), layer["units"], bias=get("bias", True))
        case "conv":
            window = layer["kernel"], get("stride", 1), get("padding", 0)
            return nn.Conv2d(
                shape[0], layer["filters"], *window, groups=get("groups", 1), bias=get("bias", True)
            )
        case "pool":
            pool = nn.MaxPool2d if get("mode", "max") == "max" else nn.AvgPool2d
            kernel = tuple(shape[1:]) if get("global") else layer["kernel"]
            return pool(kernel, get("stride"), get("padding", 0), ceil_mode=get("ceil", False))
        case "lrn":
            return nn.LocalResponseNorm(get("size", 5), get("alpha", 1e-4), get("beta", 0.75), get("k", 1.0))
        case "batch_norm":
            kind = nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d
            norm = kind(shape[0], get("eps", 1e-5), get("momentum", 0.1))
            norm.num_batches_tracked = None
            if not get("bias", True):
                norm.bias = None
            return norm
        case "relu" | "sigmoid" | "tanh":
            return {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}[layer["type"]]()
        case "add" | "concat" | "dropout":
            return None
    raise ValueError(f"the twin has no layer {layer['type']!r}")
