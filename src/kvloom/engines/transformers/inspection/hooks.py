"""Forward hooks. One that only reads is harmless; one that steers the model makes KV that no key describes.

A hook's source must show that it is read-only. It is watched during the call as well: the tensors that go into it are
compared with those that come out.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.inspection.hook_source import is_read_only_hook
from kvloom.engines.transformers.inspection.introspection import is_library_callable

_hiding_lock = threading.RLock()  # one thread at a time may replace hooks with stand-ins


def check_hooks(model: nn.Module) -> None:
    """Raise `Bypass` unless the source of every forward hook shows that it is read-only."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Bypass("hooks", "a global forward hook is registered")
    for module, hooks, hook_id in _registered_hooks(model):
        hook = hooks.get(hook_id)  # another thread may have removed it
        if isinstance(hook, _HiddenHook):
            hook = hook.hook
        if hook is not None and not is_read_only_hook(hook):
            raise Bypass("hooks", f"a forward hook on {type(module).__name__} may change tensors")


@contextlib.contextmanager
def hidden_from_hooks(model: nn.Module) -> Iterator[None]:
    """Keep this thread's forward passes from the user's hooks, which expect only those of the user's own calls."""
    if not _registered_hooks(model):
        yield
        return
    with _hiding_lock, contextlib.ExitStack() as stack:
        for _, hooks, hook_id in _registered_hooks(model):
            hook = hooks.get(hook_id)
            if hook is not None and not is_library_callable(hook):
                stand_in = _HiddenHook(hook)
                hooks[hook_id] = stand_in
                stack.callback(stand_in.restore, hooks, hook_id)
        yield


@contextlib.contextmanager
def watch_hooks(model: nn.Module, on_change: Callable[[Bypass], None]) -> Iterator[None]:
    """Call `on_change`, inside the forward pass, each time that a hook changes a tensor on this thread."""
    watcher = _HookWatcher(on_change)
    with contextlib.ExitStack() as handles:

        def surround_hooks(register: Callable[..., Any]) -> None:
            handles.enter_context(register(watcher.before_hooks, prepend=True, with_kwargs=True))
            handles.enter_context(register(watcher.after_hooks, with_kwargs=True))

        for module in model.modules():
            if module._forward_pre_hooks:
                surround_hooks(module.register_forward_pre_hook)
            if module._forward_hooks:
                surround_hooks(module.register_forward_hook)
        yield


class _RegisteredHook(NamedTuple):
    """Where torch keeps one forward hook or pre-hook."""

    module: nn.Module
    hooks: dict[int, Any]
    hook_id: int


def _registered_hooks(model: nn.Module) -> list[_RegisteredHook]:
    return [
        _RegisteredHook(module, hooks, hook_id)
        for module in model.modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for hook_id in list(hooks)
    ]


class _HiddenHook:
    """Stands in for a hook, and calls it on every thread but the one that made the stand-in."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook
        self._hidden_thread = threading.get_ident()

    def __call__(self, *args: Any) -> Any:
        if threading.get_ident() == self._hidden_thread:
            return None
        return self.hook(*args)

    def restore(self, hooks: dict[int, Any], hook_id: int) -> None:
        """Put the hook back, unless it was removed meanwhile."""
        if hook_id in hooks:
            hooks[hook_id] = self.hook


class _TensorSnapshot:
    """A tensor as it was before a module's hooks ran."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._version = _version_of(tensor)
        self._content = tensor.clone()

    def matches(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` is the same object, and was not written to.

        A new tensor or a write counts even if no value changed, as it may be aimed at positions that were loaded.
        """
        return tensor is self._tensor and _version_of(tensor) == self._version and torch.equal(tensor, self._content)


class _HookWatcher:
    """A pair of hooks, to run before and after a module's others. They act only on the thread that made them."""

    def __init__(self, on_change: Callable[[Bypass], None]) -> None:
        self._on_change = on_change
        self._thread = threading.get_ident()
        self._snapshots: list[_TensorSnapshot] = []

    def before_hooks(self, _module: nn.Module, *values: Any) -> None:
        """Take a snapshot of every tensor among the module's inputs and output."""
        if threading.get_ident() == self._thread:
            self._snapshots = [_TensorSnapshot(tensor) for tensor in _tensors_in(values)]

    def after_hooks(self, module: nn.Module, *values: Any) -> None:
        """Report any difference from the snapshots."""
        if threading.get_ident() != self._thread:
            return
        tensors = list(_tensors_in(values))
        is_unchanged = len(tensors) == len(self._snapshots) and all(
            snapshot.matches(tensor) for snapshot, tensor in zip(self._snapshots, tensors, strict=True)
        )
        if not is_unchanged:
            self._on_change(Bypass("hooks", f"a forward hook on {type(module).__name__} changes tensors"))


def _version_of(tensor: torch.Tensor) -> int:
    """Return the count of in-place writes to a tensor. One that was made in inference mode keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _tensors_in(item)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
