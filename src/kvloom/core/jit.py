"""Decorators that compile kvloom's CPU kernels with numba, and cache the machine code on disk.

A compiled function cannot allocate arrays, as numba's runtime is off.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from kvloom.core import host

F = TypeVar("F", bound=Callable[..., Any])

_COMMON_OPTIONS = {
    "error_model": "numpy",  # A division by zero raises nothing.
    "_nrt": False,  # No reference counts: their locked instructions would wait for the streaming stores before them.
}


def compiled(function: F) -> F:
    """Compile a function that releases the GIL while it runs."""
    return _compile(function, nogil=True)


def inlined(function: F) -> F:
    """Compile a helper into its callers, as a call would cost a good part of its work. Python cannot call it."""
    return _compile(function, nogil=True, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compiled_with_gil(function: F) -> F:
    """Compile a function that keeps the GIL, as its work takes less time than getting the GIL back would."""
    return _compile(function, nogil=False)


def _compile(function: F, **options: Any) -> F:
    """Compile a function, with its code cached in the first place that is writable."""
    options |= _COMMON_OPTIONS
    # numba raises RuntimeError if both the package's folder and the home directory are read-only.
    with contextlib.suppress(RuntimeError):
        return cast(F, numba.njit(function, cache=True, **options))
    # There is a ValueError if no runtime directory can be made either.
    with contextlib.suppress(RuntimeError, ValueError), _numba_cache_in(host.runtime_directory() / "numba"):
        return cast(F, numba.njit(function, cache=True, **options))
    return cast(F, numba.njit(function, **options))


@contextlib.contextmanager
def _numba_cache_in(folder: Path) -> Iterator[None]:
    """Have numba cache in `folder` the functions that are defined in the block, and not the engine's own."""
    config: Any = numba.config
    previous_folder = config.CACHE_DIR
    config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        config.CACHE_DIR = previous_folder
