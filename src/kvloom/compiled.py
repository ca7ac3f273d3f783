"""numba, with the options that every kernel takes."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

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
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:  # there is nowhere to keep the compiled code
        return cast(F, numba.njit(function, **options))
