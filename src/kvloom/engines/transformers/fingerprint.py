"""Who a model in memory is: its tensors, its configuration, its modules' attributes, and any code of its own.

PEFT layers are looked through. The model under them has the fingerprint that it would have alone, and the
adapters in use have one of their own, in which their names play no part.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvloom.core.fingerprint import fingerprint, normalise_config
from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.attributes import StockModel
from kvloom.engines.transformers.code import ModelCode
from kvloom.engines.transformers.digests import Digests
from kvloom.engines.transformers.functions import is_trusted_class
from kvloom.engines.transformers.values import Describer, Unreadable

# Each changes a token's KV by its weights alone. Others add tokens, or look ahead in the prompt.
_PEFT_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
_PEFT_MODULES = tuple(f"peft.tuners.{name.lower()}." for name in _PEFT_TYPES)
_PLAIN = (int, float, str, FunctionType, BuiltinFunctionType)
_NOT_ABOUT_KV = frozenset({"training", "gradient_checkpointing"})


@dataclass(frozen=True, slots=True)
class Identity:
    fingerprint: str
    adapter: str | None
    training: bool
    versions: int  # moves when weights were changed and then changed back
    has_own_code: bool
    is_published: bool  # its code is the libraries' and its checkpoint's, so it may be known by that checkpoint too
    former: str | None  # what the first release stored its KV under, if that differs and names no other model now


@dataclass(slots=True)
class _Content:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    modules: dict[str, nn.Module] = field(default_factory=dict)


def unwrap(model: nn.Module) -> Any:
    """The transformers model inside PEFT's and torch.compile's wrappers."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PreTrainedModel):
        return model
    if not type(model).__module__.startswith("peft."):
        raise Bypass("model", f"{type(model).__name__} is not a transformers model")
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type not in _PEFT_TYPES:
            raise Bypass("adapter", f"{type(config).__name__} adapters are not supported")
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


class Identifier:
    """Identifies a model on every request. It keeps what is slow to work out, for as long as that holds."""

    def __init__(self) -> None:
        self._digests = Digests()
        self._code: ModelCode | None = None
        self._stock: tuple[object, StockModel] | None = None

    def identify(self, model: Any) -> Identity:
        """Raises `Bypass` if no fingerprint can say what the model computes."""
        base, adapter = _Content(), _Content()
        base.settings["config"] = normalise_config(model.config.to_dict())
        _collect(model, "", base, adapter)
        code = self._code_of(model)
        code.check(model)
        digests = self._digests.of(base.tensors | adapter.tensors)

        def fingerprint_of(content: _Content) -> str:
            return fingerprint({name: digests[name] for name in content.tensors}, content.settings)

        describer = Describer(model, self._digests.of_one)
        own_modules = {path: module for path, module in adapter.modules.items() if not is_trusted_class(type(module))}
        try:
            own_code = describer.describe_own_code(code.reach)
            stock = self._stock_of(model, code, config=describer.describe(model.config))
        except Unreadable as why:
            raise Bypass("weights", f"the content of a value that the model's code reads is unknown: {why}") from None
        differences = stock.compare(base.modules | own_modules, describer)
        current = plain = fingerprint_of(base)
        if own_code or differences.attributes:
            current = fingerprint({}, {"model": plain, "code": own_code, "attributes": differences.attributes})
        has_former = current != plain and differences.is_extended and not differences.is_edited
        return Identity(
            fingerprint=current,
            adapter=fingerprint_of(adapter) if adapter.settings else None,
            training=any(module.training for module in model.modules()),
            versions=sum(weight._version for weight in model.parameters() if not weight.is_inference()),
            has_own_code=bool(own_code),
            is_published=code.is_published,
            former=plain if has_former else None,
        )

    def close(self) -> None:
        self._digests.close()

    def _code_of(self, model: Any) -> ModelCode:
        code = self._code
        if code is None or not code.is_current(model):
            code = self._code = ModelCode(model)
        return code

    def _stock_of(self, model: Any, code: ModelCode, config: object) -> StockModel:
        subject = type(model), config, code.reach.names, code.reach.own_names
        known = self._stock
        if known is None or known[0] != subject:
            known = self._stock = subject, StockModel(model, code.reach)
        return known[1]


def _collect(module: Any, path: str, into: _Content, adapter: _Content) -> None:
    kind = type(module)
    if kind.__module__.startswith("torch.ao."):
        raise Bypass("weights", f"{path} is quantised, so its content is unknown")
    if into is not adapter and kind.__module__.startswith("peft."):
        _collect(_look_through(module, path, adapter), path, into, adapter)
        return
    plain = _plain_attributes(module)
    if isinstance(module, PreTrainedModel):  # its text and switches say where it came from, and how it was loaded
        plain = {name: value for name, value in plain.items() if not isinstance(value, str | bool)}
        plain["attention"] = module.config._attn_implementation  # some ignore a soft cap or a window
    into.settings[f"{path}/"] = [kind.__name__, _code(kind.forward), plain]
    into.modules[path] = module
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None:
            into.tensors[f"{path}/{name}"] = tensor
    for name, child in module._modules.items():
        if child is not None:
            _collect(child, f"{path}/{name}", into, adapter)


def _look_through(layer: Any, path: str, adapter: _Content) -> nn.Module:
    """Add what a PEFT layer has in use to `adapter`, and return the module that it wraps."""
    kind = type(layer)
    saves_modules = kind.__name__ == "ModulesToSaveWrapper"
    if not saves_modules and not kind.__module__.startswith(_PEFT_MODULES):
        raise Bypass("adapter", f"{kind.__name__} layers are not supported")
    merged = not saves_modules and layer.merged  # and so part of the model's weights
    if merged and layer.disable_adapters:
        raise Bypass("adapter", "a merged adapter is disabled, so the next forward pass will change the weights")
    for number, name in enumerate([] if merged or layer.disable_adapters else layer.active_adapters):
        for attribute, by_name in (vars(layer) | layer._modules).items():
            if not isinstance(by_name, Mapping | nn.ModuleDict | nn.ParameterDict) or name not in by_name:
                continue
            if attribute.startswith("_") or attribute == "kwargs":
                continue
            value, place = by_name[name], f"{path}#{number}/{attribute}"
            adapter.settings[f"{path}#"] = [kind.__module__, kind.__name__, _plain_attributes(layer)]
            if isinstance(value, nn.Module):
                _collect(value, place, adapter, adapter)
            elif isinstance(value, torch.Tensor):
                adapter.tensors[place] = value
            elif attribute != "lora_variant":
                adapter.settings[place] = value
            elif not type(value).__name__.startswith("Dora"):
                raise Bypass("adapter", f"LoRA's {type(value).__name__} is not supported")
    wrapped: nn.Module = layer.original_module if saves_modules else layer.base_layer
    return wrapped


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Such as an attention layer's `scaling`, which a user can change without the configuration."""
    return {
        name: _code(value) if callable(value) else value
        for name, value in vars(module).items()
        if name[0] != "_" and isinstance(value, _PLAIN) and name not in _NOT_ABOUT_KV
    }


def _code(function: Any) -> str:
    """Where a function was defined. Its own name will not do, as a patch may borrow that of what it replaces."""
    code = getattr(function, "__code__", None)
    if code is None:
        return str(getattr(function, "__qualname__", type(function).__name__))
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    body = f"{code.co_code.hex()}{code.co_names}{constants}" if code.co_name == "<lambda>" else ""
    return f"{function.__globals__.get('__name__')}.{code.co_qualname}{body}"
