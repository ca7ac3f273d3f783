"""Monkey-patching of an engine's functions, for what its connector interface does not tell a connector."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_function(owner: object, name: str, hook: Callable[..., Any]) -> Callable[[], None]:
    """Replace `owner.name` with a function that calls `hook(original, *args, **kwargs)`.

    `owner` is a module, a class or an instance. Return a function that puts the original back.
    """
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return functools.partial(setattr, owner, name, original)
