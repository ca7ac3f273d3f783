"""The code that a model's forward pass can reach, found by following names from its `forward`.

A patch may act only on late positions, long prompts or rare tokens, so no test of a few tokens clears it. It is found
here without being run: a name in a library leads to something that the library's source did not put there.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from transformers.utils.generic import GeneralInterface

from kvloom.engines.transformers.functions import (
    LIBRARIES,
    closure_of,
    code_digest,
    functions_in,
    is_edited,
    is_installed,
    is_trusted,
    is_trusted_class,
    module_of,
    names_in,
    nested_code,
    package_of,
)

_ARITHMETIC = ("__add__", "__sub__", "__neg__", "__mul__", "__truediv__", "__matmul__")
_SPECIAL_METHODS = frozenset({"__call__", "__getattr__", "forward", *_ARITHMETIC})  # called without being named
_OPERATORS = frozenset(_ARITHMETIC).union(
    name
    for namespace in (torch._C._VariableFunctions, torch._C._nn, torch.Tensor)
    for name in dir(namespace)
    if not name.startswith("_")
)


@dataclass(frozen=True, slots=True)
class _Source:
    """What a module's source binds."""

    defined: frozenset[str]  # the qualified names of its functions and classes
    imported: Mapping[str, tuple[str, str]]  # the package that each imported name comes from, and its name there


class Reach:
    """Follows the `methods` of `classes`, and any `functions`. Of a registry, it follows only the given `keys`.

    The functions of a model that is no library's, such as remote code, are its own code. They are no patch.
    """

    def __init__(
        self,
        classes: Iterable[type] = (),
        methods: Iterable[str] = (),
        functions: Iterable[FunctionType] = (),
        keys: Iterable[str] = (),
    ) -> None:
        self.names: set[str] = set()  # every global and attribute that the code may read
        self.own_names: set[str] = set()  # those of them that the model's own code may read
        self.patches: list[str] = []  # the names that were patched
        self.own_code: set[str] = set()  # a digest of each function that no release of a library vouches for
        self.own_packages: set[str] = set()  # where those functions come from
        self._own_values: dict[tuple[str, int], object] = {}
        self._classes = {base: vars(base) for kind in classes for base in kind.__mro__[:-1]}
        self._class_packages = {package_of(kind.__module__) for kind in self._classes if not is_trusted_class(kind)}
        self._keys = set(keys)
        self._seen: set[FunctionType] = set()
        self._seen_methods: set[tuple[type, str]] = set()
        self._pending = list(functions)
        self._bindings: dict[tuple[int, str], tuple[Callable[[], object], object]] = {}
        self._sizes = [(namespace, len(namespace)) for namespace in self._classes.values()]
        self._follow_methods(set(methods) | _SPECIAL_METHODS)
        while self._pending:
            self._follow_function(self._pending.pop())
        for kind, namespace in self._classes.items():
            if is_trusted_class(kind) and "__init__" in namespace:
                self._check_method(kind, "__init__", self._bind(namespace, "__init__"))

    @property
    def own_values(self) -> list[tuple[str, object]]:
        """The data that the model's own code names, each with its name."""
        return [(label, value) for (label, _), value in self._own_values.items()]

    def is_current(self) -> bool:
        """Whether every name that was followed still leads to the same object."""
        if any(len(namespace) != size for namespace, size in self._sizes):
            return False
        return all(read() is value for read, value in self._bindings.values())

    def _follow_methods(self, names: Set[str]) -> None:
        """Any object in the code may be an instance of one of the model's classes."""
        new = names - self.names
        if not new:
            return
        self.names |= new
        for kind in self._classes:
            self._follow_class(kind, new)

    def _follow_function(self, function: FunctionType) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        self._watch(function, "__code__", functools.partial(getattr, function, "__code__"))
        module, is_own = module_of(function), self._is_own(function)
        if not is_own and not _is_model_code(module):
            return
        if is_own or is_edited(function):
            self.own_code.add(f"{function.__qualname__} {code_digest(function.__code__)}")
            self.own_packages.add(package_of(module))
        names = names_in(function.__code__)
        self._follow_methods(names)
        for name in names & function.__globals__.keys():
            value = self._bind(function.__globals__, name)
            if not is_own:
                self._check_global(module, name, value)
            self._follow_value(value, names, label=name if is_own else None)
        if is_own:
            self.own_names |= names
            self._follow_captured(function, names)

    def _follow_captured(self, function: FunctionType, names: Set[str]) -> None:
        """Follow a function's closure and its default arguments."""

        def read(name: str) -> object:
            return captured().get(name)

        def captured() -> dict[str, object]:
            return closure_of(function) | {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}

        for name, value in captured().items():
            self._watch(function, name, functools.partial(read, name))
            self._follow_value(value, names, label=f"{function.__qualname__}.{name}")

    def _follow_value(self, value: object, names: Set[str], label: str | None) -> None:
        """Follow those of its attributes that are in `names`. With a `label`, the model's own code reads it."""
        if isinstance(value, ModuleType):
            self._follow_module(value, names, seen=set())
        elif isinstance(value, type):
            for base in value.__mro__[:-1]:
                self._follow_class(base, names | _SPECIAL_METHODS)
        elif isinstance(value, GeneralInterface) or (isinstance(value, dict) and label is None):
            self._follow_registry(value)
        else:
            self._pending += functions_in(value)
            if label is not None and not isinstance(value, FunctionType | staticmethod | classmethod | property):
                self._own_values[label, id(value)] = value

    def _follow_module(self, module: ModuleType, names: Set[str], seen: set[ModuleType]) -> None:
        seen.add(module)
        is_library = package_of(module.__name__) in LIBRARIES
        if not is_library and not self._is_own_module(module):
            return
        for name in names & vars(module).keys():
            value = self._bind(vars(module), name)
            if isinstance(value, ModuleType):
                if value not in seen:
                    self._follow_module(value, names, seen)
                continue
            if is_library:
                self._check_global(module.__name__, name, value)
            self._follow_value(value, names, label=None if is_library else f"{module.__name__}.{name}")

    def _follow_class(self, kind: type, names: Set[str]) -> None:
        is_library = package_of(kind.__module__) in LIBRARIES
        if not is_library and not self._is_own_module(sys.modules.get(kind.__module__)):
            return
        for name in names & vars(kind).keys():
            if (kind, name) in self._seen_methods:
                continue
            self._seen_methods.add((kind, name))
            value = self._bind(vars(kind), name)
            if is_library:
                self._check_method(kind, name, value)
            if functions := functions_in(value):
                self._pending += functions
            elif not is_library and not name.startswith("__") and not inspect.isdatadescriptor(value):
                self._own_values[f"{kind.__qualname__}.{name}", id(value)] = value

    def _follow_registry(self, registry: Mapping[Any, Any]) -> None:
        def read(key: str) -> object:
            return entry if callable(entry := registry.get(key)) else None  # other entries may be made anew each time

        for key in self._keys:
            functions = functions_in(self._watch(registry, key, functools.partial(read, key)))
            if not all(map(is_trusted, functions)):
                self.patches.append(f"the function registered as {key!r}")
            self._pending += functions

    def _check_global(self, module: str, name: str, value: object) -> None:
        source = _source_of(module)
        foreign = {package_of(module_of(function)) for function in functions_in(value) if not is_trusted(function)}
        if name in source.imported:
            package, original = source.imported[name]
            is_patched = package not in foreign if foreign else _is_other_function(value, original)
        elif name in source.defined:
            is_patched = bool(foreign) or not _is_definition(value, module, name)
        else:  # transformers keeps other packages' kernels in variables, but torch has only its own
            is_patched = bool(foreign) and package_of(module) == "torch"
        is_swapped = module in ("torch", "torch.nn.functional") and _is_other_operator(value, name)
        if is_patched or is_swapped:
            self.patches.append(f"{module}.{name}")

    def _check_method(self, kind: type, name: str, value: object) -> None:
        functions = [function for function in functions_in(value) if not _is_generated(function)]
        qualified = f"{kind.__qualname__}.{name}"
        is_defined = bool(functions) and qualified in _source_of(kind.__module__).defined
        is_stub = kind in (torch.SymInt, torch.SymFloat, torch.SymBool)  # torch fills in their methods on first use
        is_replaced = is_defined and not is_stub and not _is_definition(value, kind.__module__, qualified)
        is_swapped = kind is torch.Tensor and _is_other_operator(value, name)
        if is_replaced or is_swapped or not all(map(is_trusted, functions)):
            self.patches.append(f"{kind.__module__}.{qualified}")

    def _is_own(self, function: FunctionType) -> bool:
        if is_trusted(function) or _is_generated(function):
            return False
        return (
            not is_installed(function.__code__.co_filename) or package_of(module_of(function)) in self._class_packages
        )

    def _is_own_module(self, module: ModuleType | None) -> bool:
        if module is None:  # as for a file that was imported by its path
            return True
        package = package_of(module.__name__)
        if package in sys.stdlib_module_names:
            return False
        return package in self._class_packages or not is_installed(vars(module).get("__file__") or "")

    def _bind(self, namespace: Mapping[str, Any], name: str) -> object:
        return self._watch(namespace, name, functools.partial(namespace.get, name))

    def _watch(self, owner: object, name: str, read: Callable[[], object]) -> object:
        value = read()
        self._bindings[id(owner), name] = read, value
        return value


def _is_model_code(module: str) -> bool:
    """Whether a library's module has a part in what a model computes. The rest of torch only runs operators."""
    return package_of(module) in ("transformers", "peft") or module.startswith("torch.nn.")


def _is_generated(function: FunctionType) -> bool:
    """Whether `dataclasses` wrote the function."""
    return function.__code__.co_qualname.startswith("__create_fn__.")


def _is_definition(value: object, module: str, name: str) -> bool:
    """Whether `value` is what `module` defines as `name`, with any decorators."""
    if isinstance(value, type):
        return value.__qualname__ == name
    if isinstance(value, functools.partial):
        return False
    functions = functions_in(value)
    if not functions:
        return not callable(value) or getattr(value, "__name__", name) == name
    return any((module_of(function), function.__code__.co_qualname) == (module, name) for function in functions)


def _is_other_function(value: object, name: str) -> bool:
    """Whether `value` is a function that its own module does not know as `name`."""
    if not isinstance(value, FunctionType) or value.__name__ == name:
        return False
    return getattr(sys.modules.get(value.__module__), name, None) is not value


def _is_other_operator(value: object, name: str) -> bool:
    """Whether the `name` of one of torch's operators leads to another of them, or to one with bound arguments."""
    if name not in _OPERATORS:
        return False
    if isinstance(value, functools.partial | functools.partialmethod):
        return True
    own_name = getattr(value, "__name__", name)
    return own_name in _OPERATORS and own_name.strip("_") != name.strip("_")


@functools.cache
def _source_of(module: str) -> _Source:
    loader = getattr(getattr(sys.modules.get(module), "__spec__", None), "loader", None)
    code = loader.get_code(module) if loader is not None and hasattr(loader, "get_code") else None
    if code is None:  # written in C
        return _Source(frozenset(), {})
    imported = {}
    package = ""
    instructions = (one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG")
    for first, second in itertools.pairwise(instructions):
        if first.opname == "IMPORT_NAME":
            package = package_of(first.argval)
        elif first.opname == "IMPORT_FROM":
            imported[second.argval] = package, first.argval
    return _Source(frozenset(part.co_qualname for part in nested_code(code)), imported)
