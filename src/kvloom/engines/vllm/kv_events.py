"""vLLM's KV events for what the daemon holds, so that cache-aware routers count it.

A chunk is published under vLLM's own block hashes once the daemon has it, and withdrawn once it has not.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.core.prompt import Prompt

log = logging.getLogger("kvloom")

MEDIUM = "CPU"  # for disk too, as the daemon moves entries between the two
POLL_SECONDS = 0.25
POLLED = 4096  # published chunks in each poll, in turn
PENDING_SECONDS = 30.0  # for a save to arrive
STEPPING_SECONDS = 2.0  # of those, for which an idle engine is to wait
MAX_OFFERS = 4096


@dataclass(frozen=True, slots=True)
class _Offer:
    cache: Cache
    request: Any
    prompt: Prompt
    first_chunk: int
    parent_hash: bytes | None  # of the block before that chunk
    hashes: list[bytes]  # of the blocks from that chunk on


class KvEvents:
    def __init__(self, client: CacheClient, block_size: int) -> None:
        self._client, self._block_size = client, block_size
        self._offers: deque[_Offer | None] = deque(maxlen=MAX_OFFERS)
        self._pending: dict[bytes, tuple[float, Any]] = {}  # until when, and its event
        self._published: dict[bytes, list[Any]] = {}  # its block hashes
        self._events: deque[Any] = deque()
        self._offered = 0.0
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="kvloom-events", daemon=True).start()

    @property
    def expected(self) -> bool:
        """Whether there are events to take, or will be shortly."""
        since = time.monotonic() - self._offered
        return bool(self._events or since < 2 * POLL_SECONDS or (self._pending and since < STEPPING_SECONDS))

    def offer(self, cache: Cache, request: Any, prompt: Prompt, start: int, end: int) -> None:
        """The daemon has the prompt from `start`, where a chunk begins, up to `end`, or is about to."""
        first = start // self._block_size
        hashes = request.block_hashes[first : end // self._block_size]
        if hashes and not cache.chunk_size % self._block_size and end >= start + cache.chunk_size:
            self._offered = time.monotonic()
            parent_hash = request.block_hashes[first - 1] if first else None
            self._offers.append(_Offer(cache, request, prompt, start // cache.chunk_size, parent_hash, hashes))

    def withdraw_all(self) -> None:
        self._offers.append(None)

    def take(self) -> list[Any]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def close(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        while not self._stop.wait(POLL_SECONDS):
            try:
                self._poll()
            except Exception:  # the engine boundary
                log.exception("some KV events were lost")

    def _poll(self) -> None:
        for offer in [self._offers.popleft() for _ in range(len(self._offers))]:
            if offer:
                self._pending |= self._new_chunks(offer)
            else:
                self._events.extend(map(_removal, self._published.values()))
                self._pending, self._published = {}, {}
        now = time.monotonic()
        self._pending = {key: pair for key, pair in self._pending.items() if pair[0] > now}
        keys = [*self._pending, *itertools.islice(self._published, POLLED)]
        for key, held in zip(keys, (keys and self._client.contains(keys)) or (), strict=False):
            if key not in self._pending:
                hashes = self._published.pop(key)
                if held:
                    self._published[key] = hashes  # to the back of the queue
                else:
                    self._events.append(_removal(hashes))
            elif held:
                self._events.append(event := self._pending.pop(key)[1])
                self._published[key] = event.block_hashes

    def _new_chunks(self, offer: _Offer) -> Iterator[tuple[bytes, tuple[float, Any]]]:
        size, blocks = self._block_size, offer.cache.chunk_size // self._block_size
        keys = offer.cache.entry_keys(offer.prompt)[:: len(offer.cache.model.kinds)][offer.first_chunk :]
        request, lora, convert = offer.request, offer.request.lora_request, kv_cache_utils.maybe_convert_block_hash
        for key, first in zip(keys, range(0, len(offer.hashes) - blocks + 1, blocks), strict=False):
            if key in self._published or key in self._pending:
                continue
            start = (offer.first_chunk * blocks + first) * size
            starts = range(start, start + blocks * size, size)
            parent_hash = offer.hashes[first - 1] if first else offer.parent_hash
            extras = [kv_cache_utils.generate_block_hash_extra_keys(request, at, at + size, 0)[0] for at in starts]
            event = kv_events.BlockStored(
                block_hashes=list(map(convert, offer.hashes[first : first + blocks])),
                parent_block_hash=convert(parent_hash) if parent_hash else None,
                token_ids=request.all_token_ids[starts.start : starts.stop],
                block_size=size,
                lora_id=lora.adapter_id if lora else None,
                medium=MEDIUM,
                lora_name=lora.name if lora else None,
                extra_keys=kv_cache_utils.to_event_extra_keys(extras),
            )
            yield key, (time.monotonic() + PENDING_SECONDS, event)


def _removal(hashes: list[Any]) -> Any:
    return kv_events.BlockRemoved(block_hashes=hashes, medium=MEDIUM)
