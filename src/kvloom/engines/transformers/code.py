"""The code of one model: whether any of it was patched, and which of it is the model's own."""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils._device import DeviceContext
from transformers import DynamicCache, PreTrainedModel
from transformers.activations import ACT2CLS, ACT2FN
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.functions import functions_in, is_trusted, is_trusted_class, package_of
from kvloom.engines.transformers.reach import Reach

_REMOTE_CODE = "transformers_modules"  # the package into which transformers imports it
# With `forward`, these decide what KV `generate` computes for a prompt.
_ENTRY_POINTS = (
    "prepare_inputs_for_generation",
    "_prepare_position_ids_for_generation",
    "_update_model_kwargs_for_generation",
)


class ModelCode:
    """The code that a model runs. Finding it is slow, so keep this for as long as it `is_current`."""

    def __init__(self, model: Any) -> None:
        self._classes, self._keys = _classes_and_keys(model)
        classes = {*self._classes, torch.Tensor, DynamicCache, DynamicSlidingWindowLayer}
        self.reach = Reach(classes, _ENTRY_POINTS, keys=self._keys)

    def is_current(self, model: Any) -> bool:
        return (self._classes, self._keys) == _classes_and_keys(model) and self.reach.is_current()

    def check(self, model: Any) -> None:
        """Raise `Bypass` if anything but the libraries and the model's own classes has a part in its forward pass."""
        if self.reach.patches:
            raise Bypass("patched", f"{min(self.reach.patches)} was replaced")
        if not _is_library_code(model.generate):
            raise Bypass("patched", "the model's generate method was replaced")
        modes = torch.overrides._get_current_function_mode_stack()
        if torch._C._len_torch_dispatch_stack() or not all(isinstance(mode, DeviceContext) for mode in modes):
            raise Bypass("patched", "a torch mode is active, which may replace any operator")
        for path, module in model.named_modules():
            self._check_module(module, path or "the model", is_root=module is model)

    @cached_property
    def is_published(self) -> bool:
        """Whether only the libraries and its checkpoint's remote code build and run the model."""
        building = Reach(self._classes, ["__init__"], keys=self._keys)
        packages = {package_of(kind.__module__) for kind in self._classes if not is_trusted_class(kind)}
        packages |= building.own_packages | self.reach.own_packages
        return not building.patches and packages <= {_REMOTE_CODE} and not _has_swapped_entries(self._keys)

    def _check_module(self, module: nn.Module, path: str, is_root: bool) -> None:
        attributes = vars(module)
        if "forward" in attributes:
            # accelerate's only moves tensors. At the root, the self-test checks a library's, such as torch.compile's.
            hook = attributes.get("_hf_hook")
            is_accelerates = hook is not None and _is_accelerate_hook(hook, module)
            if not (_is_library_code(attributes["forward"]) and (is_root if hook is None else is_accelerates)):
                raise Bypass("hooks", f"the forward method of {path} was replaced")
        for name in (attributes.keys() & self.reach.names) - {"forward"}:
            value = attributes[name]
            if callable(value) and is_trusted_class(type(module)) and not _is_library_code(value):
                raise Bypass("patched", f"{name} of {path} was replaced")


def _is_library_code(value: object) -> bool:
    return all(map(is_trusted, functions_in(value)))


def _has_swapped_entries(keys: set[str]) -> bool:
    """Whether a table from which transformers builds models gives another activation or RoPE than a name says.

    The model's own fingerprint shows that. But its checkpoint, loaded again, would be built in the same way.
    """
    is_other_activation = any(ACT2FN.get(name) != entry for name, entry in ACT2CLS.items())
    rope_types = keys & ROPE_INIT_FUNCTIONS.keys()
    is_other_rope = any(name not in getattr(ROPE_INIT_FUNCTIONS[name], "__name__", "") for name in rope_types)
    return is_other_activation or is_other_rope


def _is_accelerate_hook(hook: Any, module: nn.Module) -> bool:
    """Whether `hook` is accelerate's own, and calls the forward method of the module's class."""
    hooks = [hook, *getattr(hook, "hooks", ())]
    wrapped = getattr(vars(module).get("_old_forward"), "__func__", None)
    return all(is_trusted_class(type(one)) for one in hooks) and wrapped is type(module).forward


def _classes_and_keys(model: Any) -> tuple[set[type], set[str]]:
    """Return a model's classes, and the names by which it picks functions for attention, masks, experts and RoPE."""
    modules = list(model.modules())
    keys = set()
    for config in (module.config for module in modules if isinstance(module, PreTrainedModel)):
        rope = getattr(config, "rope_parameters", None) or {}
        keys |= {config._attn_implementation, getattr(config, "_experts_implementation", None)}
        keys |= {one.get("rope_type") for one in (rope, *rope.values()) if isinstance(one, dict)}
    return {type(model.config), *map(type, modules)}, {key for key in keys if isinstance(key, str)}
