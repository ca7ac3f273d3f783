"""Remembers what the store has contained, and why it left, so that misses can be explained."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from cachetools import FIFOCache

from kvloom.core.lineage import PromptSignature
from kvloom.core.record import Header

MAX_ITEMS = 1 << 17  # in each of the three maps
MAX_PROMPTS_PER_DIGEST = 8


class StoredPrompt(NamedTuple):
    """The start of a prompt that was stored."""

    signature: PromptSignature
    model: str
    tenant: str
    # The rest describes the prompt's first entry, by which a clear finds it.
    key: bytes = b""
    parent: bytes = b""
    tokens: int = 0
    lineage: bytes = b""


class MissHistory:
    """A bounded history that all tiers share. Any thread may use it."""

    def __init__(self) -> None:
        self._removal_reasons: FIFOCache[bytes, str] = FIFOCache(MAX_ITEMS)
        self._successor_tokens: FIFOCache[bytes, int] = FIFOCache(MAX_ITEMS)
        self._prompts_by_digest: FIFOCache[str, tuple[StoredPrompt, ...]] = FIFOCache(MAX_ITEMS)
        self._lock = threading.RLock()

    def record_insert(self, header: Header) -> None:
        """Remember that an entry has arrived on some tier."""
        with self._lock:
            self._removal_reasons.pop(header.key, None)
            longest = self._successor_tokens.get(header.parent, 0)
            self._successor_tokens[header.parent] = max(header.tokens, longest)
            signature = PromptSignature.parse(header.signature or header.salted_signature)
            if signature:
                self._add_prompt(signature, header)

    def record_removal(self, key: bytes, reason: str) -> None:
        """Remember why a key left, or was never stored. `reason` is the name of a miss reason."""
        with self._lock:
            self._removal_reasons[key] = reason
            if reason == "cleared":
                self._successor_tokens.pop(key, None)

    def removal_reason(self, key: bytes) -> str | None:
        """Return why a key left, or None if that is not known."""
        with self._lock:
            return self._removal_reasons.get(key)

    def successor_tokens(self, key: bytes) -> int:
        """Return the tokens of the longest chunk that was stored right after `key`, or 0."""
        with self._lock:
            return self._successor_tokens.get(key, 0)

    def prompts_with(self, digest: str) -> tuple[StoredPrompt, ...]:
        """Return the stored prompts whose signatures have this digest, the latest first."""
        with self._lock:
            return self._prompts_by_digest.get(digest, ())

    def forget_prompts(self, is_cleared: Callable[[bytes, StoredPrompt], bool]) -> None:
        """Drop the signatures of cleared prompts, also of those that had left every tier before the clear."""
        with self._lock:
            digests = list(self._prompts_by_digest)
        # The lock is taken for one digest at a time, as the event loop must not wait for the whole pass.
        for digest in digests:
            cleared = [prompt for prompt in self.prompts_with(digest) if is_cleared(prompt.key, prompt)]
            if not cleared:
                continue
            with self._lock:
                remaining = tuple(prompt for prompt in self.prompts_with(digest) if prompt not in cleared)
                if remaining:
                    self._prompts_by_digest[digest] = remaining
                else:
                    self._prompts_by_digest.pop(digest, None)

    def _add_prompt(self, signature: PromptSignature, header: Header) -> None:
        new = StoredPrompt(
            signature=signature,
            model=header.model,
            tenant=header.tenant,
            key=header.key,
            parent=header.parent,
            tokens=header.tokens,
            lineage=header.lineage,
        )
        for digest in {signature.first_tokens, signature.first_chunk, signature.second_chunk}:
            if digest:
                others = [prompt for prompt in self.prompts_with(digest) if prompt != new]
                self._prompts_by_digest[digest] = (new, *others)[:MAX_PROMPTS_PER_DIGEST]
