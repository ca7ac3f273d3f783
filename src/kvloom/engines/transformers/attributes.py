"""The attributes of modules that are no parameter, buffer or public number: tensors, lists, private values.

Only those that the model's code may read count, and only where they differ from what the configuration gives. So a
model as transformers builds it has none, and shares its fingerprint with every other copy of it.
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
from kvloom.engines.transformers.functions import is_trusted_class
from kvloom.engines.transformers.reach import Reach
from kvloom.engines.transformers.values import Describer, Unreadable

_NOT_ABOUT_KV = frozenset(
    {
        *vars(nn.Module()),
        *("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"),  # which `ModelCode` checks
        *("to", "cuda"),  # which accelerate wraps when it spreads a model over devices
        *("gradient_checkpointing", "_gradient_checkpointing_func"),
        *("_is_hf_initialized", "_output_capturing_hooks_installed"),
        *("generation_config", "name_or_path", "rope_deltas"),  # each request brings its own
    }
)

Attributes = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Differences:
    attributes: dict[str, Attributes]  # by the module's path
    is_edited: bool  # a module that the configuration gives has other attributes
    is_extended: bool  # there is a module that the configuration does not give


class StockModel:
    """The model that transformers builds from a configuration, without its weights. `reach` is the model's code."""

    def __init__(self, model: Any, reach: Reach) -> None:
        self._names = reach.names - _NOT_ABOUT_KV
        self._own_names = reach.own_names - _NOT_ABOUT_KV
        self._modules: dict[str, tuple[nn.Module, Attributes]] = {}
        if (stock := _build(model)) is None:
            return
        describer = Describer(stock, _no_digest)
        for name, module in stock.named_modules(remove_duplicate=False):
            with contextlib.suppress(Bypass):  # it has a tensor, whose values are unknown here
                path = f"/{name}".replace(".", "/").rstrip("/")
                self._modules[path] = module, self._read(module, path, describer, like=module)

    def compare(self, modules: Mapping[str, nn.Module], describer: Describer) -> Differences:
        """Return how a model's `modules`, given by their paths, differ from these."""
        differences = {}
        is_edited = is_extended = False
        for path, module in modules.items():
            stock, expected = self._modules.get(path, (None, {}))
            is_stock = type(module) is type(stock) and is_trusted_class(type(module))
            found = self._read(module, path, describer, like=stock if is_stock else None)
            is_extended |= not is_stock
            if found != (expected if is_stock else {}):
                differences[path] = found
                is_edited |= is_stock
        return Differences(differences, is_edited, is_extended)

    def _read(self, module: nn.Module, path: str, describer: Describer, like: nn.Module | None) -> Attributes:
        found = {}
        is_model = isinstance(module, PreTrainedModel)
        names = vars(module).keys() & self._names
        if like is None:  # its code may number them, as in getattr(self, f"bias_{layer}")
            names |= {name for name in vars(module) if name.rstrip(string.digits) in self._own_names}
        for name in names:
            value = vars(module)[name]
            is_plain = not name.startswith("_") and type(value) in (
                (int, float) if is_model else (int, float, str, bool)
            )
            # Loading and dispatching leave their notes, and wrappers of methods, on a model.
            is_note = is_model and like is not None and (name not in vars(like) or hasattr(PreTrainedModel, name))
            if value is None or is_plain or (is_note and name not in self._own_names):
                continue
            try:
                found[name] = describer.describe(value)
            except Unreadable as why:
                raise Bypass("weights", f"the content of {path}/{name} is unknown: {why}") from None
        return found


def _build(model: Any) -> nn.Module | None:
    """Return None for a class that is no library's, or that cannot be built. All attributes then count."""
    if not is_trusted_class(type(model)):
        return None
    with contextlib.suppress(Exception), torch.device("meta"):
        stock: nn.Module = type(model)(copy.deepcopy(model.config))
        return stock
    return None


def _no_digest(_: torch.Tensor) -> bytes:
    raise Unreadable("it is on the meta device")
