"""Telling from a hook's source that it only looks.

A hook may act only on early positions or on certain tokens. After a hit those are not computed, so watching the hook
proves nothing. Its source has to show that no input makes it change a tensor, and any doubt is a no.
"""

import ast
import builtins
import functools
import linecache
import logging
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from kvloom.engines.transformers.functions import closure_of, functions_in, is_trusted

_READING_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, getattr, hasattr, id, int, isinstance, len, list, max, min, print),
    *(range, repr, round, set, sorted, str, sum, tuple, type, zip),
)
_READING_MODULES = frozenset({"logging", "math", "time", "torch", "torch.linalg", "torch.nn.functional"})
_READING_METHODS = frozenset({"format", "get", "items", "join", "keys", "values", *dir(torch.Tensor)} - {"backward"})
# Each returns None.
_RECORDING_METHODS = frozenset({"add", "append", "extend", "update", "__setitem__", "debug", "info", "warning"})
_UNKNOWN = object()

_Definition = ast.FunctionDef | ast.Lambda


def only_looks(hook: Callable[..., Any]) -> bool:
    """Whether a hook is a library's, or returns nothing new and writes only to state of its own."""
    bound: list[object] = []
    while isinstance(hook, functools.partial):
        bound = [*hook.args, *bound]
        hook = hook.func
    if not isinstance(hook, FunctionType):
        bound.insert(0, hook.__self__ if isinstance(hook, MethodType) else hook)
    functions = [function for function in functions_in(hook) if not is_trusted(function)]
    return all(_Body(function, bound, callers=()).only_looks() for function in functions[:1])


class _Body:
    """The source of one function, whose first arguments are `bound`. Without `callers`, it is the hook itself."""

    def __init__(self, function: FunctionType, bound: list[object], callers: tuple[FunctionType, ...]) -> None:
        code = function.__code__
        self._function = function
        self._callers = callers
        self._definitions = _definitions_of(code)
        self._parameters = code.co_varnames[len(bound) : code.co_argcount]
        self._bound = dict(zip(code.co_varnames[: code.co_argcount], bound, strict=False))
        self._nodes = [node for definition in self._definitions for node in _nodes_in(definition)]
        self._assigned = {node.id for node in self._nodes if isinstance(node, ast.Name) and _is_written(node)}
        shared = {name for node in self._nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        self._locals = (self._assigned | set(code.co_varnames) | set(code.co_cellvars)) - shared

    def only_looks(self) -> bool:
        return bool(self._definitions) and all(map(self._is_harmless, self._nodes))

    def _is_harmless(self, node: ast.AST) -> bool:
        match node:
            case ast.Return(value=value):
                return bool(self._callers) or self._is_nothing_new(value)
            case ast.AugAssign(target=target):
                return self._is_own_state(target)
            case ast.Attribute(value=owner) | ast.Subscript(value=owner) if _is_written(node):
                return self._is_own_state(owner)
            case ast.Call(func=function, keywords=keywords):
                writes = any(keyword.arg in ("out", "inplace", None) for keyword in keywords)
                return not writes and self._is_harmless_to_call(function)
        return True

    def _is_nothing_new(self, result: ast.expr | None) -> bool:
        match result:
            case None | ast.Constant(value=None):
                return True
            case ast.Name(id=name):  # the output, as it came
                return name in self._parameters[2:3] and name not in self._assigned
            case ast.IfExp(body=first, orelse=second):
                return self._is_nothing_new(first) and self._is_nothing_new(second)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)):
                return method in _RECORDING_METHODS and self._is_container(owner)
            case ast.Call(func=function):
                return self._value_of(function) is print
        return False

    def _is_harmless_to_call(self, callee: ast.expr) -> bool:
        value = self._value_of(callee)
        if isinstance(function := getattr(value, "__func__", value), FunctionType) and not is_trusted(function):
            bound = [value.__self__] if isinstance(value, MethodType) else []
            callers = (*self._callers, self._function)
            return function in callers or _Body(function, bound, callers).only_looks()
        if not isinstance(callee, ast.Attribute):
            return any(value is builtin for builtin in _READING_BUILTINS)
        if callee.attr in _RECORDING_METHODS and self._is_own_state(callee.value):
            return True
        if callee.attr.endswith("_"):  # torch's mark of a method that works in place
            return False
        owner = self._value_of(callee.value)
        return owner.__name__ in _READING_MODULES if isinstance(owner, ModuleType) else callee.attr in _READING_METHODS

    def _is_own_state(self, node: ast.expr) -> bool:
        """Whether an expression starts from a variable that outlives the call, and leads through no module."""
        value = self._value_of(node)
        if isinstance(value, nn.Module | nn.Parameter | ModuleType):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript):
            return self._is_own_state(node.value)
        return value is not _UNKNOWN

    def _is_container(self, node: ast.expr) -> bool:
        """Whether an expression is a list or the like, or an item of a dictionary of them."""
        value = self._value_of(node.value if isinstance(node, ast.Subscript) else node)
        is_builtin = type(value).__module__ in ("builtins", "collections") and value is not _UNKNOWN
        return is_builtin or isinstance(value, logging.Logger)

    def _value_of(self, node: ast.expr) -> Any:
        """Return what a name or a dotted name stands for now, or `_UNKNOWN` if that depends on the call."""
        match node:
            case ast.Name(id=name) if name in self._locals:
                return _UNKNOWN if name in self._assigned else self._bound.get(name, _UNKNOWN)
            case ast.Name(id=name):
                scopes = closure_of(self._function), self._function.__globals__, vars(builtins)
                return next((scope[name] for scope in scopes if name in scope), _UNKNOWN)
            case ast.Attribute(value=owner, attr=name) if (value := self._value_of(owner)) is not _UNKNOWN:
                return getattr(value, name, _UNKNOWN)
        return _UNKNOWN


def _is_written(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _nodes_in(definition: _Definition) -> list[ast.AST]:
    body = [ast.Return(definition.body)] if isinstance(definition, ast.Lambda) else definition.body
    return [node for statement in body for node in ast.walk(statement)]


@functools.lru_cache(256)
def _definitions_of(code: CodeType) -> list[_Definition]:
    """Return each definition that `code` may have been compiled from: none without source, and several on one line."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    found = []
    for node in ast.walk(tree):
        if not isinstance(node, _Definition) or getattr(node, "name", "<lambda>") != code.co_name:
            continue
        first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        parameters = tuple(parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args))
        if first_line == code.co_firstlineno and parameters == code.co_varnames[: code.co_argcount]:
            found.append(node)
    return found
