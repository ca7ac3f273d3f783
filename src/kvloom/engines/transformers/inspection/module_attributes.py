"""The attributes of modules that are no parameter, buffer or public number: tensors, lists, private values.

Only those that the model's code may read count, and only where they differ from the *stock model*, which is what
transformers builds from the configuration. So an unedited model has none, and shares its fingerprint with every copy.
"""

import contextlib
import copy
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.inspection.introspection import is_library_class
from kvloom.engines.transformers.inspection.reachable_code import ReachableCode
from kvloom.engines.transformers.inspection.value_describer import UnreadableValue, ValueDescriber

_IGNORED_ATTRIBUTES = frozenset(vars(nn.Module())) | {
    # `ModelCode` checks these.
    "forward",
    "_old_forward",
    "_hf_hook",
    "_compiled_call_impl",
    # accelerate wraps these when it spreads a model over devices.
    "to",
    "cuda",
    # These are about training, initialisation and the capture of outputs.
    "gradient_checkpointing",
    "_gradient_checkpointing_func",
    "_is_hf_initialized",
    "_output_capturing_hooks_installed",
    # Each request brings its own of these.
    "generation_config",
    "name_or_path",
    "rope_deltas",
}

Attributes = dict[str, Any]  # the description of each, by its name


@dataclass(frozen=True, slots=True)
class StockDifferences:
    """How a model differs from its stock model."""

    attributes: dict[str, Attributes]  # by the module's path, all that count of each module that differs
    has_edited_stock_module: bool  # a module that the configuration gives has other attributes
    has_custom_module: bool  # there is a module that the configuration does not give


class StockModel:
    """The model that transformers builds from a model's configuration, without its weights."""

    def __init__(self, model: PreTrainedModel, code: ReachableCode) -> None:
        self._names = code.names - _IGNORED_ATTRIBUTES
        self._own_names = code.own_names - _IGNORED_ATTRIBUTES
        self._modules: dict[str, tuple[nn.Module, Attributes]] = {}
        stock_model = _build_without_weights(model)
        if stock_model is None:
            return
        describer = ValueDescriber(stock_model, _refuse_meta_tensor)
        for name, module in stock_model.named_modules(remove_duplicate=False):
            path = f"/{name}".replace(".", "/").rstrip("/")
            with contextlib.suppress(Bypass):  # it has a tensor, whose values are unknown here
                self._modules[path] = module, self._describe_attributes(module, path, describer, stock_module=module)

    def compare(self, modules: Mapping[str, nn.Module], describer: ValueDescriber) -> StockDifferences:
        """Return how a model's `modules`, given by their paths, differ from the stock ones."""
        differences = {}
        has_edited_stock_module = False
        has_custom_module = False
        for path, module in modules.items():
            stock_module, stock_attributes = self._modules.get(path, (None, {}))
            if type(module) is type(stock_module) and is_library_class(type(module)):
                attributes = self._describe_attributes(module, path, describer, stock_module)
                if attributes != stock_attributes:
                    differences[path] = attributes
                    has_edited_stock_module = True
            else:
                has_custom_module = True
                attributes = self._describe_attributes(module, path, describer, stock_module=None)
                if attributes:
                    differences[path] = attributes
        return StockDifferences(differences, has_edited_stock_module, has_custom_module)

    def _describe_attributes(
        self, module: nn.Module, path: str, describer: ValueDescriber, stock_module: nn.Module | None
    ) -> Attributes:
        """Describe those of a module's attributes that count, or raise `Bypass` if one cannot be read."""
        values = vars(module)
        names = values.keys() & self._names
        if stock_module is None:  # its code may number them, as in getattr(self, f"bias_{layer}")
            names |= {name for name in values if name.rstrip(string.digits) in self._own_names}
        is_model = isinstance(module, PreTrainedModel)
        simple_types = (int, float) if is_model else (int, float, str, bool)

        attributes = {}
        for name in names:
            value = values[name]
            is_hashed_already = not name.startswith("_") and type(value) in simple_types  # by identity.py
            if value is None or is_hashed_already:
                continue
            if is_model and self._is_library_bookkeeping(name, stock_module):
                continue
            try:
                attributes[name] = describer.describe(value)
            except UnreadableValue as error:
                raise Bypass("weights", f"the content of {path}/{name} is unknown: {error}") from None
        return attributes

    def _is_library_bookkeeping(self, name: str, stock_model: nn.Module | None) -> bool:
        """Return whether a model's attribute is one of the notes or wrapped methods left by loading and dispatching."""
        if stock_model is None or name in self._own_names:
            return False
        return name not in vars(stock_model) or hasattr(PreTrainedModel, name)


def _build_without_weights(model: PreTrainedModel) -> nn.Module | None:
    """Return the stock model, or None if its class is no library's or cannot be built. All attributes then count."""
    if not is_library_class(type(model)):
        return None
    with contextlib.suppress(Exception), torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))
    return None


def _refuse_meta_tensor(_: torch.Tensor) -> bytes:
    raise UnreadableValue("it is on the meta device")
