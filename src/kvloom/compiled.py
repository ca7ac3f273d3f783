"""numba, with the options that every kernel takes."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """It releases the GIL and cannot allocate."""
    # No reference counts: their locked instructions would wait for the streaming stores before them.
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:  # there is nowhere to keep the compiled code
        return cast(F, numba.njit(function, **options))
