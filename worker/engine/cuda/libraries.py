"""Finds NVIDIA's libraries. `cuda_problem` looks without loading any."""

import ctypes
import ctypes.util
import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

INSTALL = (
    "install it with `pip install 'pscluster[cuda13]'`, "
    "or with `pip install 'pscluster[cuda12]'` if nvidia-smi shows CUDA 12"
)


def cuda_problem() -> str | None:
    """What is missing for GPU work and how to install it, or None. Touches no GPU."""
    if importlib.util.find_spec("cupy") is None:
        missing = "CuPy"
    elif importlib.util.find_spec("cudnn") is None:
        missing = "nvidia-cudnn-frontend"
    elif _find_cudnn() is None:
        missing = "cuDNN 9"
    else:
        return None
    return f"training on a GPU needs {missing}, which {sys.executable} does not have; {INSTALL}"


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
    """The wheel's library, which is not on the loader's path, or else the system's."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob("*/lib/libcudnn.so.9")):
            return str(path)
    system = ctypes.util.find_library("cudnn")
    return system if system and ".so.9" in system else None
