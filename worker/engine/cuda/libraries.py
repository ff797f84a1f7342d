"""Finds NVIDIA's libraries. `cuda_problem` looks without loading any."""

import ctypes
import ctypes.util
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from pscluster.common.host.gpus import Gpu

INSTALL = (
    "install it with `pip install 'pscluster[cuda13]'`, or with `pip install 'pscluster[cuda12]'` "
    "if nvidia-smi shows CUDA 12 or the GPU is older than Turing"
)
TURING = (7, 5)
"""The least compute capability that CUDA 13 runs on, and cuDNN from 9.11 on."""
_NEED_CUDA_13 = {"cupy-cuda13x": (0, 0)}
_NEED_TURING = _NEED_CUDA_13 | {"nvidia-cudnn-cu12": (9, 11)}
"""Packages, each with its first version that has this need."""


def cuda_problem(gpu: Gpu | None = None) -> str | None:
    """Says what keeps the layer engine off that GPU, or off all, and how to cure it. Touches no GPU."""
    driver = gpu.driver_cuda if gpu else None
    old_card = bool(gpu and gpu.capability and gpu.capability < TURING)
    if driver and driver < 12:
        return f"training on a GPU needs CUDA 12, and the driver runs only CUDA {driver}; update the driver"
    if missing := _missing():
        cure = INSTALL
        if driver:
            cure = f"install it with `pip install 'pscluster[cuda{12 if old_card else min(driver, 13)}]'`"
        return f"training on a GPU needs {missing}, which {sys.executable} does not have; {cure}"
    cure = "run `pip install 'pscluster[cuda12]'` in a new venv, or for other hosts add --install"
    if gpu and old_card and (package := _installed(_NEED_TURING)):
        return f"GPU {gpu.index} ({gpu.name}) is too old for the {package} of {sys.executable}; {cure}"
    if driver == 12 and (package := _installed(_NEED_CUDA_13)):
        return f"the driver runs only CUDA 12, and {sys.executable} has {package}; {cure}"
    return None


def _missing() -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return "CuPy"
    if importlib.util.find_spec("cudnn") is None:
        return "nvidia-cudnn-frontend"
    return "cuDNN 9" if _find_cudnn() is None else None


def _installed(packages: dict[str, tuple[int, int]]) -> str | None:
    """Returns the name and version of the first package that is installed in at least the given version."""
    for name, least in packages.items():
        for found in importlib.metadata.distributions(name=name):
            if tuple(map(int, found.version.split(".")[:2])) >= least:
                return f"{name} {found.version}"
    return None


def open_cublas() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def import_cudnn() -> ModuleType:
    """Imports the cuDNN frontend, with the libraries that it opens by bare name already loaded."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for library in ("cudart", "cublasLt", "nvrtc"):
        load_nvidia_dynamic_lib(library)
    ctypes.CDLL(_find_cudnn())
    if "torch" in sys.modules:
        return importlib.import_module("cudnn")
    # The frontend imports PyTorch if it can, which takes seconds; None makes that import fail.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("cudnn")
    finally:
        del sys.modules["torch"]


def _find_cudnn() -> str | None:
    """Returns the wheel's library, which is not on the loader's path, or else the system's."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob("*/lib/libcudnn.so.9")):
            return str(path)
    system = ctypes.util.find_library("cudnn")
    return system if system and ".so.9" in system else None
