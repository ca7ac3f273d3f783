"""The code that a model's forward pass can reach, found by following names from its `forward`.

Nothing is run. The walk takes each name that a function may read, and follows it in that function's globals and in
all of the model's classes. On the way it collects the model's own code, and asks patches.py about each library name.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

from transformers.utils.generic import GeneralInterface

from kvloom.engines.transformers.inspection.introspection import (
    LIBRARIES,
    closure_variables,
    code_digest,
    defining_module,
    functions_in,
    is_dataclass_generated,
    is_in_edited_transformers_file,
    is_installed_file,
    is_library_class,
    is_library_function,
    names_read_by,
    package_of,
)
from kvloom.engines.transformers.inspection.patches import ARITHMETIC_METHODS, is_global_patched, is_method_patched

# These are called without being named.
_IMPLICIT_METHODS = frozenset({"__call__", "__getattr__", "forward", *ARITHMETIC_METHODS})


class ReachableCode:
    """All that can be reached from the `methods` of `classes`, and from any `functions`.

    Of a registry, such as that of attention functions, it follows only `registry_keys`. The functions of a model that
    is no library's, such as remote code, are its own code, and no patch.
    """

    def __init__(
        self,
        *,
        classes: Iterable[type] = (),
        methods: Iterable[str] = (),
        functions: Iterable[FunctionType] = (),
        registry_keys: Iterable[str] = (),
    ) -> None:
        self.names: set[str] = set()  # every global and attribute that the code may read
        self.own_names: set[str] = set()  # those of them that the model's own code may read
        self.patched_names: list[str] = []
        self.own_function_digests: set[str] = set()  # of each function that no release of a library vouches for
        self.own_packages: set[str] = set()  # where those functions come from
        self._own_values: dict[tuple[str, int], object] = {}  # by label and id

        self._class_namespaces = {base: vars(base) for cls in classes for base in _bases_of(cls)}
        self._own_class_packages = {
            package_of(cls.__module__) for cls in self._class_namespaces if not is_library_class(cls)
        }
        self._registry_keys = set(registry_keys)
        self._pending_functions = list(functions)
        self._seen_functions: set[FunctionType] = set()
        self._seen_members: set[tuple[type, str]] = set()

        # For `is_current`: by owner and name, how to read each name that was followed, and what it led to.
        self._bindings: dict[tuple[int, str], tuple[Callable[[], object], object]] = {}
        self._namespace_sizes = [(namespace, len(namespace)) for namespace in self._class_namespaces.values()]

        self._follow_in_model_classes(set(methods) | _IMPLICIT_METHODS)
        while self._pending_functions:
            self._follow_function(self._pending_functions.pop())
        for cls, namespace in self._class_namespaces.items():
            if is_library_class(cls) and "__init__" in namespace:
                self._check_method(cls, "__init__", self._read_name(namespace, "__init__"))

    @property
    def own_values(self) -> list[tuple[str, object]]:
        """The data that the model's own code names, each with its label."""
        return [(label, value) for (label, _), value in self._own_values.items()]

    def is_current(self) -> bool:
        """Return whether no class has gained a name, and every name that was followed leads to the same object."""
        if any(len(namespace) != size for namespace, size in self._namespace_sizes):
            return False
        return all(read() is value for read, value in self._bindings.values())

    def _follow_in_model_classes(self, names: Set[str]) -> None:
        """Follow names in all of the model's classes, as any object in the code may be an instance of one."""
        new_names = names - self.names
        if not new_names:
            return
        self.names |= new_names
        for cls in self._class_namespaces:
            self._follow_class(cls, new_names)

    def _follow_function(self, function: FunctionType) -> None:
        if function in self._seen_functions:
            return
        self._seen_functions.add(function)
        self._read_and_watch(function, "__code__", functools.partial(getattr, function, "__code__"))
        module = defining_module(function)
        is_own = self._is_own_function(function)
        if not is_own and not _is_modelling_module(module):
            return
        if is_own or is_in_edited_transformers_file(function):
            self.own_function_digests.add(f"{function.__qualname__} {code_digest(function.__code__)}")
            self.own_packages.add(package_of(module))

        names = names_read_by(function.__code__)
        self._follow_in_model_classes(names)
        for name in names & function.__globals__.keys():
            value = self._read_name(function.__globals__, name)
            if is_own:
                self._follow_value(value, names, own_label=name)
            else:
                self._check_global(module, name, value)
                self._follow_value(value, names)
        if is_own:
            self.own_names |= names
            self._follow_captured_values(function, names)

    def _follow_captured_values(self, function: FunctionType, names: Set[str]) -> None:
        """Follow an own function's closure and its default arguments."""
        for name, value in _captured_values(function).items():
            self._read_and_watch(function, name, functools.partial(_read_captured_value, function, name))
            self._follow_value(value, names, own_label=f"{function.__qualname__}.{name}")

    def _follow_value(self, value: object, names: Set[str], own_label: str | None = None) -> None:
        """Follow a value, and those of its attributes that are in `names`.

        `own_label` is given if own code reads the value. Data then goes into the fingerprint under that label.
        """
        if isinstance(value, ModuleType):
            self._follow_module(value, names, seen=set())
        elif isinstance(value, type):
            for base in _bases_of(value):
                self._follow_class(base, names | _IMPLICIT_METHODS)
        elif isinstance(value, GeneralInterface) or (isinstance(value, dict) and own_label is None):
            self._follow_registry(value)
        else:
            self._pending_functions += functions_in(value)
            is_only_code = isinstance(value, FunctionType | staticmethod | classmethod | property)
            if own_label is not None and not is_only_code:
                self._own_values[own_label, id(value)] = value

    def _follow_module(self, module: ModuleType, names: Set[str], seen: set[ModuleType]) -> None:
        seen.add(module)
        is_library = package_of(module.__name__) in LIBRARIES
        if not is_library and not self._is_own_module(module):
            return
        for name in names & vars(module).keys():
            value = self._read_name(vars(module), name)
            if isinstance(value, ModuleType):
                if value not in seen:
                    self._follow_module(value, names, seen)
            elif is_library:
                self._check_global(module.__name__, name, value)
                self._follow_value(value, names)
            else:
                self._follow_value(value, names, own_label=f"{module.__name__}.{name}")

    def _follow_class(self, cls: type, names: Set[str]) -> None:
        is_library = package_of(cls.__module__) in LIBRARIES
        if not is_library and not self._is_own_module(sys.modules.get(cls.__module__)):
            return
        for name in names & vars(cls).keys():
            if (cls, name) in self._seen_members:
                continue
            self._seen_members.add((cls, name))
            value = self._read_name(vars(cls), name)
            if is_library:
                self._check_method(cls, name, value)
            if functions := functions_in(value):
                self._pending_functions += functions
            elif not is_library and not name.startswith("__") and not inspect.isdatadescriptor(value):
                self._own_values[f"{cls.__qualname__}.{name}", id(value)] = value

    def _follow_registry(self, registry: Mapping[Any, Any]) -> None:
        for key in self._registry_keys:
            entry = self._read_and_watch(registry, key, functools.partial(_read_callable_entry, registry, key))
            functions = functions_in(entry)
            if not all(map(is_library_function, functions)):
                self.patched_names.append(f"the function registered as {key!r}")
            self._pending_functions += functions

    def _check_global(self, module: str, name: str, value: object) -> None:
        if is_global_patched(module, name, value):
            self.patched_names.append(f"{module}.{name}")

    def _check_method(self, cls: type, name: str, value: object) -> None:
        if is_method_patched(cls, name, value):
            self.patched_names.append(f"{cls.__module__}.{cls.__qualname__}.{name}")

    def _is_own_function(self, function: FunctionType) -> bool:
        """Return whether a function is from a script, a model's files, or the package of one of the model's classes."""
        if is_library_function(function) or is_dataclass_generated(function):
            return False
        if not is_installed_file(function.__code__.co_filename):
            return True
        return package_of(defining_module(function)) in self._own_class_packages

    def _is_own_module(self, module: ModuleType | None) -> bool:
        """Return whether a module is a script, one of a model's files, or in the package of one of its classes."""
        if module is None:  # as for a file that was imported by its path
            return True
        package = package_of(module.__name__)
        if package in sys.stdlib_module_names:
            return False
        return package in self._own_class_packages or not is_installed_file(vars(module).get("__file__") or "")

    def _read_name(self, namespace: Mapping[str, Any], name: str) -> object:
        """Return what a name leads to, and have `is_current` watch it."""
        return self._read_and_watch(namespace, name, functools.partial(namespace.get, name))

    def _read_and_watch(self, owner: object, name: str, read: Callable[[], object]) -> object:
        """Return `read()`, and have `is_current` check that it still gives that object."""
        value = read()
        self._bindings[id(owner), name] = read, value
        return value


def _bases_of(cls: type) -> tuple[type, ...]:
    """Return a class and its bases, without `object`."""
    return cls.__mro__[:-1]


def _is_modelling_module(module: str) -> bool:
    """Return whether a library's module has a part in what a model computes. The rest of torch only runs operators."""
    return package_of(module) in ("transformers", "peft") or module.startswith("torch.nn.")


def _captured_values(function: FunctionType) -> dict[str, object]:
    return closure_variables(function) | {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}


def _read_captured_value(function: FunctionType, name: str) -> object:
    return _captured_values(function).get(name)


def _read_callable_entry(registry: Mapping[Any, Any], key: str) -> object:
    """Return a registry's entry if it is callable. Any other may be made anew each time, and would look replaced."""
    entry = registry.get(key)
    return entry if callable(entry) else None
