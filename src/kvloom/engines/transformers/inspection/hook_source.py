"""Telling from a forward hook's source that it is read-only.

A hook may act only on early positions or on certain tokens. After a hit those are not computed, so watching the hook
proves nothing. Its source has to show that no input makes it change a tensor, and anything unclear counts as a write.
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

from kvloom.engines.transformers.inspection.introspection import closure_variables, functions_in, is_library_function

_READ_ONLY_BUILTINS = (
    *(bool, dict, float, int, list, set, str, tuple, type),
    *(abs, all, any, enumerate, len, max, min, range, round, sorted, sum, zip),
    *(getattr, hasattr, id, isinstance, print, repr),
)
_READ_ONLY_MODULES = frozenset({"logging", "math", "time", "torch", "torch.linalg", "torch.nn.functional"})
_READ_ONLY_METHODS = frozenset({"format", "get", "items", "join", "keys", "values", *dir(torch.Tensor)} - {"backward"})
# With these, a hook adds to its own containers or logs. Each returns None.
_RECORDING_METHODS = frozenset({"add", "append", "extend", "update", "__setitem__", "debug", "info", "warning"})
_WRITING_KEYWORDS = ("out", "inplace", None)  # None is `**kwargs`, which may have either
_UNKNOWN = object()  # the value of an expression that depends on the call

_FunctionNode = ast.FunctionDef | ast.Lambda


def is_read_only_hook(hook: Callable[..., Any]) -> bool:
    """Return whether a hook is a library's, or returns nothing new and writes only to state of its own."""
    bound_arguments: list[object] = []
    while isinstance(hook, functools.partial):
        bound_arguments = [*hook.args, *bound_arguments]
        hook = hook.func
    if isinstance(hook, MethodType):
        bound_arguments.insert(0, hook.__self__)
    elif not isinstance(hook, FunctionType):  # an object with `__call__`
        bound_arguments.insert(0, hook)
    own_functions = [function for function in functions_in(hook) if not is_library_function(function)]
    if not own_functions:
        return True
    return _FunctionSource(own_functions[0], bound_arguments, callers=()).is_read_only()


class _FunctionSource:
    """The source of a hook, or of a function that it calls through `callers`. Its first arguments may be known."""

    def __init__(
        self, function: FunctionType, bound_arguments: list[object], callers: tuple[FunctionType, ...]
    ) -> None:
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        self._function = function
        self._callers = callers
        self._bound_arguments = dict(zip(parameters, bound_arguments, strict=False))
        unbound_parameters = parameters[len(bound_arguments) :]  # for a hook: module, args, output
        self._output_parameter = unbound_parameters[2] if len(unbound_parameters) > 2 else None

        definitions = _find_definitions(code)
        self._has_source = bool(definitions)
        self._nodes = [node for definition in definitions for node in _body_nodes(definition)]
        self._assigned_names: set[str] = set()
        outer_names: set[str] = set()
        for node in self._nodes:
            if isinstance(node, ast.Name) and _is_written(node):
                self._assigned_names.add(node.id)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                outer_names.update(node.names)
        self._local_names = {*self._assigned_names, *code.co_varnames, *code.co_cellvars} - outer_names

    def is_read_only(self) -> bool:
        """Return whether there is source, and no part of it can change what the model computes."""
        return self._has_source and all(map(self._is_harmless, self._nodes))

    def _is_harmless(self, node: ast.AST) -> bool:
        match node:
            case ast.Return(value=value):
                is_hook_itself = not self._callers
                return not is_hook_itself or self._returns_nothing_new(value)
            case ast.AugAssign(target=target):
                return self._is_own_state(target)
            case ast.Attribute(value=owner) | ast.Subscript(value=owner) if _is_written(node):
                return self._is_own_state(owner)
            case ast.Call(func=callee, keywords=keywords):
                may_write = any(keyword.arg in _WRITING_KEYWORDS for keyword in keywords)
                return not may_write and self._is_harmless_to_call(callee)
        return True

    def _returns_nothing_new(self, result: ast.expr | None) -> bool:
        """Return whether a hook's result is None, or the module's output as it came."""
        match result:
            case None | ast.Constant(value=None):
                return True
            case ast.Name(id=name):
                return name == self._output_parameter and name not in self._assigned_names
            case ast.IfExp(body=if_true, orelse=if_false):
                return self._returns_nothing_new(if_true) and self._returns_nothing_new(if_false)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)):
                return method in _RECORDING_METHODS and self._is_container_or_logger(owner)
            case ast.Call(func=callee):
                return self._evaluate(callee) is print
        return False

    def _is_harmless_to_call(self, callee: ast.expr) -> bool:
        value = self._evaluate(callee)
        function = getattr(value, "__func__", value)
        if isinstance(function, FunctionType) and not is_library_function(function):
            callers = (*self._callers, self._function)
            if function in callers:  # a recursive call, whose source is being read already
                return True
            bound_arguments = [value.__self__] if isinstance(value, MethodType) else []
            return _FunctionSource(function, bound_arguments, callers).is_read_only()

        if not isinstance(callee, ast.Attribute):
            return any(value is builtin for builtin in _READ_ONLY_BUILTINS)
        if callee.attr in _RECORDING_METHODS and self._is_own_state(callee.value):
            return True
        if callee.attr.endswith("_"):  # torch's mark of a method that works in place
            return False
        owner = self._evaluate(callee.value)
        if isinstance(owner, ModuleType):
            return owner.__name__ in _READ_ONLY_MODULES
        return callee.attr in _READ_ONLY_METHODS

    def _is_own_state(self, node: ast.expr) -> bool:
        """Return whether an expression starts from a variable that outlives the call, and leads through no module."""
        value = self._evaluate(node)
        if isinstance(value, nn.Module | nn.Parameter | ModuleType):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript):
            return self._is_own_state(node.value)
        return value is not _UNKNOWN

    def _is_container_or_logger(self, node: ast.expr) -> bool:
        """Return whether an expression is a logger, a list or the like, or an item of a dictionary of them."""
        value = self._evaluate(node.value if isinstance(node, ast.Subscript) else node)
        is_container = value is not _UNKNOWN and type(value).__module__ in ("builtins", "collections")
        return is_container or isinstance(value, logging.Logger)

    def _evaluate(self, node: ast.expr) -> Any:
        """Return what a name or a dotted name stands for now, or `_UNKNOWN` if that depends on the call."""
        match node:
            case ast.Name(id=name) if name in self._local_names:
                return _UNKNOWN if name in self._assigned_names else self._bound_arguments.get(name, _UNKNOWN)
            case ast.Name(id=name):
                for scope in (closure_variables(self._function), self._function.__globals__, vars(builtins)):
                    if name in scope:
                        return scope[name]
            case ast.Attribute(value=owner_node, attr=name):
                owner = self._evaluate(owner_node)
                if owner is not _UNKNOWN:
                    return getattr(owner, name, _UNKNOWN)
        return _UNKNOWN


def _is_written(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _body_nodes(definition: _FunctionNode) -> list[ast.AST]:
    """Return every node in a function's body. That of a lambda counts as a return statement."""
    body = [ast.Return(definition.body)] if isinstance(definition, ast.Lambda) else definition.body
    return [node for statement in body for node in ast.walk(statement)]


@functools.lru_cache(256)
def _find_definitions(code: CodeType) -> list[_FunctionNode]:
    """Return each definition that `code` may have been compiled from: none without source, and several on one line."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    definitions = []
    for node in ast.walk(tree):
        if not isinstance(node, _FunctionNode) or getattr(node, "name", "<lambda>") != code.co_name:
            continue
        first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        parameters = tuple(parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args))
        if first_line == code.co_firstlineno and parameters == code.co_varnames[: code.co_argcount]:
            definitions.append(node)
    return definitions
