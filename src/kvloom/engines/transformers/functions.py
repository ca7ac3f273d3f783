"""What a callable is made of, and whose code that is."""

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

# Their code is taken to compute what the model's weights and configuration say. A mock is never meant to.
LIBRARIES = frozenset({"torch", "transformers", "peft", "accelerate", "huggingface_hub", "kernels", "kvloom"})
_TRUSTED = LIBRARIES | (sys.stdlib_module_names - {"unittest"})


def functions_in(value: object) -> list[FunctionType]:
    """Return the Python functions that a call of `value` enters, through any decorators, the outermost first."""
    found: dict[int, object] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if id(item) not in found:
            found[id(item)] = item
            pending.extend(_wrapped_by(item))
    return [item for item in found.values() if isinstance(item, FunctionType)]


def module_of(function: FunctionType) -> str:
    """Return the name of the module that defines a function. `__module__` will not do, as a patch may borrow it."""
    return str(function.__globals__.get("__name__"))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_trusted(function: FunctionType) -> bool:
    """Whether a function comes from the source of one of `LIBRARIES` or of Python's own."""
    file = function.__code__.co_filename
    is_from_source = file == function.__globals__.get("__file__") or file.startswith("<frozen ")
    return is_from_source and package_of(module_of(function)) in _TRUSTED


def is_trusted_class(kind: type) -> bool:
    return package_of(kind.__module__) in _TRUSTED


def is_installed(file: str) -> bool:
    """Whether a file belongs to an installed package or to a kernel from the hub, and not to a script or a model."""
    return not {"site-packages", "dist-packages", "snapshots"}.isdisjoint(Path(file).parts)


def is_own_class(kind: type) -> bool:
    """Whether a class comes from a script or a model's files, and not from Python or an installed package."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not is_trusted_class(kind) and not is_installed(file or "")


def is_edited(function: FunctionType) -> bool:
    """Whether a function of transformers is in a file that differs from the release which was installed."""
    return package_of(module_of(function)) == "transformers" and _is_edited(function.__code__.co_filename)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of every function, class and comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that code may read, including by a name in quotes."""
    names: set[str] = set()
    for part in nested_code(code):
        reads = (one for one in dis.get_instructions(part) if one.opname.startswith("LOAD_"))
        names.update(one.argval for one in reads if one.opcode in dis.hasname)
        names.update(text for text in part.co_consts if isinstance(text, str) and text.isidentifier())
    return frozenset(names)


def code_digest(code: CodeType) -> str:
    """Digest what code does, leaving out its file and its line numbers."""
    digest = hashlib.sha256()
    for part in nested_code(code):
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in part.co_consts
            if not isinstance(constant, CodeType)
        ]
        digest.update(repr((part.co_code, part.co_names, part.co_varnames, part.co_freevars, constants)).encode())
    return digest.hexdigest()


def closure_of(function: FunctionType) -> dict[str, object]:
    """Return the variables that a function has captured, by name."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            captured[name] = cell.cell_contents
    return captured


def _wrapped_by(value: object) -> list[object]:
    match value:
        case FunctionType():
            captured = closure_of(value).values()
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
    call = type(value).__call__
    return [call] if isinstance(call, FunctionType) else [getattr(value, "__dict__", {}).get("__wrapped__")]


@functools.cache
def _is_edited(file: str) -> bool:
    digest = hashlib.sha256(Path(file).read_bytes()).digest()
    name = Path(file).relative_to(Path(transformers.__file__).parent.parent).as_posix()
    return _released_digests().get(name) != base64.urlsafe_b64encode(digest).decode().rstrip("=")


@functools.cache
def _released_digests() -> dict[str, str]:
    """Return the digest that the installer recorded for each file of transformers."""
    return {str(file): file.hash.value for file in importlib.metadata.files("transformers") or () if file.hash}
