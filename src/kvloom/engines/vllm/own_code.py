"""Code in a loaded model that is not vLLM's: a plugin's model or layer, a patched `forward`, a forward hook.

It may compute other KV from the same checkpoint. Classes and their methods are known by their source files. A hook
also acts by the values that it has captured, such as a steering vector, so a model with one has no identity.
"""

import functools
import inspect
import sys
from collections.abc import Set
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from kvloom.checkpoint import Unidentified

# Remote code, in `transformers_modules`, counts among the checkpoint's files. Code that vLLM generates has no package.
_STOCK = frozenset({"vllm", "torch", "transformers", "transformers_modules", "", *sys.stdlib_module_names})


def own_code_digests(model: torch.nn.Module) -> set[str]:
    """Return the SHA-256 of each source file with such code. Raises `Unidentified`."""
    classes = {type(module) for module in model.modules()}
    _check_hooks(model, known_packages=_STOCK.union(map(_package_of, classes)))
    code: list[Any] = []
    for kind in classes:
        vllm_bases: list[Any] = [base for base in kind.__mro__ if _package_of(base) == "vllm"]
        code += [base.forward for base in vllm_bases if "forward" in vars(base)]
        # vLLM's own models also take layers from libraries such as timm, but those derive from no class of vLLM's.
        if _package_of(kind) not in _STOCK and (vllm_bases or kind is type(model)):
            code += kind.__mro__
    try:
        files = {inspect.getfile(one) for one in code if _package_of(one) not in _STOCK}
        return {sha256(Path(file).read_bytes()).hexdigest() for file in files}
    except (OSError, TypeError) as error:
        raise Unidentified(f"cannot read the model's code: {error}") from None


def _check_hooks(model: torch.nn.Module, known_packages: Set[str]) -> None:
    for path, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward")]
        if any(hook is not None and _package_of(hook) not in known_packages for hook in hooks):
            raise Unidentified(f"a hook that is not vLLM's was put on {path or 'the model'}")


def _package_of(code: Any) -> str:
    """Return the package that defines a class or a callable. A function's `__module__` may be borrowed from another."""
    while isinstance(code, functools.partial):
        code = code.func
    if hasattr(code, "__globals__"):
        module = code.__globals__.get("__name__", "")
    else:
        module = (code if isinstance(code, type) else type(code)).__module__
    return str(module).partition(".")[0]
