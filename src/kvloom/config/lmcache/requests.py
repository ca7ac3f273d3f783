"""LMCache's fields in a request's `kv_transfer_params`, and vLLM's own for its offloading, as kvloom's."""

from collections.abc import Mapping
from typing import Any

from kvloom.core.parsing import did_you_mean

PREFIX, OURS = "lmcache.", "kvloom."
MAPPED = ("skip_save", "skip_load", "max_offload_tokens", "ttl")
NOT_NEEDED = ("hint.engine_computed_tokens",)
REFUSED = {"token_drop": "KV is never compacted; leave it out"}


def translate(params: Mapping[str, Any]) -> dict[str, Any]:
    """ValueError for a field that cannot be honoured."""
    ours = {name: value for name, value in params.items() if not name.startswith(PREFIX)}
    for field, value in params.items():
        name = field.removeprefix(PREFIX)
        if value is None or name in NOT_NEEDED or (name == field and name != "max_offload_tokens"):
            continue
        if name not in MAPPED and not name.startswith("tag."):
            known = (PREFIX + one for one in ("tag.NAME", *MAPPED))
            raise ValueError(f"bad option {field[:100]!r}: {REFUSED.get(name) or did_you_mean(field, known)}")
        if ours.setdefault(OURS + name, value) != value:
            raise ValueError(f"{field[:100]!r} contradicts {(OURS + name)[:100]!r}")
    return ours


def reply_fields(params: Mapping[str, Any], held: int, loaded: int) -> dict[str, Any]:
    """`held` tokens came from vLLM's own cache, and `loaded` more from kvloom."""
    if "cached_token_stats" not in params:
        return {}
    counts = {"num_vllm_cached_tokens": held, "num_lmcache_cached_tokens": held + loaded if loaded else 0}
    return {"cached_token_stats": counts | {"num_lmcache_extra_cached_tokens": loaded}}
