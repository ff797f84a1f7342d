"""The GPUs of this host, as NVIDIA's management library shows them. Looking starts no CUDA context.

Every command numbers them in one way: in nvidia-smi's order, within CUDA_VISIBLE_DEVICES if that is set.
CUDA's own numbers play no part, because it puts the fastest card first, skips broken ones, and shows a
process only one MIG slice. Instead, `confine` leaves a process just the GPU that it is to use.
"""

import contextlib
import functools
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from pscluster.common.errors import InputError

VISIBLE = "CUDA_VISIBLE_DEVICES"
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_NO_MORE = ("", "-1", "none", "nodevfiles")
"""These values of CUDA_VISIBLE_DEVICES hide GPUs on purpose. People and Slurm use them."""


class Gpu(msgspec.Struct, frozen=True):
    """A card, or a MIG slice of one."""

    index: int
    """The number by which a job names it. A broken card keeps its number, so there may be gaps."""
    name: str
    memory_bytes: int
    free_bytes: int
    selector: str = ""
    """The value of CUDA_VISIBLE_DEVICES that leaves only this GPU."""
    capability: tuple[int, int] | None = None
    driver_cuda: int | None = None
    """The newest major version of CUDA that the driver runs."""


class _Card(NamedTuple):
    uuid: str
    gpus: list[Gpu]
    """The card itself, or its slices. None of them is numbered yet."""
    fault: str = ""


def find_gpus() -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    """Returns the GPUs that work, and a sentence for each thing that keeps others from being used.

    It also tells CUDA to count in the bus's order, which the GPUs' selectors rely on.
    """
    import pynvml

    visible = os.environ.get(VISIBLE)
    if visible is not None and visible.strip().lower() in _NO_MORE:
        return (), ()
    try:
        pynvml.nvmlInit()
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        try:
            return _number(visible)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return (), ()
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_card():
            return (), ()  # A cluster's nodes often share one image, whether they have GPUs or not.
        cure = "make nvidia-smi work, which after an update of the driver takes a reboot"
        return (), (f"no GPU can be used, because NVIDIA's driver does not answer ({error}); {cure}",)


@functools.cache
def confine(index: int) -> Gpu:
    """Makes that GPU the only one that CUDA shows to this process and its children. Raises InputError.

    A process calls it for one GPU only, and before it starts CUDA.
    """
    gpus, faults = find_gpus()
    for gpu in gpus:
        if gpu.index == index:
            os.environ[VISIBLE] = gpu.selector
            return gpu
    why = "; ".join(faults) or "ps-devices lists those that it has"
    raise InputError(f"there is no GPU {index} on {socket.gethostname()}: {why}")


def _has_card() -> bool:
    return any(vendor.read_text().strip() == _NVIDIA for vendor in PCI_DEVICES.glob("*/vendor"))


def _number(visible: str | None) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    cards, faults = _cards()
    if visible is not None:
        cards, faults = _select(cards, visible)
    gpus: list[Gpu] = []
    index = 0
    for card in cards:
        gpus += [replace(gpu, index=index + offset) for offset, gpu in enumerate(card.gpus)]
        if card.fault:
            faults.append(f"GPU {index} is left out: {card.fault}")
        index += max(1, len(card.gpus))
    return tuple(gpus), tuple(faults)


def _cards() -> tuple[list[_Card], list[str]]:
    """Returns the cards in the bus's order, and a sentence for each that this user may not open.

    Such a card gets no number from CUDA, and Slurm counts on that when it writes CUDA_VISIBLE_DEVICES.
    """
    import pynvml

    cards, forbidden = list[_Card](), list[str]()
    for position in range(pynvml.nvmlDeviceGetCount()):
        try:
            cards.append(_card(pynvml.nvmlDeviceGetHandleByIndex(position)))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                why = f"this user may not open it ({error}); ask for access to its /dev/nvidia* file"
                forbidden.append(f"card {position} on the bus is left out: {why}")
            else:
                cards.append(_Card("", [], f"it does not answer ({error}); see what nvidia-smi says"))
    if not forbidden and all([gpu.selector for gpu in card.gpus] == [card.uuid] for card in cards):
        # Here numbers are as exact as UUIDs, and some libraries that scripts use read only numbers.
        cards = [c._replace(gpus=[replace(c.gpus[0], selector=str(n))]) for n, c in enumerate(cards)]
    return cards, forbidden


def _card(handle: Any) -> _Card:
    import pynvml

    uuid, sliced = pynvml.nvmlDeviceGetUUID(handle), False
    with contextlib.suppress(pynvml.NVMLError):  # Most cards have no MIG.
        sliced = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    if not sliced:
        return _Card(uuid, [_describe(handle, uuid)])
    slices = []
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError):  # The place is empty, or the slice is another job's.
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position)
            slices.append(_describe(part, pynvml.nvmlDeviceGetUUID(part)))
    if not slices:
        return _Card(uuid, [], "it is in MIG mode and has no slice; make one with `nvidia-smi mig`")
    return _Card(uuid, slices)


def _describe(handle: Any, selector: str) -> Gpu:
    import pynvml

    gpu = Gpu(0, pynvml.nvmlDeviceGetName(handle), 0, 0, selector)
    with contextlib.suppress(pynvml.NVMLError):  # A GPU that shares the host's memory does not say.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        gpu = replace(gpu, memory_bytes=memory.total, free_bytes=memory.free)
    with contextlib.suppress(pynvml.NVMLError):  # A slice need not say. Every card with MIG is new enough.
        gpu = replace(gpu, capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    with contextlib.suppress(pynvml.NVMLError):  # It asks CUDA's library, which a container may lack.
        gpu = replace(gpu, driver_cuda=pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000)
    return gpu


def _select(cards: list[_Card], visible: str) -> tuple[list[_Card], list[str]]:
    """Returns what CUDA_VISIBLE_DEVICES names, in its order. Like CUDA, it stops at the first bad entry."""
    chosen: list[_Card] = []
    for word in map(str.strip, visible.split(",")):
        if word.lower() in _NO_MORE:
            break
        card = _named(cards, word)
        if card is None or (card.uuid and card in chosen):
            why = "names no GPU that can be opened" if card is None else "repeats a GPU"
            cure = "correct it with the help of `nvidia-smi -L`"
            return chosen, [f"{word!r} in {VISIBLE} {why}, so the list ends there; {cure}"]
        chosen.append(card)
    return chosen, []


def _named(cards: list[_Card], word: str) -> _Card | None:
    import pynvml

    if word.startswith("MIG-"):
        try:
            return _Card(word, [_describe(pynvml.nvmlDeviceGetHandleByUUID(word), word)])
        except pynvml.NVMLError as error:
            return _Card("", [], f"the slice {word} cannot be opened ({error}); see `nvidia-smi -L`")
    matches = [
        card
        for number, card in enumerate(cards)
        if word == str(number) or (word.startswith("GPU-") and card.uuid.startswith(word))
    ]
    if not matches and word.startswith("GPU-"):  # A lost card does not tell its UUID.
        return next((card for card in cards if not card.uuid), None)
    return matches[0] if len(matches) == 1 else None
