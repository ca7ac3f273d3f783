"""Hugging Face transformers: `CachedModel(model).generate(...)` skips the prefill of a prefix that was seen before."""

from kvloom.engines.transformers.cached_model import CachedModel, Reuse

__all__ = ["CachedModel", "Reuse"]
