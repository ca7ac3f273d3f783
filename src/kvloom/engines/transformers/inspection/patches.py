"""Recognising a patch: a name in a library that leads to something which the library's source did not put there.

A patch may act only on late positions, long prompts or rare tokens, so no test of a few tokens clears it. It is found
here without being run, by comparing what a name leads to with the compiled source of its module.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

import torch

from kvloom.engines.transformers.inspection.introspection import (
    defining_module,
    functions_in,
    is_dataclass_generated,
    is_library_function,
    nested_code,
    package_of,
)

ARITHMETIC_METHODS = ("__add__", "__sub__", "__neg__", "__mul__", "__truediv__", "__matmul__")
_TORCH_OPERATORS = frozenset(ARITHMETIC_METHODS).union(
    name
    for namespace in (torch._C._VariableFunctions, torch._C._nn, torch.Tensor)
    for name in dir(namespace)
    if not name.startswith("_")
)
_STUB_CLASSES = (torch.SymInt, torch.SymFloat, torch.SymBool)  # torch fills in their methods on first use


class _ImportedName(NamedTuple):
    """Where `from ... import` takes a name from."""

    package: str
    original_name: str


@dataclass(frozen=True, slots=True)
class _ModuleSource:
    """The names that a module's source binds."""

    defined: frozenset[str]  # the qualified names of its functions and classes
    imported: Mapping[str, _ImportedName]


def is_global_patched(module: str, name: str, value: object) -> bool:
    """Return whether `value`, which a library's module has as `name`, is not what its source puts there."""
    if module in ("torch", "torch.nn.functional") and _is_other_operator(value, name):
        return True
    source = _read_module_source(module)
    foreign_packages = {
        package_of(defining_module(function)) for function in functions_in(value) if not is_library_function(function)
    }
    if name in source.imported:
        imported = source.imported[name]
        if foreign_packages:
            return imported.package not in foreign_packages
        return _is_other_function(value, imported.original_name)
    if name in source.defined:
        return bool(foreign_packages) or not _is_definition(value, module, name)
    # It is a variable. transformers keeps other packages' kernels in variables, but torch has only its own.
    return bool(foreign_packages) and package_of(module) == "torch"


def is_method_patched(cls: type, name: str, value: object) -> bool:
    """Return whether `value`, which a library's class has as `name`, is not what its source puts there."""
    if cls is torch.Tensor and _is_other_operator(value, name):
        return True
    functions = [function for function in functions_in(value) if not is_dataclass_generated(function)]
    if not all(map(is_library_function, functions)):
        return True
    if not functions or cls in _STUB_CLASSES:
        return False
    qualified_name = f"{cls.__qualname__}.{name}"
    is_in_source = qualified_name in _read_module_source(cls.__module__).defined
    return is_in_source and not _is_definition(value, cls.__module__, qualified_name)


def _is_definition(value: object, module: str, name: str) -> bool:
    """Return whether `value` is what `module` defines as `name`, with any decorators."""
    if isinstance(value, type):
        return value.__qualname__ == name
    if isinstance(value, functools.partial):
        return False
    functions = functions_in(value)
    if not functions:
        return not callable(value) or getattr(value, "__name__", name) == name
    return any(defining_module(function) == module and function.__code__.co_qualname == name for function in functions)


def _is_other_function(value: object, name: str) -> bool:
    """Return whether `value` is a function that its own module does not know as `name`."""
    if not isinstance(value, FunctionType) or value.__name__ == name:
        return False
    return getattr(sys.modules.get(value.__module__), name, None) is not value


def _is_other_operator(value: object, name: str) -> bool:
    """Return whether the `name` of one of torch's operators leads to another, or to one with bound arguments."""
    if name not in _TORCH_OPERATORS:
        return False
    if isinstance(value, functools.partial | functools.partialmethod):
        return True
    actual_name = getattr(value, "__name__", name)
    return actual_name in _TORCH_OPERATORS and actual_name.strip("_") != name.strip("_")


@functools.cache
def _read_module_source(module: str) -> _ModuleSource:
    spec = getattr(sys.modules.get(module), "__spec__", None)
    get_code = getattr(getattr(spec, "loader", None), "get_code", None)
    code = get_code(module) if get_code else None
    if code is None:  # it is written in C
        return _ModuleSource(frozenset(), {})

    # `from a.b import c as d` compiles to IMPORT_NAME a.b, IMPORT_FROM c, STORE_NAME d.
    imported = {}
    package = ""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        if instruction.opname == "IMPORT_NAME":
            package = package_of(instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            imported[following.argval] = _ImportedName(package, instruction.argval)
    return _ModuleSource(frozenset(part.co_qualname for part in nested_code(code)), imported)
