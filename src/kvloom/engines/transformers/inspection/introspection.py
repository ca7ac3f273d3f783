"""What a Python callable is made of, and whose code that is."""

import base64
import contextlib
import dis
import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType

import transformers
from torch import nn

# Their code is trusted to compute what the model's weights and configuration say.
LIBRARIES = frozenset({"torch", "transformers", "peft", "accelerate", "huggingface_hub", "kernels", "kvloom"})
# So is Python's own, except for a mock, which is never meant to.
_TRUSTED_PACKAGES = LIBRARIES | (sys.stdlib_module_names - {"unittest"})
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages", "snapshots"})


# What a callable is made of


def functions_in(value: object) -> list[FunctionType]:
    """Return the Python functions that a call of `value` enters, through any decorators, the outermost first."""
    found: dict[int, object] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if id(item) not in found:
            found[id(item)] = item
            pending.extend(_callables_wrapped_by(item))
    return [item for item in found.values() if isinstance(item, FunctionType)]


def closure_variables(function: FunctionType) -> dict[str, object]:
    """Return the variables that a function has captured, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            variables[name] = cell.cell_contents
    return variables


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of every function, class and comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(4096)
def names_read_by(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that code may read, including by a name in quotes."""
    names: set[str] = set()
    for part in nested_code(code):
        for instruction in dis.get_instructions(part):
            if instruction.opname.startswith("LOAD_") and instruction.opcode in dis.hasname:
                names.add(instruction.argval)
        names.update(text for text in part.co_consts if isinstance(text, str) and text.isidentifier())
    return frozenset(names)


def code_digest(code: CodeType) -> str:
    """Return a digest of what code does, which leaves out its file and its line numbers."""
    digest = hashlib.sha256()
    for part in nested_code(code):
        # A set is sorted, as its order differs from one process to the next.
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in part.co_consts
            if not isinstance(constant, CodeType)
        ]
        digest.update(repr((part.co_code, part.co_names, part.co_varnames, part.co_freevars, constants)).encode())
    return digest.hexdigest()


def _callables_wrapped_by(value: object) -> list[object]:
    """Return what a call of `value` may be passed on to, one level down."""
    match value:
        case FunctionType():
            captured = closure_variables(value).values()
            return [item for item in captured if isinstance(item, FunctionType | MethodType | functools.partial)]
        case MethodType() | staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.partial() | functools.partialmethod() | functools.cached_property():
            return [value.func]
        case nn.Module():
            return [type(value).forward]
    if isinstance(value, type) or not callable(value):
        return []
    call_method = type(value).__call__
    if isinstance(call_method, FunctionType):
        return [call_method]
    return [getattr(value, "__dict__", {}).get("__wrapped__")]  # a wrapper that is written in C, such as lru_cache's


# Whose code it is


def defining_module(function: FunctionType) -> str:
    """Return the name of the module that defines a function. `__module__` will not do, as a patch may borrow it."""
    return str(function.__globals__.get("__name__"))


def package_of(module: str) -> str:
    """Return the top-level package in a module's name."""
    return module.partition(".")[0]


def is_library_function(function: FunctionType) -> bool:
    """Return whether a function comes from the source of one of `LIBRARIES`, or of Python's own."""
    file = function.__code__.co_filename
    is_from_source = file == function.__globals__.get("__file__") or file.startswith("<frozen ")
    return is_from_source and package_of(defining_module(function)) in _TRUSTED_PACKAGES


def is_library_callable(value: object) -> bool:
    """Return whether a call of `value` enters only library functions."""
    return all(map(is_library_function, functions_in(value)))


def is_library_class(cls: type) -> bool:
    """Return whether a class is defined by one of `LIBRARIES`, or by Python."""
    return package_of(cls.__module__) in _TRUSTED_PACKAGES


def is_own_class(cls: type) -> bool:
    """Return whether a class comes from a script or a model's files, and not from Python or an installed package."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return not is_library_class(cls) and not is_installed_file(file or "")


def is_installed_file(file: str) -> bool:
    """Return whether a file is in an installed package or a kernel from the hub, and not a script's or a model's."""
    return not _INSTALL_FOLDERS.isdisjoint(Path(file).parts)


def is_dataclass_generated(function: FunctionType) -> bool:
    """Return whether `dataclasses` wrote the function."""
    return function.__code__.co_qualname.startswith("__create_fn__.")


def is_in_edited_transformers_file(function: FunctionType) -> bool:
    """Return whether a function of transformers is in a file that differs from the release which was installed."""
    is_in_transformers = package_of(defining_module(function)) == "transformers"
    return is_in_transformers and _differs_from_release(function.__code__.co_filename)


@functools.cache
def _differs_from_release(file: str) -> bool:
    digest = hashlib.sha256(Path(file).read_bytes()).digest()
    name = Path(file).relative_to(Path(transformers.__file__).parent.parent).as_posix()
    return _released_digests().get(name) != base64.urlsafe_b64encode(digest).decode().rstrip("=")


@functools.cache
def _released_digests() -> dict[str, str]:
    """Return the digest that the installer recorded for each file of transformers."""
    return {str(file): file.hash.value for file in importlib.metadata.files("transformers") or () if file.hash}
