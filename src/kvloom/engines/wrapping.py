"""How a connector learns what an engine's interface does not tell it: by wrapping the engine's own functions."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, hook: Callable[..., Any]) -> Callable[[], None]:
    """Have calls of `owner.name` go to `hook(original, ...)`. Returns a function that undoes that."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return functools.partial(setattr, owner, name, original)
