"""vLLM's KV tensors as `Pages` views. The layout follows from what vLLM declares, and an unknown one is refused.

Every tensor has the shape [block, head, token, content], whatever its bytes mean.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvloom.kv.pages import Pages

_PACKED_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
_PLAIN_QUANTISATION = ("NONE", "FP8_PER_TENSOR")
_FULL = ("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec")
# vLLM turns its own prefix cache off for these, and a hit gives other logits than a cold run.
_CANNOT_RESUME = ("CPU_MLA",)
_STATE = "opaque state"
_SLIDING = ("SlidingWindowManager", "SlidingWindowSpec")


@dataclass(frozen=True, slots=True)
class Layer:
    """One attention layer on one rank."""

    name: str
    group: int  # whose block table it follows
    block_size: int  # the scheduler's; a tensor's blocks may be parts of one
    window: int | None
    heads: int
    key_dim: int
    value_dim: int | None  # None if K and V cannot be told apart
    dtype: str
    layout: str  # "packed", "transposed", "latent", or for one that only vLLM can read, "opaque" and its kind
    scales: tuple[float, float]

    @property
    def opaque(self) -> bool:
        """Then a block's tokens are mixed up, and only whole blocks can be copied."""
        return self.layout.startswith("opaque")

    @property
    def recurrent(self) -> bool:
        """Then a block holds one state, which is cached as if it were the KV of the block's tokens."""
        return self.layout == _STATE

    @property
    def order(self) -> list[object]:
        return ["draft" in self.name, *map(int, re.findall(r"\d+", self.name))]


def describe(config: Any, kv_cache_config: Any, tensors: dict[str, torch.Tensor]) -> Iterator[Layer]:
    modules = config.compilation_config.static_forward_context
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        for name, spec in _specs(group).items():
            module = modules.get(name)
            if getattr(module, "kv_sharing_target_layer_name", None) or "EncoderOnly" in type(spec).__name__:
                continue  # it has no KV of its own
            if type(spec).__name__ == "MambaSpec":
                yield _describe_state(config, name, number, spec, tensors[name])
                continue
            window = _window(name, group, spec) or getattr(module, "sliding_window", None)
            if "PrefixLM" in type(module).__name__:
                raise _refusal(name, "KV that depends on later tokens")
            tensor, layout = tensors[name], _layout(name, module, spec)
            if module.get_attn_backend().get_name() in _CANNOT_RESUME:
                raise _refusal(name, "MLA on a CPU")
            if tensor.ndim != 4 or spec.block_size % tensor.shape[2] or tensor.shape[1] != spec.num_kv_heads:
                raise _refusal(name, f"a tensor of shape {tuple(tensor.shape)}")
            split = layout in ("packed", "transposed")
            dims = (spec.head_size, spec.head_size_v) if split else (tensor.shape[3], None)
            if dims[0] + (dims[1] or 0) != tensor.shape[3]:
                raise _refusal(name, f"{tensor.shape[3]} elements a head, for keys and values of {dims}")
            scales = float(getattr(module, "_k_scale_float", 1)), float(getattr(module, "_v_scale_float", 1))
            dtype = str(tensor.dtype).removeprefix("torch.")
            yield Layer(name, number, spec.block_size, window, tensor.shape[1], dims[0], dims[1], dtype, layout, scales)


def as_pages(
    layers: list[Layer], tensors: dict[str, torch.Tensor], first_head: int = 0, numbers: list[int] | None = None
) -> Pages:
    keys, *values = zip(*(_views(layer, tensors[layer.name]) for layer in layers), strict=True)
    groups = groups_of(layers)
    places = [groups.index(layer.group) for layer in layers]
    return Pages(keys, values[0] if values else None, first_head, layers=numbers, groups=places if groups[1:] else None)


def groups_of(layers: list[Layer]) -> list[int]:
    """The KV cache groups of the layers, in the order in which `as_pages` takes their block tables."""
    return sorted({layer.group for layer in layers})


def _views(layer: Layer, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """K, and V if there is one, each [block, token, head, dim]."""
    if layer.recurrent:
        shape = len(tensor), layer.block_size, 1, layer.key_dim
        return (tensor.view(torch.uint8).as_strided(shape, (tensor.stride(0), layer.key_dim, layer.key_dim, 1)),)
    if layer.layout == "transposed":  # each block's head holds K as [dim, token], and then V as [token, dim]
        blocks, heads, tokens, _ = tensor.shape
        keys, values = tensor.view(blocks, heads, 2, -1).unbind(2)
        return keys.view(blocks, heads, -1, tokens).permute(0, 3, 1, 2), values.view_as(tensor[..., ::2]).transpose(
            1, 2
        )
    by_token = tensor.transpose(1, 2)
    return (by_token,) if layer.value_dim is None else (by_token[..., : layer.key_dim], by_token[..., layer.key_dim :])


def _describe_state(config: Any, name: str, group: int, spec: Any, tensor: torch.Tensor) -> Layer:
    cache = config.cache_config
    if not cache.enable_prefix_caching or getattr(spec, "mamba_cache_mode", "align") != "align":
        raise _refusal(name, "recurrent state unless vLLM's prefix caching is on, with states aligned to blocks")
    if config.speculative_config is not None:
        raise _refusal(name, "recurrent state under speculative decoding")
    dim = -(-tensor[0].nbytes // spec.block_size)  # rounded up into the page's padding
    if tensor.element_size() != 1 or not tensor[0].is_contiguous() or dim * spec.block_size > spec.page_size_bytes:
        raise _refusal(name, f"recurrent state in a tensor of shape {tuple(tensor.shape)}")
    # A window of one token: a hit needs only the state at its end.
    return Layer(name, group, spec.block_size, 1, 1, dim, None, "uint8", _STATE, (1, 1))


def _specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    by_name = getattr(group.kv_cache_spec, "kv_cache_specs", {})  # 0.32
    return {name: by_name.get(name, group.kv_cache_spec) for name in group.layer_names}


def _window(name: str, group: Any, spec: Any) -> int | None:
    manager = getattr(group, "manager_config", None)  # in 0.32, the spec's class says how blocks are managed
    kind, settings = (manager.manager_cls.__name__, manager.params) if manager else (type(spec).__name__, spec)
    replayed = getattr(settings, "bounded_replay", False) or getattr(settings, "rebuilt_by_replay", False)
    if kind not in _FULL + _SLIDING or replayed or getattr(group, "host_resident", False):
        raise _refusal(name, f"state that a {kind} manages")
    if getattr(spec, "tokens_per_state", 1) != 1 or getattr(spec, "non_causal", False):
        raise _refusal(name, "KV that depends on later tokens")
    return int(settings.sliding_window) if kind in _SLIDING else None


def _layout(name: str, module: Any, spec: Any) -> str:
    backend = module.get_attn_backend().get_name()
    if spec.kv_quant_mode.name not in _PLAIN_QUANTISATION or spec.num_head_slots is not None:
        raise _refusal(name, f"KV that is packed as {spec.kv_quant_mode.name} by {backend}")
    if type(spec).__name__ == "MLAAttentionSpec" and "MLA" in backend:
        return "latent" if spec.state_content_bytes is None else f"opaque {backend}"
    if spec.state_content_bytes is None and backend in _PACKED_BACKENDS:
        return "packed"
    if spec.state_content_bytes is None and backend == "CPU_ATTN":
        plain = module.isa == "vec" and spec.kv_quant_mode.name == "NONE"
        return "transposed" if plain else f"opaque {module.isa}"
    raise _refusal(name, f"the layout of the {backend} backend")


def _refusal(layer: str, what: str) -> ValueError:
    return ValueError(f"kvloom does not know how to copy {what} (in {layer}); run this model without KVLoomConnector")
