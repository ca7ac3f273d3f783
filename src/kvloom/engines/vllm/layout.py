"""vLLM's KV tensors as `Pages` views. Every tensor has the shape [block, head, state, content].

A layer whose K and V are known to lie token by token is copied so, which lets other ranks and engines use its KV. Any
other layer is opaque: its pages are copied whole, as bytes, under a digest of all that vLLM declares about them. So an
unknown layout can only miss.
"""

import dataclasses
import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvloom.client.pages import Pages
from kvloom.core.prompt import MAX_TOKENS
from kvloom.engines.vllm.support import (
    CPU_MLA,
    PLAIN_QUANT_MODES,
    Unsupported,
    device_kind,
    has_older_key_names,
    vllm_version,
)

# Backends whose rows are one token's K and V side by side, and those whose rows are one token's latent.
PACKED_BACKENDS = frozenset(
    {
        *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLASHINFER_TS", "FLEX_ATTENTION"),
        *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    }
)
LATENT_BACKENDS = frozenset(
    {
        *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TOKENSPEED_MLA", "TRITON_MLA"),
        *("FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE", "KIMI_K3_KV_BALANCED_MLA"),
        *("AITER_TRITON_MLA", "ROCM_AITER_MLA", "AMX_MLA", "CPU_SDPA_MLA", "ZEN_CPU_SDPA_MLA"),
    }
)
ROW_BYTES = 512  # the most of an opaque page in one row. A GPU copies rows in parallel.


@dataclass(frozen=True, slots=True)
class Layer:
    """One layer's KV on one rank."""

    name: str
    group: int  # whose block table it follows
    block_size: int  # the tokens of one of the scheduler's blocks; a tensor's blocks may be parts of one
    window: int | None  # how far back it reads, if not to the start
    heads: int
    key_dim: int
    value_dim: int | None  # None if K and V cannot be told apart
    dtype: str
    layout: str  # "packed", "transposed", "latent", or "opaque" and a name
    scales: tuple[float, float] = (1, 1)
    recurrent: bool = False  # a block holds one state: that after the block's last token
    rows: int | None = None  # for pages that are read as bytes, in a tensor's block; `key_dim` is then a row's bytes
    blocks_per_page: int = 1  # a tensor's blocks in one of the scheduler's
    kv_heads: int | None = None  # its share of the model's KV heads, if it is split over ranks as those are
    max_tp_shards: int | None = None  # if vLLM says so, further ranks hold copies
    shards_tokens: bool = False  # under decode context parallelism, a rank holds some of each block's tokens

    @property
    def opaque(self) -> bool:
        """Whether a block's tokens may be mixed up, so that only whole blocks can be copied."""
        return self.layout.startswith("opaque")

    @property
    def order(self) -> list[object]:
        return ["draft" in self.name, *map(int, re.findall(r"\d+", self.name))]


def describe(config: Any, kv_cache_config: Any, tensors: dict[str, torch.Tensor]) -> Iterator[Layer]:
    """Yield each layer whose KV a hit needs. vLLM itself rebuilds what it keeps out of its prefix cache."""
    modules = config.compilation_config.static_forward_context
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        for name, spec in _specs(group).items():
            module = modules.get(name)
            if getattr(module, "kv_sharing_target_layer_name", None) or "EncoderOnly" in type(spec).__name__:
                continue  # it has no KV of its own
            if group.host_resident:
                raise Unsupported("KV that vLLM keeps in host memory (HiSparse)")
            if _is_prefix_cacheable(group):
                yield _describe(config, name, number, group, spec, module, tensors[name])


def as_pages(
    layers: list[Layer],
    tensors: dict[str, torch.Tensor],
    first_head: int = 0,
    numbers: list[int] | None = None,
    block_size: int | None = None,
) -> Pages:
    """Return one view of layers that have one shape. With `block_size`, an opaque page stands for so many tokens."""
    first = layers[0]
    keys, *values = zip(*(_views(layer, tensors[layer.name]) for layer in layers), strict=True)
    groups = groups_of(layers)
    places = [groups.index(layer.group) for layer in layers]
    return Pages(
        keys,
        values[0] if values else None,
        first_head,
        layers=numbers,
        groups=places if len(groups) > 1 else None,
        tokens_per_block=(block_size or first.block_size) // first.blocks_per_page if first.opaque else None,
    )


def groups_of(layers: list[Layer]) -> list[int]:
    """Return the KV cache groups of the layers, in the order in which `as_pages` takes their block tables."""
    return sorted({layer.group for layer in layers})


def _describe(config: Any, name: str, number: int, group: Any, spec: Any, module: Any, tensor: torch.Tensor) -> Layer:
    manager, policy = _manager_of(group, spec)
    recurrent = _is_a(type(spec), "MambaSpec")
    backend = "" if recurrent or not hasattr(module, "get_attn_backend") else module.get_attn_backend().get_name()
    _refuse_what_cannot_resume(config, name, module, spec, policy, backend, recurrent)
    token_shards = config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1
    layer = Layer(
        name=name,
        group=number,
        block_size=spec.block_size * token_shards,
        window=1 if recurrent else _window(manager, policy),
        heads=tensor.shape[1],
        key_dim=tensor.shape[3],
        value_dim=None,
        dtype=str(tensor.dtype).removeprefix("torch."),
        layout="",
        scales=(float(getattr(module, "_k_scale_float", 1)), float(getattr(module, "_v_scale_float", 1))),
        recurrent=recurrent,
        blocks_per_page=spec.num_states // tensor.shape[2],
        shards_tokens=token_shards > 1,
    )
    if token_shards == 1:
        known = _as_named_state(layer, spec, tensor) if recurrent else _as_known_layout(layer, spec, module, backend)
        if known:
            return known
    context_parallelism = token_shards > 1 and [token_shards, config.parallel_config.cp_kv_cache_interleave_size]
    # One backend may write other bytes on another generation of GPU, as FlashInfer does for NVFP4.
    declared = [
        vllm_version(),
        device_kind(),
        spec,
        manager,
        policy,
        backend,
        getattr(module, "isa", None),
        context_parallelism,
    ]
    return _as_bytes(layer, spec, module, policy, tensor, declared)


def _refuse_what_cannot_resume(
    config: Any, name: str, module: Any, spec: Any, policy: Any, backend: str, recurrent: bool
) -> None:
    if "PrefixLM" in type(module).__name__ or getattr(spec, "non_causal", False) or hasattr(policy, "rswa_window"):
        raise Unsupported(f"KV that depends on more than the tokens before it (in {name})")
    if backend == "CPU_MLA":  # vLLM turns its own prefix cache off for it
        raise Unsupported(CPU_MLA)
    aligned = config.cache_config.enable_prefix_caching and getattr(spec, "mamba_cache_mode", "align") == "align"
    if recurrent and not aligned:
        raise Unsupported("recurrent state unless vLLM's prefix caching is on, with states aligned to blocks")


def _as_known_layout(layer: Layer, spec: Any, module: Any, backend: str) -> Layer | None:
    """Return the layer with one row for each token, if its backend is known to lay it out so."""
    if not _is_a(type(spec), "AttentionSpec"):
        return None
    quantisation = spec.kv_quant_mode.name
    if quantisation not in PLAIN_QUANT_MODES or spec.num_head_slots is not None or spec.tokens_per_state != 1:
        return None
    plain = spec.state_content_bytes is None
    plainly_named = has_older_key_names()  # opaque pages are then named by their backend alone
    window = layer.window or getattr(module, "sliding_window", None)
    layer = dataclasses.replace(layer, window=window, kv_heads=layer.heads)
    if type(spec).__name__ == "MLAAttentionSpec":
        if plain and backend in LATENT_BACKENDS:
            return dataclasses.replace(layer, layout="latent", max_tp_shards=1)
        named = plainly_named and not plain and "MLA" in backend and not layer.window
        return dataclasses.replace(layer, layout=f"opaque {backend}") if named else None
    if not plain or not spec.head_size_v or spec.head_size + spec.head_size_v != layer.key_dim:
        return None
    split = dataclasses.replace(layer, key_dim=spec.head_size, value_dim=spec.head_size_v)
    if backend in PACKED_BACKENDS:
        return dataclasses.replace(split, layout="packed")
    if backend == "CPU_ATTN" and module.isa == "vec" and quantisation == "NONE":
        return dataclasses.replace(split, layout="transposed")
    if backend == "CPU_ATTN" and plainly_named:
        return dataclasses.replace(layer, layout=f"opaque {module.isa}")
    return None


def _as_named_state(layer: Layer, spec: Any, tensor: torch.Tensor) -> Layer | None:
    """Return a recurrent layer as it is stored before vLLM 0.36: a row a token, the last reaching into padding."""
    row_bytes = -(-tensor[0].nbytes // spec.block_size)
    if not has_older_key_names() or row_bytes * spec.block_size > spec.page_size_bytes:
        return None
    return dataclasses.replace(layer, key_dim=row_bytes, dtype="uint8", layout="opaque state", rows=spec.block_size)


def _as_bytes(layer: Layer, spec: Any, module: Any, policy: Any, tensor: torch.Tensor, declared: list[object]) -> Layer:
    """Return the layer as opaque pages, named by `declared` and by the order of their bytes."""
    pages = _in_memory_order(tensor)
    runs = 1 if pages[0].is_contiguous() else pages.shape[1]  # in some layouts, each head's page lies apart
    if not pages[0, 0].is_contiguous():
        raise Unsupported(f"pages with gaps, of shape {tuple(tensor.shape)} and strides {tensor.stride()}")
    run_bytes = pages[0].numel() // runs
    row_bytes = math.gcd(run_bytes, ROW_BYTES)
    described = repr([*declared, layer.dtype, tuple(pages.shape[1:]), tensor.stride(1) < tensor.stride(2)])
    # Only vLLM's own `Attention` is known to split its heads over ranks as the model's configuration says.
    has_models_heads = _is_a(type(module), "Attention")
    return dataclasses.replace(
        layer,
        window=layer.window and layer.window + getattr(policy, "extra_retained_tokens", 0),
        heads=runs,
        key_dim=row_bytes,
        dtype="uint8",
        layout=f"opaque {hashlib.sha256(described.encode()).hexdigest()}",
        rows=run_bytes // row_bytes,
        kv_heads=spec.num_kv_heads if has_models_heads else None,
        max_tp_shards=_max_tp_shards(spec, module),
    )


def _max_tp_shards(spec: Any, module: Any) -> int | None:
    """Return into how many different parts tensor parallelism can split a layer's pages, if vLLM tells."""
    if declared := getattr(spec, "max_tp_shards", None):
        return int(declared)
    # vLLM's own transfers and checksums take every rank to hold the whole of an MLA cache.
    if getattr(spec, "tp_replicated", False) or type(spec).__name__ == "MLAAttentionSpec":
        return 1
    splits_its_heads = _is_a(type(spec), "AttentionSpec") and getattr(module, "num_kv_heads", 0) == spec.num_kv_heads
    return getattr(module, "total_num_kv_heads", None) if splits_its_heads else None


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as bytes, with its heads and its states in the order in which they lie."""
    pages = tensor.view(torch.uint8)
    return pages.transpose(1, 2) if pages.stride(1) < pages.stride(2) else pages


def _views(layer: Layer, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return K, and V if there is one, each [block, token, head, dim]."""
    if layer.rows:
        pages = _in_memory_order(tensor)
        shape = len(pages), layer.rows, layer.heads, layer.key_dim
        run_stride = pages.stride(1) if layer.heads > 1 else layer.key_dim
        return (pages.as_strided(shape, (pages.stride(0), layer.key_dim, run_stride, 1)),)
    if layer.layout == "transposed":  # each block's head holds K as [dim, token], and then V as [token, dim]
        blocks, heads, tokens, _ = tensor.shape
        keys, values = tensor.view(blocks, heads, 2, -1).unbind(2)
        keys = keys.view(blocks, heads, -1, tokens).permute(0, 3, 1, 2)
        return keys, values.view(blocks, heads, tokens, -1).transpose(1, 2)
    by_token = tensor.transpose(1, 2)
    if layer.value_dim is None:
        return (by_token,)
    return by_token[..., : layer.key_dim], by_token[..., layer.key_dim :]


def _window(manager: type, policy: Any) -> int | None:
    """Return how far back a group's manager keeps blocks, or None if it keeps all."""
    if _is_a(manager, "FullAttentionManager", "FullAttentionSpec"):
        return None
    return int(getattr(policy, "sliding_window", None) or getattr(policy, "attention_chunk_size", None) or MAX_TOKENS)


def _is_a(kind: type, *names: str) -> bool:
    """`issubclass` by name, as vLLM's classes move between its releases."""
    return any(base.__name__ in names for base in kind.__mro__)


def _specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    by_name = getattr(group.kv_cache_spec, "kv_cache_specs", {})  # 0.32
    return {name: by_name.get(name, group.kv_cache_spec) for name in group.layer_names}


def _manager_of(group: Any, spec: Any) -> tuple[type, Any]:
    """Return the class that manages a group's blocks, and its parameters. In 0.32 the spec stands for both."""
    if hasattr(group, "manager_config"):
        return group.manager_config.manager_cls, group.manager_config.params
    return type(spec), spec


def _is_prefix_cacheable(group: Any) -> bool:
    return bool(group.prefix_cacheable if hasattr(group, "manager_config") else group.kv_cache_spec.prefix_cacheable)
