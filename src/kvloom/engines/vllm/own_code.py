"""Code in a loaded model that is not vLLM's: a plugin's model or layer, a plugin's or a script's patch, a hook.

It may compute other KV from the same checkpoint. Classes and functions are known by their source files. A hook
also acts by the values that it has captured, such as a steering vector, so a model with one has no identity.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Set
from hashlib import sha256
from importlib.metadata import entry_points
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch

from kvloom.checkpoint import Unidentified

# Remote code, in `transformers_modules`, counts among the checkpoint's files. Code that vLLM generates has no package.
_STOCK = frozenset({"vllm", "torch", "transformers", "transformers_modules", "", *sys.stdlib_module_names})
_PLUGIN_GROUPS = ("vllm.general_plugins", "vllm.platform_plugins")
_SCRIPT = ("__main__", "__mp_main__")
# The parts of vLLM that compute a forward pass.
_COMPUTING = (
    "vllm._custom_ops",
    "vllm.ir",
    "vllm.kernels",
    "vllm.lora",
    "vllm.model_executor.custom_op",
    "vllm.model_executor.kernels",
    "vllm.model_executor.layers",
    "vllm.model_executor.models",
    "vllm.models",
    "vllm.v1.attention",
)
_WRAPPED_IN: dict[type, str] = {
    MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.partial: "func",
}
_MAX_WRAPPERS = 16


def own_code_digests(model: torch.nn.Module) -> set[str]:
    """Return the SHA-256 of each source file with such code. Raises `Unidentified`."""
    classes = {type(module) for module in model.modules()}
    _check_hooks(model, known_packages=_STOCK.union(_package(kind.__module__) for kind in classes))
    plugins = _plugin_packages()
    sources = {name for member in _computing_members() for name in _sources(member) if _package(name) in plugins}
    for kind in classes:
        vllm_bases = [base for base in kind.__mro__ if _package(base.__module__) == "vllm"]
        sources.update(name for base in vllm_bases for name in _sources(vars(base).get("forward")))
        # vLLM's own models also take layers from libraries such as timm, but those derive from no class of vLLM's.
        package = _package(kind.__module__)
        if package not in _STOCK and (vllm_bases or kind is type(model) or package in plugins):
            sources.update(base.__module__ for base in kind.__mro__)
    try:
        files = [inspect.getfile(sys.modules[name]) for name in sources if _package(name) not in _STOCK]
        return {sha256(Path(file).read_bytes()).hexdigest() for file in files}
    except (KeyError, OSError, TypeError) as error:
        raise Unidentified(f"cannot read the model's code: {error}") from None


def _plugin_packages() -> set[str]:
    """Return the packages of vLLM's plugins and of the user's script. Other code in its modules is a library's."""
    targets = [point.value.partition(":")[0].strip() for group in _PLUGIN_GROUPS for point in entry_points(group=group)]
    return set(map(_package, targets)).union(_SCRIPT) - {"vllm", "kvloom"}


def _computing_members() -> list[Any]:
    """Return all that vLLM's computing modules and their classes hold now."""
    modules = [module for name, module in sys.modules.copy().items() if module and name.startswith(_COMPUTING)]
    members = [member for module in modules for member in vars(module).copy().values()]
    classes = {id(member): member for member in members if issubclass(type(member), type)}
    return members + [member for kind in classes.values() for member in vars(kind).copy().values()]


def _check_hooks(model: torch.nn.Module, known_packages: Set[str]) -> None:
    for path, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward")]
        if any(_package(name) not in known_packages for hook in hooks for name in _sources(hook)):
            raise Unidentified(f"a hook that is not vLLM's was put on {path or 'the model'}")


def _sources(code: Any) -> Iterator[str]:
    """Yield the module that defines a class, a function or an object, and those of the functions that it wraps.

    It runs none of the object's code, as vLLM's stand-in for a missing package raises on any attribute.
    """
    for _ in range(_MAX_WRAPPERS):
        kind = type(code)
        if code is None:
            return
        if issubclass(kind, type):
            yield str(code.__module__)
            return
        # A function's `__module__` may be borrowed from another.
        yield str(code.__globals__.get("__name__", "") if kind is FunctionType else kind.__module__)
        if kind in _WRAPPED_IN:
            code = getattr(code, _WRAPPED_IN[kind])
        else:  # a decorator's result, or a Triton kernel
            code = inspect.getattr_static(code, "__wrapped__", inspect.getattr_static(code, "fn", None))


def _package(module: str) -> str:
    return module.partition(".")[0]
