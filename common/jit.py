"""How the CPU kernels are compiled. They are cached if the package's folder or the home can be written."""

from collections.abc import Callable
from typing import Any

from numba import cfunc, njit

Decorator = Callable[[Callable[..., Any]], Any]


def _cached(compiler: Callable[..., Decorator], *signature: Any, **options: Any) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return compiler(*signature, cache=True, **options)(function)
        except RuntimeError:  # Numba found no place for its cache.
            return compiler(*signature, **options)(function)

    return decorate


def jit(*signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles a function that Python calls, and that runs without the GIL."""
    return _cached(njit, *signature, nogil=True, **options)


def c_function(signature: Any) -> Decorator:
    """Compiles a function that a kernel calls by its `address`, and so need not know in advance."""
    return _cached(cfunc, signature, error_model="numpy")
