"""Describing any Python value that a model reads, as plain JSON for a fingerprint."""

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
from numpy.typing import NDArray
from torch import nn
from torch.nn.attention import SDPBackend
from transformers import PreTrainedConfig

from kvloom.core.fingerprint import normalise_config
from kvloom.engines.transformers.inspection.introspection import (
    code_digest,
    defining_module,
    is_library_function,
    is_own_class,
)
from kvloom.engines.transformers.inspection.reachable_code import ReachableCode

MAX_VALUES = 1_000_000  # in one model, as they are read on every call
MAX_DEPTH = 16
_DESCRIBED_BY_REPR = (
    str,
    bytes,
    bytearray,
    int,
    float,
    complex,
    range,
    slice,
    enum.Enum,
    PurePath,
    re.Pattern,
    np.generic,
    np.dtype,
    torch.dtype,
    torch.finfo,
    SDPBackend,
)
_WITHOUT_EFFECT_ON_KV = (torch.device, logging.Logger)
_CONFIG_BOOKKEEPING = re.compile("_(name_or_path|commit_hash|auto_class|output_attentions|experts_implementation.*)")


class UnreadableValue(Exception):
    """A value's content cannot be read, as that of an iterator cannot."""


class ValueDescriber:
    """Describes the values of one model at one moment."""

    def __init__(self, model: nn.Module, digest_tensor: Callable[[torch.Tensor], bytes]) -> None:
        self._digest_tensor = digest_tensor
        self._module_paths = {id(module): path for path, module in model.named_modules()}
        self._config_descriptions: dict[int, object] = {}  # by id, as nearly every layer has the same config
        self._enclosing_ids: list[int] = []  # of the values that the current one lies in
        self._num_values = 0

    def describe(self, value: object) -> Any:
        """Return a form of `value` that differs whenever its content does, or raise `UnreadableValue`."""
        self._num_values += 1
        if self._num_values > MAX_VALUES or len(self._enclosing_ids) > MAX_DEPTH:
            raise UnreadableValue(f"it has over {MAX_VALUES} values or {MAX_DEPTH} levels")
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._enclosing_ids:
            return ["cycle", self._enclosing_ids.index(id(value))]
        self._enclosing_ids.append(id(value))
        try:
            return [type(value).__name__, self._describe_content(value)]
        finally:
            self._enclosing_ids.pop()

    def describe_own_code(self, code: ReachableCode) -> list[Any]:
        """Describe the own code in `code`, with the data that it names. Return an empty list if there is none."""
        if not code.own_function_digests and not code.own_values:
            return []
        values = sorted((label, str(self.describe(value))) for label, value in code.own_values)
        return [sorted(code.own_function_digests), values]

    def _describe_content(self, value: object) -> Any:
        if isinstance(value, PreTrainedConfig):
            return self._describe_config(value)
        if isinstance(value, torch.Tensor):
            return self._digest_tensor(value).hex()
        if isinstance(value, np.ndarray):
            return self._describe_array(value)
        if id(value) in self._module_paths:  # its content counts where it lies in the model
            return self._module_paths[id(value)]
        if isinstance(value, Mapping):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, list | tuple | deque):
            return [self.describe(item) for item in value]
        if isinstance(value, Set):
            return sorted(str(self.describe(item)) for item in value)
        if isinstance(value, _DESCRIBED_BY_REPR):
            return repr(value)
        is_sentinel = type(value) is object
        if is_sentinel or isinstance(value, _WITHOUT_EFFECT_ON_KV):
            return None
        if isinstance(value, ModuleType):
            return value.__name__
        if callable(value):
            return self._describe_callable(value)
        return self._describe_instance(value)

    def _describe_config(self, config: PreTrainedConfig) -> object:
        if id(config) not in self._config_descriptions:
            private_values = {
                name: self.describe(value)
                for name, value in vars(config).items()
                if name.startswith("_") and not _CONFIG_BOOKKEEPING.fullmatch(name)
            }
            self._config_descriptions[id(config)] = normalise_config(config.to_dict()) | private_values
        return self._config_descriptions[id(config)]

    def _describe_array(self, array: NDArray[Any]) -> object:
        if array.dtype.hasobject:
            return self.describe(array.tolist())
        content = torch.from_numpy(array.flatten().view(np.uint8))
        return [array.dtype.str, array.shape, self._digest_tensor(content).hex()]

    def _describe_callable(self, value: object) -> object:
        """Describe library code by its name, and own code by what it does."""
        match value:
            case FunctionType() if is_library_function(value):
                return [defining_module(value), value.__code__.co_qualname, value.__qualname__]
            case FunctionType():
                return [code_digest(value.__code__), self.describe_own_code(ReachableCode(functions=[value]))]
            case MethodType():
                return self.describe([value.__func__, value.__self__])
            case partial():
                return self.describe([value.func, value.args, value.keywords])
            case type() if is_own_class(value):
                return [value.__module__, value.__qualname__, self._describe_class_members(value)]
            case type() | BuiltinFunctionType():
                return [value.__module__, value.__qualname__]
        return self._describe_instance(value)

    def _describe_instance(self, value: object) -> object:
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        if not slots and not hasattr(value, "__dict__"):
            raise UnreadableValue(f"it contains a {type(value).__name__}")
        state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        state |= getattr(value, "__dict__", {})
        return [self.describe(state), self._describe_class_members(type(value))]

    def _describe_class_members(self, cls: type) -> object:
        """Describe the methods and class attributes of a class, with those of its bases that are in no package."""
        bases = [base for base in cls.__mro__ if base is cls or is_own_class(base)]
        names = {name for base in bases for name in vars(base)} - {"__init__", "_abc_impl"}
        return self.describe_own_code(ReachableCode(classes=[cls], methods=names))
