"""Forward hooks. One that only looks is harmless; one that steers the model makes KV that no key describes.

A hook's code cannot be fingerprinted, so each is watched: what goes into it is compared with what comes out.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kvloom.engines.bypass import Bypass


@contextlib.contextmanager
def watch_hooks(model: nn.Module, on_change: Callable[[Bypass], None]) -> Iterator[None]:
    """Calls `on_change`, inside the forward pass, each time that a hook changes a tensor on this thread."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Bypass("hooks", "a global forward hook is registered")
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
