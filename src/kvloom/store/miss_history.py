"""Remembers what the store has contained, and why it left, so that misses can be explained.

It keeps only numbers, strings and bytes. The garbage collector passes those over, so a full history costs it no time.
"""

import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import msgspec

from kvloom.core.lineage import PromptSignature
from kvloom.core.record import Header

V = TypeVar("V")

MAX_ITEMS = 1 << 17  # that each of the three maps keeps, besides those of the generation that it is filling
GENERATIONS = 4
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


_decode_prompt = msgspec.msgpack.Decoder(StoredPrompt).decode


class MissHistory:
    """A bounded history that all tiers share. Any thread may use it."""

    def __init__(self) -> None:
        # Each map goes by the hash of a key or of a digest, which is smaller. A collision could only misname a miss.
        self._removal_reasons = _RecentItems[str]()
        self._successor_tokens = _RecentItems[int]()
        self._prompts_by_digest = _RecentItems[tuple[bytes, ...]]()  # each `StoredPrompt` is encoded
        # The lock is only for the prompts. A race in the other maps could only misname a miss, and the event loop must
        # not queue behind a scan's threads for each entry of a store.
        self._lock = threading.Lock()

    def record_insert(self, header: Header) -> None:
        """Remember that an entry has arrived on some tier."""
        parent_hash = hash(header.parent)
        self._removal_reasons.discard(hash(header.key))
        longest = self._successor_tokens.get(parent_hash) or 0
        self._successor_tokens.put(parent_hash, max(header.tokens, longest))
        text = header.signature or header.salted_signature
        if text and (signature := PromptSignature.parse(text)):
            self._add_prompt(signature, header)

    def record_removal(self, key: bytes, reason: str) -> None:
        """Remember why a key left, or was never stored. `reason` is the name of a miss reason."""
        self._removal_reasons.put(hash(key), reason)
        if reason == "cleared":
            self._successor_tokens.discard(hash(key))

    def removal_reason(self, key: bytes) -> str | None:
        """Return why a key left, or None if that is not known."""
        return self._removal_reasons.get(hash(key))

    def successor_tokens(self, key: bytes) -> int:
        """Return the tokens of the longest chunk that was stored right after `key`, or 0."""
        return self._successor_tokens.get(hash(key)) or 0

    def prompts_with(self, digest: str) -> tuple[StoredPrompt, ...]:
        """Return the stored prompts whose signatures have this digest, the latest first."""
        with self._lock:
            prompts = self._prompts_by_digest.get(hash(digest)) or ()
        return tuple(map(_decode_prompt, prompts))

    def forget_prompts(self, is_cleared: Callable[[bytes, StoredPrompt], bool]) -> None:
        """Drop the signatures of cleared prompts, also of those that had left every tier before the clear."""

        def is_encoded_cleared(encoded: bytes) -> bool:
            prompt = _decode_prompt(encoded)
            return is_cleared(prompt.key, prompt)

        # The pass is over a copy, as the event loop must not wait for the lock that long.
        with self._lock:
            generations = self._prompts_by_digest.copy_generations()
        for generation in generations:
            distinct = {encoded for prompts in generation.values() for encoded in prompts}
            cleared = set(filter(is_encoded_cleared, distinct))
            for digest_hash, prompts in generation.items():
                if not cleared.isdisjoint(prompts):
                    self._remove_prompts(digest_hash, cleared)

    def _remove_prompts(self, digest_hash: int, cleared: set[bytes]) -> None:
        with self._lock:
            remaining = tuple(each for each in self._prompts_by_digest.get(digest_hash) or () if each not in cleared)
            if remaining:
                self._prompts_by_digest.put(digest_hash, remaining)
            else:
                self._prompts_by_digest.discard(digest_hash)

    def _add_prompt(self, signature: PromptSignature, header: Header) -> None:
        prompt = StoredPrompt(
            signature=signature,
            model=header.model,
            tenant=header.tenant,
            key=header.key,
            parent=header.parent,
            tokens=header.tokens,
            lineage=header.lineage,
        )
        new = msgspec.msgpack.encode(prompt)
        with self._lock:
            for digest in {signature.first_tokens, signature.first_chunk, signature.second_chunk} - {""}:
                others = [each for each in self._prompts_by_digest.get(hash(digest)) or () if each != new]
                self._prompts_by_digest.put(hash(digest), (new, *others)[:MAX_PROMPTS_PER_DIGEST])


class _RecentItems(Generic[V]):
    """A map that forgets its oldest items a generation at a time, and so needs no memory for each item's age."""

    def __init__(self) -> None:
        self._generations: list[dict[int, V]] = [{}]  # the newest first; it is replaced, and never changed

    def copy_generations(self) -> list[dict[int, V]]:
        return [generation.copy() for generation in self._generations]

    def get(self, key: int) -> V | None:
        for generation in self._generations:
            if (value := generation.get(key)) is not None:
                return value
        return None

    def put(self, key: int, value: V) -> None:
        self.discard(key)
        if len(self._generations[0]) >= MAX_ITEMS // GENERATIONS:
            self._generations = [{}, *self._generations[:GENERATIONS]]
        self._generations[0][key] = value

    def discard(self, key: int) -> None:
        for generation in self._generations:
            generation.pop(key, None)
