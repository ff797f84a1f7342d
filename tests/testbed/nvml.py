"""A stand-in for NVIDIA's driver behind the real pynvml module, with the errors that nvml.h documents."""

import dataclasses
import functools
import types
from pathlib import Path

import pynvml


@dataclasses.dataclass
class Card:
    uuid: str
    name: str = "RTX 4090"
    gib: int = 24
    capability: tuple[int, int] = (8, 9)
    error: int | None = None
    """What asking for its handle gives."""
    slices: list["Card | None"] | None = None
    """In MIG mode, what lies in each place."""


def _fail(code):
    raise pynvml.NVMLError(code)


def install(cards, init=None, cuda=13, patch=setattr):
    """Makes pynvml show `cards`. `init` is the error with which the library fails to start."""
    slices = {part.uuid: part for card in cards for part in card.slices or () if part}
    missing = functools.partial(_fail, pynvml.NVML_ERROR_NOT_FOUND)
    unsupported = functools.partial(_fail, pynvml.NVML_ERROR_NOT_SUPPORTED)
    functions = {
        "Init": lambda: init and _fail(init),
        "Shutdown": lambda: None,
        "SystemGetCudaDriverVersion_v2": lambda: cuda * 1000 + 20,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda at: _fail(cards[at].error) if cards[at].error else cards[at],
        "DeviceGetHandleByUUID": lambda uuid: slices.get(uuid) or missing(),
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetMemoryInfo": lambda card: types.SimpleNamespace(total=card.gib << 30, free=card.gib << 29),
        "DeviceGetCudaComputeCapability": lambda c: unsupported() if c.uuid in slices else c.capability,
        "DeviceGetMigMode": lambda card: unsupported() if card.slices is None else [1, 1],
        "DeviceGetMaxMigDeviceCount": lambda card: len(card.slices),
        "DeviceGetMigDeviceHandleByIndex": lambda card, at: card.slices[at] or missing(),
    }
    for name, function in functions.items():
        patch(pynvml, f"nvml{name}", function)


def install_in(folder, cards):
    """Shows `cards` to every Python that has `folder` on its PYTHONPATH."""
    (folder / "sitecustomize.py").write_text(f"{Path(__file__).read_text()}\ninstall({cards!r})\n")
