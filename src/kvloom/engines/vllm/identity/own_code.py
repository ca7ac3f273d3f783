"""Finds code in a loaded model that is not vLLM's: a plugin's model or layer, a plugin's or a script's patch, a hook.

Such code may compute other KV from the same checkpoint. Classes and functions are identified by their source files. A
hook also acts by the values that it has captured, such as a steering vector, so a model with one has no identity.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Set
from hashlib import sha256
from importlib.metadata import entry_points
from pathlib import Path
from types import FunctionType, GetSetDescriptorType, MethodType
from typing import Any

import torch

from kvloom.checkpoint import Unidentified

# Remote code, in `transformers_modules`, counts among the checkpoint's files. Code that vLLM generates has no package.
STOCK_PACKAGES = frozenset({"vllm", "torch", "transformers", "transformers_modules", "", *sys.stdlib_module_names})
PLUGIN_ENTRY_POINT_GROUPS = ("vllm.general_plugins", "vllm.platform_plugins")
SCRIPT_MODULES = ("__main__", "__mp_main__")
FORWARD_PASS_MODULES = (  # the parts of vLLM that compute a forward pass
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
WRAPPED_FUNCTION_ATTRIBUTES: dict[type, str] = {
    MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.partial: "func",
}
PLAIN_DATA_TYPES = frozenset({str, int, float, bool, tuple, list, dict, set, frozenset, GetSetDescriptorType})
MAX_WRAPPERS = 16


def own_code_digests(model: torch.nn.Module) -> set[str]:
    """Return the SHA-256 of each source file with such code, or raise `Unidentified`."""
    layer_classes = {type(module) for module in model.modules()}
    _refuse_hooks(model, known_packages=STOCK_PACKAGES.union(_package(cls.__module__) for cls in layer_classes))
    plugin_packages = _plugin_packages()

    module_names: set[str] = set()
    for member in _forward_pass_members():  # a plugin may have replaced any of them
        module_names.update(name for name in _defining_modules(member) if _package(name) in plugin_packages)
    for cls in layer_classes:
        vllm_bases = [base for base in cls.__mro__ if _package(base.__module__) == "vllm"]
        for base in vllm_bases:
            module_names.update(_defining_modules(vars(base).get("forward")))
        # vLLM's own models also take layers from libraries such as timm, but those derive from no class of vLLM's.
        package = _package(cls.__module__)
        if package not in STOCK_PACKAGES and (vllm_bases or cls is type(model) or package in plugin_packages):
            module_names.update(base.__module__ for base in cls.__mro__)
    try:
        files = [inspect.getfile(sys.modules[name]) for name in module_names if _package(name) not in STOCK_PACKAGES]
        return {sha256(Path(file).read_bytes()).hexdigest() for file in files}
    except (KeyError, OSError, TypeError) as error:
        raise Unidentified(f"cannot read the model's code: {error}") from None


def _plugin_packages() -> set[str]:
    """Return the packages of vLLM's plugins and of the user's script. Other code in vLLM's modules is a library's."""
    packages: set[str] = set(SCRIPT_MODULES)
    for group in PLUGIN_ENTRY_POINT_GROUPS:
        for entry_point in entry_points(group=group):
            packages.add(_package(entry_point.value.partition(":")[0].strip()))
    return packages - {"vllm", "kvloom"}


def _forward_pass_members() -> list[Any]:
    """Return every attribute that the modules of vLLM's forward pass, and their classes, have now."""
    modules = [
        module for name, module in sys.modules.copy().items() if module and name.startswith(FORWARD_PASS_MODULES)
    ]
    module_members = _distinct_members(modules)
    classes = [member for member in module_members if issubclass(type(member), type)]
    return module_members + _distinct_members(classes)


def _distinct_members(owners: list[Any]) -> list[Any]:
    """Return the attributes of modules or classes, each once, without plain data, which is most of them."""
    members = {id(member): member for owner in owners for member in vars(owner).copy().values()}
    return [member for member in members.values() if type(member) not in PLAIN_DATA_TYPES]


def _refuse_hooks(model: torch.nn.Module, known_packages: Set[str]) -> None:
    """Raise `Unidentified` if a module has a hook, or a `forward` of its own, from any other package."""
    for path, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward")]
        if any(_package(name) not in known_packages for hook in hooks for name in _defining_modules(hook)):
            raise Unidentified(f"a hook that is not vLLM's was put on {path or 'the model'}")


def _defining_modules(code: Any) -> Iterator[str]:
    """Yield the module that defines a class, a function or an object, and those of the functions that it wraps.

    It runs none of the object's code, as vLLM's stand-in for a missing package raises on any attribute.
    """
    for _ in range(MAX_WRAPPERS):
        if code is None:
            return
        code_type = type(code)
        if issubclass(code_type, type):
            yield str(code.__module__)
            return
        if code_type is FunctionType:  # its `__module__` may have been copied from the function that it wraps
            yield str(code.__globals__.get("__name__", ""))
        else:
            yield str(code_type.__module__)
        if code_type in WRAPPED_FUNCTION_ATTRIBUTES:
            code = getattr(code, WRAPPED_FUNCTION_ATTRIBUTES[code_type])
        elif code_type is FunctionType:  # as below, but many times quicker
            code = vars(code).get("__wrapped__", vars(code).get("fn"))
        else:  # a decorator's result, or a Triton kernel
            code = inspect.getattr_static(code, "__wrapped__", inspect.getattr_static(code, "fn", None))


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
