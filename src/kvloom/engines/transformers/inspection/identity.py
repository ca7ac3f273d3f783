"""The identity of a model in memory: its tensors, its configuration, its modules' attributes, and any own code.

PEFT layers are looked through. The model under them has the fingerprint that it would have alone, and the active
adapters have one of their own, in which their names play no part.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvloom.core.fingerprint import compute_fingerprint, normalise_config
from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.inspection.introspection import is_library_class
from kvloom.engines.transformers.inspection.model_code import ModelCode
from kvloom.engines.transformers.inspection.module_attributes import StockModel
from kvloom.engines.transformers.inspection.tensor_digests import TensorDigests
from kvloom.engines.transformers.inspection.value_describer import UnreadableValue, ValueDescriber

# Each changes a token's KV by its weights alone. Others add tokens, or look ahead in the prompt.
_SUPPORTED_PEFT_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
_SUPPORTED_PEFT_PACKAGES = tuple(f"peft.tuners.{name.lower()}." for name in _SUPPORTED_PEFT_TYPES)
_SIMPLE_TYPES = (int, float, str, FunctionType, BuiltinFunctionType)
_IGNORED_ATTRIBUTES = frozenset({"training", "gradient_checkpointing"})


@dataclass(frozen=True, slots=True)
class ModelIdentity:
    """What a model computes. Two that are equal show that it did not change in between."""

    fingerprint: str
    adapter: str | None  # the fingerprint of the active PEFT adapters
    is_training: bool
    weight_versions: int  # grows even when weights are changed and then changed back
    has_own_code: bool
    is_published: bool  # its code is the libraries' and its checkpoint's, so it may be known by that checkpoint too
    legacy_fingerprint: str | None  # what the first release stored its KV under, if that differs and is no other's now


@dataclass(slots=True)
class _ModelContent:
    """What goes into the fingerprint of a base model or of its adapters, by paths such as "/model/layers/0"."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    modules: dict[str, nn.Module] = field(default_factory=dict)

    def hash(self, digests: Mapping[str, bytes]) -> str:
        """Return the fingerprint of the tensors and settings. `digests` has at least these tensors."""
        return compute_fingerprint({path: digests[path] for path in self.tensors}, self.settings)


def unwrap_model(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside PEFT's and torch.compile's wrappers, or raise `Bypass`."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PreTrainedModel):
        return model
    if not type(model).__module__.startswith("peft."):
        raise Bypass("model", f"{type(model).__name__} is not a transformers model")
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type not in _SUPPORTED_PEFT_TYPES:
            raise Bypass("adapter", f"{type(config).__name__} adapters are not supported")
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


class ModelIdentifier:
    """Identifies a model on every call. It keeps what is slow to work out, for as long as that stays true."""

    def __init__(self) -> None:
        self._digests = TensorDigests()
        self._code: ModelCode | None = None
        self._stock_model: tuple[object, StockModel] | None = None  # with all that it was built from

    def identify(self, model: PreTrainedModel) -> ModelIdentity:
        """Return the model's identity, or raise `Bypass` if no fingerprint can say what it computes."""
        base = _ModelContent()
        adapter = _ModelContent()
        base.settings["config"] = normalise_config(model.config.to_dict())
        _collect_module(model, "", base, adapter)
        code = self._code_of(model)
        code.check_unpatched(model)
        digests = self._digests.digest_all(base.tensors | adapter.tensors)

        describer = ValueDescriber(model, self._digests.digest_attribute)
        try:
            own_code = describer.describe_own_code(code.reachable)
            stock_model = self._stock_model_of(model, code, describer.describe(model.config))
        except UnreadableValue as error:
            raise Bypass("weights", f"the content of a value that the model's code reads is unknown: {error}") from None
        own_adapter_modules = {
            path: module for path, module in adapter.modules.items() if not is_library_class(type(module))
        }
        differences = stock_model.compare(base.modules | own_adapter_modules, describer)

        base_fingerprint = base.hash(digests)
        full_fingerprint = base_fingerprint
        legacy_fingerprint = None
        if own_code or differences.attributes:
            extras = {"model": base_fingerprint, "code": own_code, "attributes": differences.attributes}
            full_fingerprint = compute_fingerprint({}, extras)
            # The first release hashed no extras. Without a custom module, that fingerprint is the stock model's too.
            if differences.has_custom_module and not differences.has_edited_stock_module:
                legacy_fingerprint = base_fingerprint
        return ModelIdentity(
            fingerprint=full_fingerprint,
            adapter=adapter.hash(digests) if adapter.settings else None,
            is_training=any(module.training for module in model.modules()),
            weight_versions=sum(weight._version for weight in model.parameters() if not weight.is_inference()),
            has_own_code=bool(own_code),
            is_published=code.is_published,
            legacy_fingerprint=legacy_fingerprint,
        )

    def close(self) -> None:
        """End the threads that digest the weights."""
        self._digests.close()

    def _code_of(self, model: PreTrainedModel) -> ModelCode:
        code = self._code  # read once, as another thread may replace it
        if code is None or not code.is_current(model):
            code = ModelCode(model)
            self._code = code
        return code

    def _stock_model_of(self, model: PreTrainedModel, code: ModelCode, config_description: object) -> StockModel:
        built_from = type(model), config_description, code.reachable.names, code.reachable.own_names
        if self._stock_model:
            last_built_from, stock_model = self._stock_model
            if last_built_from == built_from:
                return stock_model
        stock_model = StockModel(model, code.reachable)
        self._stock_model = built_from, stock_model
        return stock_model


def _collect_module(module: nn.Module, path: str, content: _ModelContent, adapter: _ModelContent) -> None:
    """Add a module and its children to `content`, and what PEFT's layers among them contribute to `adapter`."""
    module_class = type(module)
    if module_class.__module__.startswith("torch.ao."):
        raise Bypass("weights", f"{path} is quantised, so its content is unknown")
    if content is not adapter and module_class.__module__.startswith("peft."):
        wrapped_module = _collect_peft_layer(module, path, adapter)
        _collect_module(wrapped_module, path, content, adapter)
        return

    attributes = _simple_attributes(module)
    if isinstance(module, PreTrainedModel):
        # A model's strings and switches say only where it came from, and how it was loaded.
        attributes = {name: value for name, value in attributes.items() if not isinstance(value, str | bool)}
        attributes["attention"] = module.config._attn_implementation  # some ignore a soft cap or a window
    content.settings[f"{path}/"] = [module_class.__name__, _describe_function(module_class.forward), attributes]
    content.modules[path] = module
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None:
            content.tensors[f"{path}/{name}"] = tensor
    for name, child in module._modules.items():
        if child is not None:
            _collect_module(child, f"{path}/{name}", content, adapter)


def _collect_peft_layer(layer: Any, path: str, adapter: _ModelContent) -> nn.Module:
    """Add a PEFT layer's active adapters to `adapter`, and return the module that the layer wraps."""
    layer_class = type(layer)
    is_modules_to_save = layer_class.__name__ == "ModulesToSaveWrapper"
    if not is_modules_to_save and not layer_class.__module__.startswith(_SUPPORTED_PEFT_PACKAGES):
        raise Bypass("adapter", f"{layer_class.__name__} layers are not supported")
    is_merged = not is_modules_to_save and layer.merged  # and so a part of the base model's weights
    if is_merged and layer.disable_adapters:
        raise Bypass("adapter", "a merged adapter is disabled, so the next forward pass will change the weights")
    if not is_merged and not layer.disable_adapters:
        for number, adapter_name in enumerate(layer.active_adapters):
            _collect_active_adapter(layer, path, number, adapter_name, adapter)
    wrapped_module: nn.Module = layer.original_module if is_modules_to_save else layer.base_layer
    return wrapped_module


def _collect_active_adapter(layer: nn.Module, path: str, number: int, name: str, adapter: _ModelContent) -> None:
    """Add all that a PEFT layer keeps under an adapter's `name`. Its `number` in the layer stands for the name."""
    layer_class = type(layer)
    for attribute, by_adapter in (vars(layer) | layer._modules).items():
        if not isinstance(by_adapter, Mapping | nn.ModuleDict | nn.ParameterDict) or name not in by_adapter:
            continue
        if attribute.startswith("_") or attribute == "kwargs":
            continue
        adapter.settings[f"{path}#"] = [layer_class.__module__, layer_class.__name__, _simple_attributes(layer)]
        value = by_adapter[name]
        value_path = f"{path}#{number}/{attribute}"
        if isinstance(value, nn.Module):
            _collect_module(value, value_path, adapter, adapter)
        elif isinstance(value, torch.Tensor):
            adapter.tensors[value_path] = value
        elif attribute != "lora_variant":
            adapter.settings[value_path] = value
        elif not type(value).__name__.startswith("Dora"):
            raise Bypass("adapter", f"LoRA's {type(value).__name__} is not supported")


def _simple_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's public numbers, strings and functions.

    A user can change one, such as an attention layer's `scaling`, without changing the configuration.
    """
    return {
        name: _describe_function(value) if callable(value) else value
        for name, value in vars(module).items()
        if name[0] != "_" and isinstance(value, _SIMPLE_TYPES) and name not in _IGNORED_ATTRIBUTES
    }


def _describe_function(function: Any) -> str:
    """Return where a function was defined. Its own name will not do, as a patch may borrow that of what it replaces."""
    code = getattr(function, "__code__", None)
    if code is None:
        return str(getattr(function, "__qualname__", type(function).__name__))
    location = f"{function.__globals__.get('__name__')}.{code.co_qualname}"
    if code.co_name != "<lambda>":
        return location
    # All the lambdas of one scope have the same name, so their bodies tell them apart.
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    return f"{location}{code.co_code.hex()}{code.co_names}{numbers}"
