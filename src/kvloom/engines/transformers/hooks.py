"""Forward hooks. One that only looks is harmless; one that steers the model makes KV that no key describes.

A hook's source must show that it only looks. It is watched as well: what goes into it is compared with what comes out.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.functions import functions_in, is_trusted
from kvloom.engines.transformers.observers import only_looks

_hiding = threading.RLock()


def check_hooks(model: nn.Module) -> None:
    """Raise `Bypass` unless every forward hook only looks."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Bypass("hooks", "a global forward hook is registered")
    for module, hooks, key in _hooks_of(model):
        hook = hooks.get(key)
        if hook is not None and not only_looks(hook.hook if isinstance(hook, _Skipping) else hook):
            raise Bypass("hooks", f"a forward hook on {type(module).__name__} may change tensors")


@contextlib.contextmanager
def hidden_from_hooks(model: nn.Module) -> Iterator[None]:
    """Keep this thread's forward passes from the user's hooks, which expect those of the user's calls alone."""
    if not _hooks_of(model):
        yield
        return
    with _hiding, contextlib.ExitStack() as stack:
        for _, hooks, key in _hooks_of(model):
            if (hook := hooks.get(key)) is not None and not all(map(is_trusted, functions_in(hook))):
                hooks[key] = skipping = _Skipping(hook)
                stack.callback(skipping.put_back, hooks, key)
        yield


class _Skipping:
    """Stands in for a hook, and calls it on every thread but the one that made this."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook
        self._thread = threading.get_ident()

    def __call__(self, *args: Any) -> Any:
        return None if threading.get_ident() == self._thread else self.hook(*args)

    def put_back(self, hooks: dict[int, Any], key: int) -> None:
        if key in hooks:  # or else it was removed meanwhile
            hooks[key] = self.hook


def _hooks_of(model: nn.Module) -> list[tuple[nn.Module, dict[int, Any], int]]:
    """Return each forward hook's module, the dictionary that holds it, and its key there."""
    return [
        (module, hooks, key)
        for module in model.modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key in list(hooks)
    ]


@contextlib.contextmanager
def watch_hooks(model: nn.Module, on_change: Callable[[Bypass], None]) -> Iterator[None]:
    """Calls `on_change`, inside the forward pass, each time that a hook changes a tensor on this thread."""
    thread, before = threading.get_ident(), list[tuple[torch.Tensor, int, torch.Tensor]]()

    def note(_: nn.Module, *values: Any) -> None:
        if threading.get_ident() == thread:
            before[:] = [(tensor, _version(tensor), tensor.clone()) for tensor in _tensors(values)]

    def compare(module: nn.Module, *values: Any) -> None:
        if threading.get_ident() != thread:
            return
        # A new tensor or a write counts even if no value changed: it may be aimed at positions that were loaded.
        after = list(_tensors(values))
        if len(before) != len(after) or not all(
            now is then and _version(now) == version and torch.equal(now, copy)
            for now, (then, version, copy) in zip(after, before, strict=True)
        ):
            on_change(Bypass("hooks", f"a forward hook on {type(module).__name__} changes tensors"))

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for hooks, register in (
                (module._forward_pre_hooks, module.register_forward_pre_hook),
                (module._forward_hooks, module.register_forward_hook),
            ):
                if hooks:
                    stack.enter_context(register(note, prepend=True, with_kwargs=True))
                    stack.enter_context(register(compare, with_kwargs=True))
        yield


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
