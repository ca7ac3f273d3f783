"""numba, with the options that every kernel takes."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from kvloom.core import host

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Compile a function that releases the GIL and cannot allocate."""
    return _compile(function, nogil=True)


def inlined(function: F) -> F:
    """As `compiled`, for a helper whose call would cost a good part of its work."""
    return _compile(function, nogil=True, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compiled_with_gil(function: F) -> F:
    """As `compiled`, for work that takes less time than getting the GIL back would."""
    return _compile(function, nogil=False)


def _compile(function: F, **options: Any) -> F:
    # No reference counts: their locked instructions would wait for the streaming stores before them.
    options |= {"error_model": "numpy", "_nrt": False}
    with contextlib.suppress(RuntimeError):  # both the package's folder and the home directory are read-only
        return cast(F, numba.njit(function, cache=True, **options))
    with contextlib.suppress(RuntimeError, ValueError), _caching_in(host.runtime_directory() / "numba"):
        return cast(F, numba.njit(function, cache=True, **options))
    return cast(F, numba.njit(function, **options))


@contextlib.contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    """Have numba keep the code of functions that are defined in the block there, and that of no others."""
    config: Any = numba.config
    usual = config.CACHE_DIR
    config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        config.CACHE_DIR = usual
