"""kvloom, a KV cache layer for LLM serving. docs/architecture.md is the map of this package."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvloom.client.admin import Admin as Admin
    from kvloom.client.cache import Cache as Cache
    from kvloom.client.lookup import Hit as Hit
    from kvloom.client.matches import Span as Span
    from kvloom.client.pages import Pages as Pages
    from kvloom.core.keys import chunk_keys as chunk_keys
    from kvloom.core.model import Model as Model
    from kvloom.core.placeholders import apply_mm_hashes_to_token_ids as apply_mm_hashes_to_token_ids
    from kvloom.core.placeholders import mm_hash_to_token_values as mm_hash_to_token_values
    from kvloom.core.prompt import Media as Media
    from kvloom.core.prompt import Prompt as Prompt

__version__ = "0.1.0"

# Names load on first use, so that the daemon and the command line start without torch.
_MODULE_OF = {
    "Admin": "client.admin",
    "Cache": "client.cache",
    "Hit": "client.lookup",
    "Media": "core.prompt",
    "Model": "core.model",
    "Pages": "client.pages",
    "Prompt": "core.prompt",
    "Span": "client.matches",
    "apply_mm_hashes_to_token_ids": "core.placeholders",
    "chunk_keys": "core.keys",
    "mm_hash_to_token_values": "core.placeholders",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kvloom' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"kvloom.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
