"""Describes how each layer's KV lies in vLLM's tensors, which have the shape [block, head, state, content].

A layer whose K and V are known to lie token by token is copied so, which lets other ranks and engines use its KV. Any
other layer is opaque: its pages are copied whole, as bytes, under a digest of all that vLLM declares about them.

Invariant: an unknown layout can only miss.
"""

import hashlib
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvloom.client.pages import Pages
from kvloom.core.prompt import MAX_TOKENS
from kvloom.engines.vllm.startup.support import (
    CPU_MLA,
    PLAIN_QUANT_MODES,
    Unsupported,
    device_kind,
    uses_legacy_layout_names,
    vllm_version,
)

# Attention backends whose rows are one token's K and V, side by side.
PACKED_BACKENDS = frozenset(
    {
        "FLASH_ATTN",
        "FLASH_ATTN_DIFFKV",
        "FLASHINFER",
        "FLASHINFER_TS",
        "FLEX_ATTENTION",
        "TRITON_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_FLASH_ATTN",
        "TRITON_FLASHINFER",
    }
)
# Attention backends whose rows are one token's MLA latent.
LATENT_BACKENDS = frozenset(
    {
        "AITER_TRITON_MLA",
        "AMX_MLA",
        "CPU_SDPA_MLA",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASHINFER_MLA",
        "FLASHINFER_MLA_SPARSE",
        "FLASHMLA",
        "FLASHMLA_SPARSE",
        "KIMI_K3_KV_BALANCED_MLA",
        "ROCM_AITER_MLA",
        "TOKENSPEED_MLA",
        "TRITON_MLA",
        "ZEN_CPU_SDPA_MLA",
    }
)
MAX_ROW_BYTES = 512  # an opaque page is cut into rows, which a GPU copies in parallel


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerLayout:
    """One layer's KV on one rank."""

    name: str
    group_id: int  # the KV cache group whose block table it follows
    block_size: int  # the tokens in one of the scheduler's blocks
    window: int | None  # how far back it attends, if not to the start
    heads: int
    key_dim: int
    value_dim: int | None  # None if K and V cannot be told apart
    dtype: str
    layout: str  # "packed", "transposed", "latent", or "opaque" and a name
    scales: tuple[float, float] = (1, 1)  # of K and of V
    is_recurrent: bool = False  # a block has one state: that after the block's last token
    rows: int | None = None  # in a kernel block, for pages that are read as bytes; `key_dim` is then a row's bytes
    kernel_blocks_per_block: int = 1  # the tensor's blocks in one of the scheduler's
    kv_heads: int | None = None  # its share of the model's KV heads, if it is split over ranks as those are
    max_tp_shards: int | None = None  # if vLLM declares it; further ranks have copies
    shards_tokens: bool = False  # under decode context parallelism, a rank has some of each block's tokens

    @property
    def is_opaque(self) -> bool:
        """Whether a block's tokens may be mixed up, so that only whole blocks can be copied."""
        return self.layout.startswith("opaque")

    @property
    def sort_key(self) -> list[int]:
        """Its place in the model: by the numbers in its name, with a draft model's layers last."""
        return ["draft" in self.name, *map(int, re.findall(r"\d+", self.name))]


@dataclass(frozen=True, slots=True)
class _VllmLayer:
    """What vLLM declares about one layer."""

    name: str
    group_id: int
    tensor: torch.Tensor
    spec: Any  # its `KVCacheSpec`
    module: Any
    manager_class: type  # of the manager of its group's blocks
    manager_params: Any
    is_recurrent: bool
    backend: str


def describe_layers(config: Any, kv_cache_config: Any, kv_caches: dict[str, torch.Tensor]) -> list[LayerLayout]:
    """Return each layer whose KV a hit needs, or raise `Unsupported`."""
    modules = config.compilation_config.static_forward_context
    layers = []
    for group_id, group in enumerate(kv_cache_config.kv_cache_groups):
        for name, spec in _specs_by_layer(group).items():
            module = modules.get(name)
            if getattr(module, "kv_sharing_target_layer_name", None) or "EncoderOnly" in type(spec).__name__:
                continue  # it has no KV of its own
            if group.host_resident:
                raise Unsupported("KV that vLLM keeps in host memory (HiSparse)")
            if not _is_prefix_cacheable(group):
                continue  # vLLM itself rebuilds what it keeps out of its prefix cache
            manager_class, manager_params = _manager_of(group, spec)
            is_recurrent = _is_subclass(type(spec), "MambaSpec")
            has_backend = not is_recurrent and hasattr(module, "get_attn_backend")
            source = _VllmLayer(
                name=name,
                group_id=group_id,
                tensor=kv_caches[name],
                spec=spec,
                module=module,
                manager_class=manager_class,
                manager_params=manager_params,
                is_recurrent=is_recurrent,
                backend=module.get_attn_backend().get_name() if has_backend else "",
            )
            _check_can_resume(config, source)
            layers.append(_describe_layer(config, source))
    return layers


def as_pages(
    layers: list[LayerLayout],
    kv_caches: dict[str, torch.Tensor],
    first_head: int = 0,
    layer_indices: list[int] | None = None,
    block_size: int | None = None,
) -> Pages:
    """Return one view of layers that have one shape. With `block_size`, an opaque page stands for so many tokens."""
    first = layers[0]
    views = [_key_and_value_views(layer, kv_caches[layer.name]) for layer in layers]
    group_ids = group_ids_of(layers)
    tokens_per_block = None
    if first.is_opaque:
        tokens_per_block = (block_size or first.block_size) // first.kernel_blocks_per_block
    return Pages(
        [keys for keys, _ in views],
        [values for _, values in views if values is not None] or None,
        first_head,
        layers=layer_indices,
        groups=[group_ids.index(layer.group_id) for layer in layers] if len(group_ids) > 1 else None,
        tokens_per_block=tokens_per_block,
    )


def group_ids_of(layers: list[LayerLayout]) -> list[int]:
    """Return the KV cache groups of the layers, in the order in which `as_pages` takes their block tables."""
    return sorted({layer.group_id for layer in layers})


def _check_can_resume(config: Any, source: _VllmLayer) -> None:
    """Raise `Unsupported` if a request could not go on from this layer's KV of a prefix."""
    is_prefix_lm = "PrefixLM" in type(source.module).__name__
    if is_prefix_lm or getattr(source.spec, "non_causal", False) or hasattr(source.manager_params, "rswa_window"):
        raise Unsupported(f"KV that depends on more than the tokens before it (in {source.name})")
    if source.backend == "CPU_MLA":  # vLLM turns its own prefix cache off for it
        raise Unsupported(CPU_MLA)
    are_states_aligned = getattr(source.spec, "mamba_cache_mode", "align") == "align"
    if source.is_recurrent and not (config.cache_config.enable_prefix_caching and are_states_aligned):
        raise Unsupported("recurrent state unless vLLM's prefix caching is on, with states aligned to blocks")


def _describe_layer(config: Any, source: _VllmLayer) -> LayerLayout:
    parallel = config.parallel_config
    dcp_size = parallel.decode_context_parallel_size if source.spec.dcp_sharded else 1
    _, num_heads, num_states, content_size = source.tensor.shape
    key_scale = float(getattr(source.module, "_k_scale_float", 1))
    value_scale = float(getattr(source.module, "_v_scale_float", 1))
    layer = LayerLayout(
        name=source.name,
        group_id=source.group_id,
        block_size=source.spec.block_size * dcp_size,
        window=_window_of(source),
        heads=num_heads,
        key_dim=content_size,
        value_dim=None,
        dtype=str(source.tensor.dtype).removeprefix("torch."),
        layout="",
        scales=(key_scale, value_scale),
        is_recurrent=source.is_recurrent,
        kernel_blocks_per_block=source.spec.num_states // num_states,
        shards_tokens=dcp_size > 1,
    )
    if dcp_size > 1:
        return _as_opaque(layer, source, context_parallelism=[dcp_size, parallel.cp_kv_cache_interleave_size])
    known = _as_legacy_state(layer, source) if source.is_recurrent else _as_known_layout(layer, source)
    return known or _as_opaque(layer, source, context_parallelism=False)


def _as_known_layout(layer: LayerLayout, source: _VllmLayer) -> LayerLayout | None:
    """Return the layer with one row for each token, or None if its backend is not known to lay it out so."""
    spec = source.spec
    backend = source.backend
    if not _is_subclass(type(spec), "AttentionSpec"):
        return None
    quant_mode = spec.kv_quant_mode.name
    if quant_mode not in PLAIN_QUANT_MODES or spec.num_head_slots is not None or spec.tokens_per_state != 1:
        return None
    has_plain_content = spec.state_content_bytes is None
    window = layer.window or getattr(source.module, "sliding_window", None)
    layer = replace(layer, window=window, kv_heads=layer.heads)

    if type(spec).__name__ == "MLAAttentionSpec":
        if has_plain_content and backend in LATENT_BACKENDS:
            return replace(layer, layout="latent", max_tp_shards=1)
        if uses_legacy_layout_names() and not has_plain_content and "MLA" in backend and not layer.window:
            return replace(layer, layout=f"opaque {backend}")
        return None

    if not has_plain_content or not spec.head_size_v or spec.head_size + spec.head_size_v != layer.key_dim:
        return None
    keys_and_values = replace(layer, key_dim=spec.head_size, value_dim=spec.head_size_v)
    if backend in PACKED_BACKENDS:
        return replace(keys_and_values, layout="packed")
    if backend == "CPU_ATTN" and source.module.isa == "vec" and quant_mode == "NONE":
        return replace(keys_and_values, layout="transposed")
    if backend == "CPU_ATTN" and uses_legacy_layout_names():
        return replace(layer, layout=f"opaque {source.module.isa}")
    return None


def _as_legacy_state(layer: LayerLayout, source: _VllmLayer) -> LayerLayout | None:
    """Return a recurrent layer as it is stored before vLLM 0.36: a row a token, the last reaching into padding."""
    block_size = source.spec.block_size
    row_bytes = -(-source.tensor[0].nbytes // block_size)
    if not uses_legacy_layout_names() or row_bytes * block_size > source.spec.page_size_bytes:
        return None
    return replace(layer, key_dim=row_bytes, dtype="uint8", layout="opaque state", rows=block_size)


def _as_opaque(layer: LayerLayout, source: _VllmLayer, context_parallelism: list[int] | bool) -> LayerLayout:
    """Return the layer as opaque pages, named by all that vLLM declares and by the order of their bytes."""
    tensor = source.tensor
    pages = _bytes_in_memory_order(tensor)
    num_runs = 1 if pages[0].is_contiguous() else pages.shape[1]  # in some layouts, each head's page lies apart
    if not pages[0, 0].is_contiguous():
        raise Unsupported(f"pages with gaps, of shape {tuple(tensor.shape)} and strides {tensor.stride()}")
    run_bytes = pages[0].numel() // num_runs
    row_bytes = math.gcd(run_bytes, MAX_ROW_BYTES)
    declared = [  # its repr is hashed into keys
        vllm_version(),
        device_kind(),  # a backend may write other bytes on another generation of GPU, as FlashInfer does for NVFP4
        source.spec,
        source.manager_class,
        source.manager_params,
        source.backend,
        getattr(source.module, "isa", None),
        context_parallelism,
        layer.dtype,
        tuple(pages.shape[1:]),
        tensor.stride(1) < tensor.stride(2),
    ]
    window = layer.window
    if window:
        window += getattr(source.manager_params, "extra_retained_tokens", 0)
    # Only vLLM's own `Attention` is known to split its heads over ranks as the model's configuration says.
    splits_heads_as_configured = _is_subclass(type(source.module), "Attention")
    return replace(
        layer,
        window=window,
        heads=num_runs,
        key_dim=row_bytes,
        dtype="uint8",
        layout=f"opaque {hashlib.sha256(repr(declared).encode()).hexdigest()}",
        rows=run_bytes // row_bytes,
        kv_heads=source.spec.num_kv_heads if splits_heads_as_configured else None,
        max_tp_shards=_max_tp_shards(source.spec, source.module),
    )


def _max_tp_shards(spec: Any, module: Any) -> int | None:
    """Return into how many different parts tensor parallelism can split a layer's pages, if vLLM says so."""
    if declared := getattr(spec, "max_tp_shards", None):
        return int(declared)
    # vLLM's own transfers and checksums assume that every rank has the whole of an MLA cache.
    if getattr(spec, "tp_replicated", False) or type(spec).__name__ == "MLAAttentionSpec":
        return 1
    if _is_subclass(type(spec), "AttentionSpec") and getattr(module, "num_kv_heads", 0) == spec.num_kv_heads:
        return getattr(module, "total_num_kv_heads", None)
    return None


def _window_of(source: _VllmLayer) -> int | None:
    """Return how far back the layer's manager keeps blocks, or None if it keeps all."""
    if source.is_recurrent:
        return 1
    if _is_subclass(source.manager_class, "FullAttentionManager", "FullAttentionSpec"):
        return None
    params = source.manager_params
    return int(getattr(params, "sliding_window", None) or getattr(params, "attention_chunk_size", None) or MAX_TOKENS)


def _bytes_in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as bytes, with its heads and its states in the order in which they lie."""
    pages = tensor.view(torch.uint8)
    return pages.transpose(1, 2) if pages.stride(1) < pages.stride(2) else pages


def _key_and_value_views(layer: LayerLayout, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return K, and V if it can be told apart, each as [block, token, head, dim]."""
    if layer.rows:
        pages = _bytes_in_memory_order(tensor)
        shape = (len(pages), layer.rows, layer.heads, layer.key_dim)
        run_stride = pages.stride(1) if layer.heads > 1 else layer.key_dim
        return pages.as_strided(shape, (pages.stride(0), layer.key_dim, run_stride, 1)), None
    if layer.layout == "transposed":  # each head of a block has K as [dim, token], and then V as [token, dim]
        num_blocks, num_heads, num_tokens, _ = tensor.shape
        keys, values = tensor.view(num_blocks, num_heads, 2, -1).unbind(2)
        keys = keys.view(num_blocks, num_heads, -1, num_tokens).permute(0, 3, 1, 2)
        values = values.view(num_blocks, num_heads, num_tokens, -1).transpose(1, 2)
        return keys, values
    by_token = tensor.transpose(1, 2)
    if layer.value_dim is None:
        return by_token, None
    return by_token[..., : layer.key_dim], by_token[..., layer.key_dim :]


# Differences between vLLM's releases


def _is_subclass(cls: type, *base_names: str) -> bool:
    """Return `issubclass` by name, as vLLM's classes move between its releases."""
    return any(base.__name__ in base_names for base in cls.__mro__)


def _specs_by_layer(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    specs = getattr(group.kv_cache_spec, "kv_cache_specs", {})  # vLLM 0.32
    return {name: specs.get(name, group.kv_cache_spec) for name in group.layer_names}


def _manager_of(group: Any, spec: Any) -> tuple[type, Any]:
    """Return the class that manages a group's blocks, and its parameters. In vLLM 0.32 the spec stands for both."""
    if hasattr(group, "manager_config"):
        return group.manager_config.manager_cls, group.manager_config.params
    return type(spec), spec


def _is_prefix_cacheable(group: Any) -> bool:
    if hasattr(group, "manager_config"):
        return bool(group.prefix_cacheable)
    return bool(group.kv_cache_spec.prefix_cacheable)  # vLLM 0.32
