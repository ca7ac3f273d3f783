"""Publishes vLLM's KV events for what the daemon has, so that cache-aware routers count it.

A chunk is published under vLLM's own block hashes once the daemon has it, and withdrawn once the daemon has lost it.
A thread polls the daemon for both. A chunk that RAM has dropped for vLLM's pool is published again after its late save.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.request import RequestState

log = logging.getLogger("kvloom")

MEDIUM = "CPU"  # for the disk too, as the daemon moves entries between the two
POLL_SECONDS = 0.25
PUBLISHED_CHUNKS_PER_POLL = 4096  # they are checked in turn
SAVE_TIMEOUT_SECONDS = 30.0  # for an announced chunk to reach the daemon
KEEP_STEPPING_SECONDS = 2.0  # the part of that time for which an idle engine waits for the event
LOAD_SECONDS = 5.0  # for an announced hit to reach vLLM's pool
MAX_ANNOUNCEMENTS = 4096


@dataclass(frozen=True, slots=True)
class _Announcement:
    """Chunks of a prompt that the daemon has, or is about to have."""

    cache: Cache
    request: Request
    prompt: Prompt
    first_chunk: int
    parent_hash: bytes | None  # of the block before that chunk
    block_hashes: list[bytes]  # of the blocks from that chunk on


class _PendingChunk(NamedTuple):
    deadline: float
    event: kv_events.BlockStored


class KVEventPublisher:
    """Collects the events that vLLM takes in each step."""

    def __init__(self, client: CacheClient, block_size: int, is_in_pool: Callable[[bytes], bool]) -> None:
        self._client = client
        self._is_in_pool = is_in_pool
        self._block_size = block_size
        self._announcements: deque[_Announcement | None] = deque(maxlen=MAX_ANNOUNCEMENTS)  # None withdraws all
        self._last_announced = 0.0
        self._pending: dict[bytes, _PendingChunk] = {}  # by key, the chunks that the daemon has not confirmed
        self._published: dict[bytes, list[Any]] = {}  # by key, each chunk's block hashes
        self._in_pool: dict[bytes, _PendingChunk] = {}  # by key, the chunks that a late save may bring back
        self._events: deque[Any] = deque()
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="kvloom-events", daemon=True).start()

    @property
    def expects_events(self) -> bool:
        """Whether there are events to take, or will be shortly."""
        seconds = time.monotonic() - self._last_announced
        return bool(self._events or seconds < 2 * POLL_SECONDS or (self._pending and seconds < KEEP_STEPPING_SECONDS))

    def announce(self, cache: Cache, state: RequestState, prompt: Prompt, span: range) -> None:
        """Publish a span of a prompt once the daemon has it. The span starts where a chunk does."""
        request = state.request
        end = span.stop if state.private_from is None else min(span.stop, state.private_from)
        first_block = span.start // self._block_size
        block_hashes = request.block_hashes[first_block : end // self._block_size]
        if not block_hashes or cache.chunk_size % self._block_size or end < span.start + cache.chunk_size:
            return
        self._last_announced = time.monotonic()
        parent_hash = request.block_hashes[first_block - 1] if first_block else None
        first_chunk = span.start // cache.chunk_size
        self._announcements.append(_Announcement(cache, request, prompt, first_chunk, parent_hash, block_hashes))

    def withdraw_all(self) -> None:
        """Withdraw every chunk that has been announced so far."""
        self._announcements.append(None)

    def take_events(self) -> list[Any]:
        """Return the events that are new."""
        return [self._events.popleft() for _ in range(len(self._events))]

    def close(self) -> None:
        """Stop the thread."""
        self._stop.set()

    def _run(self) -> None:
        while not self._stop.wait(POLL_SECONDS):
            try:
                self._take_announcements()
                self._poll_daemon()
            except Exception:  # the engine boundary
                log.exception("some KV events were lost")

    def _take_announcements(self) -> None:
        for _ in range(len(self._announcements)):
            announcement = self._announcements.popleft()
            if announcement:
                self._add_pending_chunks(announcement)
            else:
                self._events.extend(map(_removal_event, self._published.values()))
                self._pending = {}
                self._published = {}
                self._in_pool = {}

    def _poll_daemon(self) -> None:
        now = time.monotonic()
        self._pending = {key: chunk for key, chunk in self._pending.items() if chunk.deadline > now}
        for key, chunk in list(self._in_pool.items()):
            if chunk.deadline < now and not self._is_in_pool(key):  # until then, it may not have reached the pool
                del self._in_pool[key]
                if key not in self._published:
                    self._pending[key] = _PendingChunk(now + SAVE_TIMEOUT_SECONDS, chunk.event)
        keys = [*self._pending, *itertools.islice(self._published, PUBLISHED_CHUNKS_PER_POLL)]
        if not keys:
            return
        for key, is_stored in zip(keys, self._client.contains(keys) or (), strict=False):
            if key not in self._pending:
                block_hashes = self._published.pop(key)
                if is_stored:
                    self._published[key] = block_hashes  # at the back of the queue
                else:
                    self._events.append(_removal_event(block_hashes))
            elif is_stored:
                event = self._pending.pop(key).event
                self._events.append(event)
                self._published[key] = event.block_hashes

    def _add_pending_chunks(self, announcement: _Announcement) -> None:
        cache = announcement.cache
        chunk_keys = cache.entry_keys(announcement.prompt)[:: len(cache.model.kinds)]
        num_chunks = len(announcement.block_hashes) * self._block_size // cache.chunk_size
        for index, key in enumerate(chunk_keys[announcement.first_chunk :][:num_chunks]):
            known = self._in_pool.get(key)
            event = known.event if known else self._stored_event(announcement, index)
            self._in_pool[key] = _PendingChunk(time.monotonic() + LOAD_SECONDS, event)
            if key not in self._published and key not in self._pending:
                self._pending[key] = _PendingChunk(time.monotonic() + SAVE_TIMEOUT_SECONDS, event)

    def _stored_event(self, announcement: _Announcement, chunk_index: int) -> kv_events.BlockStored:
        """Return the event for one of an announcement's chunks."""
        request = announcement.request
        lora_request = request.lora_request
        block_size = self._block_size
        chunk_size = announcement.cache.chunk_size
        blocks_per_chunk = chunk_size // block_size
        first_block = chunk_index * blocks_per_chunk
        block_hashes = announcement.block_hashes[first_block : first_block + blocks_per_chunk]
        parent_hash = announcement.block_hashes[first_block - 1] if first_block else announcement.parent_hash
        start = (announcement.first_chunk + chunk_index) * chunk_size
        extra_keys = [
            kv_cache_utils.generate_block_hash_extra_keys(request, block_start, block_start + block_size, 0)[0]
            for block_start in range(start, start + chunk_size, block_size)
        ]
        return kv_events.BlockStored(
            block_hashes=[kv_cache_utils.maybe_convert_block_hash(block_hash) for block_hash in block_hashes],
            parent_block_hash=kv_cache_utils.maybe_convert_block_hash(parent_hash) if parent_hash else None,
            token_ids=request.all_token_ids[start : start + chunk_size],
            block_size=block_size,
            lora_id=lora_request.adapter_id if lora_request else None,
            medium=MEDIUM,
            lora_name=lora_request.name if lora_request else None,
            extra_keys=kv_cache_utils.to_event_extra_keys(extra_keys),
        )


def _removal_event(block_hashes: list[Any]) -> kv_events.BlockRemoved:
    return kv_events.BlockRemoved(block_hashes=block_hashes, medium=MEDIUM)
