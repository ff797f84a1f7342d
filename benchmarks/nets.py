"""The nets of the `step` benchmark: Caffe's LeNet, cifar10_quick and AlexNet, and a character GRU."""

from typing import NamedTuple

SGD = {"lr": 0.001, "momentum": 0.9, "weight_decay": 0.0005}
CHARACTERS, UNITS = 65, 512


class Case(NamedTuple):
    layers: list
    shape: tuple
    classes: int
    batch: int


def conv(filters, kernel, **keys):
    return {"type": "conv", "filters": filters, "kernel": kernel, **keys}


def pool(kernel, mode="max"):
    return {"type": "pool", "mode": mode, "kernel": kernel, "stride": 2, "ceil": True}


def dense(units):
    return {"type": "dense", "units": units}


RELU, LRN, DROPOUT = {"type": "relu"}, {"type": "lrn"}, {"type": "dropout"}

NETS = {
    "lenet": Case(
        [conv(20, 5), pool(2), conv(50, 5), pool(2), dense(500), RELU, dense(10)], (1, 28, 28), 10, 64
    ),
    "cifar10_quick": Case(
        [
            *(conv(32, 5, padding=2), pool(3), RELU),
            *(conv(32, 5, padding=2), RELU, pool(3, "avg")),
            *(conv(64, 5, padding=2), RELU, pool(3, "avg")),
            *(dense(64), dense(10)),
        ],
        (3, 32, 32),
        10,
        100,
    ),
    "alexnet": Case(
        [
            *(conv(96, 11, stride=4), RELU, LRN, pool(3)),
            *(conv(256, 5, padding=2, groups=2), RELU, LRN, pool(3)),
            *(conv(384, 3, padding=1), RELU, conv(384, 3, padding=1, groups=2), RELU),
            *(conv(256, 3, padding=1, groups=2), RELU, pool(3)),
            *(dense(4096), RELU, DROPOUT, dense(4096), RELU, DROPOUT, dense(1000)),
        ],
        (3, 227, 227),
        1000,
        256,
    ),
    "gru": Case(
        [{"type": "one_hot", "vocabulary": CHARACTERS}, {"type": "gru", "units": UNITS}, dense(CHARACTERS)],
        (50,),
        CHARACTERS,
        32,
    ),
}
