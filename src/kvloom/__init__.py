"""kvloom keeps the KV that an LLM engine computed, and gives it back for a shared prefix."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvloom.admin import Admin as Admin
    from kvloom.cache import Cache as Cache
    from kvloom.keys import chunk_keys as chunk_keys
    from kvloom.kv.lookup import Hit as Hit
    from kvloom.kv.matches import Span as Span
    from kvloom.kv.pages import Pages as Pages
    from kvloom.model import Model as Model
    from kvloom.placeholders import apply_mm_hashes_to_token_ids as apply_mm_hashes_to_token_ids
    from kvloom.placeholders import mm_hash_to_token_values as mm_hash_to_token_values
    from kvloom.prompt import Media as Media
    from kvloom.prompt import Prompt as Prompt

__version__ = "0.1.0"

# Names load on first use, so that the daemon and the command line start without torch.
_HOMES = {
    "Admin": "admin",
    "Cache": "cache",
    "Hit": "kv.lookup",
    "Media": "prompt",
    "Model": "model",
    "Pages": "kv.pages",
    "Prompt": "prompt",
    "Span": "kv.matches",
    "apply_mm_hashes_to_token_ids": "placeholders",
    "chunk_keys": "keys",
    "mm_hash_to_token_values": "placeholders",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvloom' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"kvloom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
