"""Any Python value that a model reads, as plain JSON for a fingerprint."""

import enum
import logging
import re
from collections import deque
from collections.abc import Callable, Mapping, Set
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend
from transformers import PreTrainedConfig

from kvloom.core.fingerprint import normalise_config
from kvloom.engines.transformers.functions import code_digest, is_own_class, is_trusted, module_of
from kvloom.engines.transformers.reach import Reach

MAX_VALUES = 1_000_000  # in one model, as they are read on every call
MAX_DEPTH = 16
_KNOWN_BY_REPR = (
    *(str, bytes, bytearray, int, float, complex, range, slice, enum.Enum, PurePath, re.Pattern),
    *(np.generic, np.dtype, torch.dtype, torch.finfo, SDPBackend),
)
_NOT_ABOUT_KV = (torch.device, logging.Logger)
_CONFIG_BOOKKEEPING = re.compile("_(name_or_path|commit_hash|auto_class|output_attentions|experts_implementation.*)")


class Unreadable(Exception):
    """The value's content cannot be told."""


class Describer:
    """Describes the values of one `model` at one moment. `digest` gives a tensor's digest."""

    def __init__(self, model: nn.Module, digest: Callable[[torch.Tensor], bytes]) -> None:
        self._digest = digest
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._configs: dict[int, object] = {}
        self._open: list[int] = []  # the ids of the values that the current one lies in
        self._count = 0

    def describe(self, value: object) -> Any:
        """Return a form of `value` that differs whenever its content does. Raises `Unreadable`."""
        self._count += 1
        if self._count > MAX_VALUES or len(self._open) > MAX_DEPTH:
            raise Unreadable(f"it has over {MAX_VALUES} values or {MAX_DEPTH} levels")
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._open:
            return ["cycle", self._open.index(id(value))]
        self._open.append(id(value))
        try:
            return [type(value).__name__, self._content(value)]
        finally:
            self._open.pop()

    def _content(self, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return self._config(value)
        if isinstance(value, torch.Tensor):
            return self._digest(value).hex()
        if isinstance(value, np.ndarray):
            return self._array(value)
        if id(value) in self._paths:  # its content counts where it lies in the model
            return self._paths[id(value)]
        if isinstance(value, Mapping):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, list | tuple | deque):
            return [self.describe(item) for item in value]
        if isinstance(value, Set):
            return sorted(str(self.describe(item)) for item in value)
        if isinstance(value, _KNOWN_BY_REPR):
            return repr(value)
        if isinstance(value, _NOT_ABOUT_KV) or type(value) is object:  # a bare object is a sentinel, with no content
            return None
        if isinstance(value, ModuleType):
            return value.__name__
        return self._code(value) if callable(value) else self._instance(value)

    def _config(self, config: PreTrainedConfig) -> object:
        if id(config) not in self._configs:  # nearly every layer has the same one
            private = {
                name: self.describe(value)
                for name, value in vars(config).items()
                if name.startswith("_") and not _CONFIG_BOOKKEEPING.fullmatch(name)
            }
            self._configs[id(config)] = normalise_config(config.to_dict()) | private
        return self._configs[id(config)]

    def _array(self, array: np.ndarray[Any, Any]) -> object:
        if array.dtype.hasobject:
            return self.describe(array.tolist())
        content = torch.from_numpy(array.flatten().view(np.uint8))
        return [array.dtype.str, array.shape, self._digest(content).hex()]

    def _code(self, value: Any) -> object:
        match value:
            case FunctionType() if is_trusted(value):
                return [module_of(value), value.__code__.co_qualname, value.__qualname__]
            case FunctionType():
                return [code_digest(value.__code__), self.describe_own_code(Reach(functions=[value]))]
            case MethodType():
                return self.describe([value.__func__, value.__self__])
            case partial():
                return self.describe([value.func, value.args, value.keywords])
            case type() if is_own_class(value):
                return [value.__module__, value.__qualname__, self._members(value)]
            case type() | BuiltinFunctionType():
                return [value.__module__, value.__qualname__]
        return self._instance(value)

    def _instance(self, value: object) -> object:
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        if not slots and not hasattr(value, "__dict__"):
            raise Unreadable(f"it holds a {type(value).__name__}")
        state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        state |= getattr(value, "__dict__", {})
        return [self.describe(state), self._members(type(value))]

    def _members(self, kind: type) -> object:
        """Describe the methods and class attributes of a class, with those of its bases that are in no package."""
        names = {name for base in kind.__mro__ if base is kind or is_own_class(base) for name in vars(base)}
        return self.describe_own_code(Reach([kind], names - {"__init__", "_abc_impl"}))

    def describe_own_code(self, reach: Reach) -> list[Any]:
        """Return the code in `reach` that is no library's, with the data that it names. Empty if there is none."""
        if not reach.own_code and not reach.own_values:
            return []
        values = sorted((label, str(self.describe(value))) for label, value in reach.own_values)
        return [sorted(reach.own_code), values]
