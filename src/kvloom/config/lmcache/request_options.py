"""LMCache's per-request options in vLLM's `kv_transfer_params`, and the fields that it adds to a reply."""

from collections.abc import Mapping
from typing import Any

from kvloom.core.parsing import did_you_mean

_LMCACHE_PREFIX = "lmcache."
_KVLOOM_PREFIX = "kvloom."
_VLLM_OPTION = "max_offload_tokens"  # of vLLM's own offloading connector; it has no prefix

# LMCache's options, without their prefix. Those that start with "tag." are supported too.
_SUPPORTED = ("skip_save", "skip_load", "max_offload_tokens", "ttl")
_IGNORED = ("hint.engine_computed_tokens",)
_REFUSED = {"token_drop": "KV is never compacted; leave it out"}


def translate_request_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `kv_transfer_params` in which LMCache's options, and vLLM's own, have kvloom's names.

    Raises ValueError for an option that kvloom cannot honour, or that contradicts one under kvloom's name.
    """
    translated = {field: value for field, value in params.items() if not field.startswith(_LMCACHE_PREFIX)}
    for field, value in params.items():
        if not field.startswith(_LMCACHE_PREFIX) and field != _VLLM_OPTION:
            continue
        name = field.removeprefix(_LMCACHE_PREFIX)
        if value is None or name in _IGNORED:
            continue
        if name not in _SUPPORTED and not name.startswith("tag."):
            known_fields = [_LMCACHE_PREFIX + known for known in ("tag.NAME", *_SUPPORTED)]
            advice = _REFUSED.get(name) or did_you_mean(field, known_fields)
            raise ValueError(f"bad option {field[:100]!r}: {advice}")
        kvloom_field = _KVLOOM_PREFIX + name
        if translated.setdefault(kvloom_field, value) != value:
            raise ValueError(f"{field[:100]!r} contradicts {kvloom_field[:100]!r}")
    return translated


def lmcache_reply_fields(params: Mapping[str, Any], num_local_tokens: int, num_loaded_tokens: int) -> dict[str, Any]:
    """Return LMCache's `cached_token_stats` for a reply, if the request asked for them.

    `num_local_tokens` hit in vLLM's own prefix cache, and kvloom loaded `num_loaded_tokens` more.
    """
    if "cached_token_stats" not in params:
        return {}
    stats = {
        "num_vllm_cached_tokens": num_local_tokens,
        "num_lmcache_cached_tokens": num_local_tokens + num_loaded_tokens if num_loaded_tokens else 0,
        "num_lmcache_extra_cached_tokens": num_loaded_tokens,
    }
    return {"cached_token_stats": stats}
