"""The code of one model: whether any of it was patched, and which of it is the model's own."""

from functools import cached_property

import torch
from torch import nn
from torch.utils._device import DeviceContext
from transformers import DynamicCache, PreTrainedModel
from transformers.activations import ACT2CLS, ACT2FN
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.inspection.introspection import is_library_callable, is_library_class, package_of
from kvloom.engines.transformers.inspection.reachable_code import ReachableCode

_REMOTE_CODE_PACKAGE = "transformers_modules"  # into which transformers imports a checkpoint's code
# With `forward`, these methods decide what KV `generate` computes for a prompt.
_ENTRY_POINTS = (
    "prepare_inputs_for_generation",
    "_prepare_position_ids_for_generation",
    "_update_model_kwargs_for_generation",
)


class ModelCode:
    """The code that a model runs. Finding it is slow, so keep this for as long as it `is_current`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._classes, self._registry_keys = _classes_and_registry_keys(model)
        classes = {*self._classes, torch.Tensor, DynamicCache, DynamicSlidingWindowLayer}
        self.reachable = ReachableCode(classes=classes, methods=_ENTRY_POINTS, registry_keys=self._registry_keys)

    def is_current(self, model: PreTrainedModel) -> bool:
        """Return whether the model still runs the code that was found."""
        has_same_classes = (self._classes, self._registry_keys) == _classes_and_registry_keys(model)
        return has_same_classes and self.reachable.is_current()

    def check_unpatched(self, model: PreTrainedModel) -> None:
        """Raise `Bypass` if anything but the libraries and the model's own classes has a part in its forward pass."""
        if self.reachable.patched_names:
            raise Bypass("patched", f"{min(self.reachable.patched_names)} was replaced")
        if not is_library_callable(model.generate):
            raise Bypass("patched", "the model's generate method was replaced")
        if _is_torch_mode_active():
            raise Bypass("patched", "a torch mode is active, which may replace any operator")
        for path, module in model.named_modules():
            self._check_instance_methods(module, path or "the model", is_root=module is model)

    @cached_property
    def is_published(self) -> bool:
        """Whether only the libraries and its checkpoint's remote code build and run the model."""
        constructors = ReachableCode(classes=self._classes, methods=["__init__"], registry_keys=self._registry_keys)
        if constructors.patched_names:
            return False
        own_packages = {package_of(cls.__module__) for cls in self._classes if not is_library_class(cls)}
        own_packages |= constructors.own_packages | self.reachable.own_packages
        return own_packages <= {_REMOTE_CODE_PACKAGE} and not _has_swapped_table_entry(self._registry_keys)

    def _check_instance_methods(self, module: nn.Module, path: str, *, is_root: bool) -> None:
        """Raise `Bypass` if code that the model may call was set on a module itself, and not on its class."""
        attributes = vars(module)
        if "forward" in attributes and not _is_allowed_instance_forward(module, is_root=is_root):
            raise Bypass("hooks", f"the forward method of {path} was replaced")
        for name in (attributes.keys() & self.reachable.names) - {"forward"}:
            value = attributes[name]
            if callable(value) and is_library_class(type(module)) and not is_library_callable(value):
                raise Bypass("patched", f"{name} of {path} was replaced")


def _is_torch_mode_active() -> bool:
    """Return whether a dispatch mode is active, or a function mode other than a default device."""
    if torch._C._len_torch_dispatch_stack():
        return True
    return not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def _is_allowed_instance_forward(module: nn.Module, *, is_root: bool) -> bool:
    """Return whether the `forward` that was set on a module is accelerate's, or any library's at the root."""
    attributes = vars(module)
    if not is_library_callable(attributes["forward"]):
        return False
    accelerate_hook = attributes.get("_hf_hook")
    if accelerate_hook is None:
        return is_root  # as after torch.compile; the self-test checks what it computes
    # accelerate's own hooks only move tensors. They must wrap the forward method of the module's class.
    hooks = [accelerate_hook, *getattr(accelerate_hook, "hooks", ())]
    wrapped_function = getattr(attributes.get("_old_forward"), "__func__", None)
    return all(is_library_class(type(hook)) for hook in hooks) and wrapped_function is type(module).forward


def _has_swapped_table_entry(registry_keys: set[str]) -> bool:
    """Return whether a table from which transformers builds models gives another activation or RoPE than a name says.

    The model's own fingerprint shows that. But its checkpoint, loaded again, would be built in the same way.
    """
    if any(ACT2FN.get(name) != entry for name, entry in ACT2CLS.items()):
        return True
    rope_types = registry_keys & ROPE_INIT_FUNCTIONS.keys()
    return any(name not in getattr(ROPE_INIT_FUNCTIONS[name], "__name__", "") for name in rope_types)


def _classes_and_registry_keys(model: PreTrainedModel) -> tuple[set[type], set[str]]:
    """Return a model's classes, and the keys by which it picks functions for attention, masks, experts and RoPE."""
    modules = list(model.modules())
    classes = {type(model.config), *map(type, modules)}
    keys = set()
    for config in [module.config for module in modules if isinstance(module, PreTrainedModel)]:
        keys.add(config._attn_implementation)
        keys.add(getattr(config, "_experts_implementation", None))
        parameters = getattr(config, "rope_parameters", None) or {}
        for rope in (parameters, *parameters.values()):  # one for the model, or one for each type of layer
            if isinstance(rope, dict):
                keys.add(rope.get("rope_type"))
    return classes, {key for key in keys if isinstance(key, str)}
