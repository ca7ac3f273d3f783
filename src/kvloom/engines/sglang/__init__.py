"""SGLang: a HiCache storage backend. docs/sglang.md has the flags."""

from kvloom.engines.sglang.backend import KVLoomStorage

__all__ = ["KVLoomStorage"]
