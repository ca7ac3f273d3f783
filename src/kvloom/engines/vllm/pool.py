"""Follows which chunks vLLM's own KV pool has cached, and tells the daemon, whose full RAM drops its copies first.

late_saves.py saves those again before vLLM evicts them. store/pools.py is the daemon's side.

Invariant: an intact chunk's blocks have the bytes that they had when it was added. vLLM writes to no block that has a
hash, and a block that is reused gets a new hash object. So a chunk keeps those objects, and compares by identity: an
equal hash would not do, as other weights or another adapter of the same name compute other KV under it.
"""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.rpc import CacheFault
from kvloom.core import protocol
from kvloom.core.keys import TAIL_STEP
from kvloom.core.parsing import format_size
from kvloom.core.prompt import Prompt
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.lookup import PrefixFinder
from kvloom.engines.vllm.messages import StepBuilder
from kvloom.engines.vllm.request import RequestState
from kvloom.engines.vllm.saves import PlannedSave, ReferencedBlocks
from kvloom.engines.vllm.startup.plan import StoragePlan, StoredModel

log = logging.getLogger("kvloom")

MAX_POOLS_WITHOUT_WINDOWS = 4  # RAM of this many pools has room for the sliding windows in the middle of prompts
HAND_OFF_SECONDS = 600.0  # after its last hand-off, an engine's entries count as needed by others


@dataclass(frozen=True, eq=False, slots=True)
class LinkedGroups:
    """KV cache groups that have parts of the same entries, and so must be saved together."""

    blocks_per_chunk: dict[int, int]  # by group
    kinds: dict[int, list[int]]  # of those entries, by the index of their model
    is_checkpointed: bool
    window: int | None  # None if some layer reads every token


@dataclass(eq=False, slots=True)
class CachedChunk:
    """One chunk's KV in some linked groups."""

    groups: LinkedGroups
    chunk_keys: list[bytes]  # one for each model of `groups`
    entry_keys: list[bytes]
    blocks: list[list[KVCacheBlock]]  # by group
    hashes: list[object]  # of all those blocks
    step: int  # in which it was added
    window_keys: list[bytes] = field(default_factory=list)  # entries beside it that RAM may drop for good
    is_verified: bool = False  # every rank has vouched that the blocks have the KV that the keys name

    @property
    def is_intact(self) -> bool:
        """Whether vLLM has reused none of its blocks."""
        blocks = (block for group_blocks in self.blocks for block in group_blocks)
        return all(block.block_hash is block_hash for block, block_hash in zip(blocks, self.hashes, strict=True))


class CachedChunks:
    """The chunks cached in the pool under one plan, and the changes that the daemon has yet to be told of."""

    def __init__(self, plan: StoragePlan, models: Sequence[StoredModel], caches: Sequence[Cache]) -> None:
        self.by_last_block: dict[int, CachedChunk] = {}  # by block id. Of a chunk's blocks, vLLM evicts that one first.
        self._by_key: dict[bytes, CachedChunk] = {}  # by the first of its entry keys
        self._changes: dict[bytes, bool] = {}  # by entry key, whether it is cached now
        self._chunk_size = plan.chunk_size
        self._caches = caches
        self._linked_groups = _link_groups(plan, models)
        self.max_blocks_per_chunk = max(sum(groups.blocks_per_chunk.values()) for groups in self._linked_groups)

    def add(
        self, prompt: Prompt, start: int, runs: Mapping[int, ReferencedBlocks], step: int, *, has_checkpoint: bool
    ) -> list[CachedChunk]:
        """Add a prompt's whole chunks from `start` on, if vLLM has cached their blocks. Return those that are new.

        `runs` has each group's blocks. With `has_checkpoint`, a checkpointed group's are those of the last chunk.
        """
        keys = [cache.entry_keys(prompt) for cache in self._caches]
        num_chunks = len(prompt) // self._chunk_size
        added = []
        for groups in self._linked_groups:
            first_chunk = -(-start // self._chunk_size)
            if groups.is_checkpointed:
                first_chunk = num_chunks - 1 if has_checkpoint else num_chunks
            for index in range(first_chunk, num_chunks):
                blocks = _blocks_of_chunk(groups, runs, index)
                if blocks and (chunk := self._add_chunk(groups, keys, index, blocks, step)):
                    added.append(chunk)
        return added

    def give_up_early_windows(self, prompt: Prompt, start: int, prompt_end: int) -> None:
        """Let RAM drop the sliding windows from `start` on that no hit near `prompt_end` needs, as vLLM has.

        Otherwise they would fill RAM, and push out the last windows, without which the late saves cannot hit.
        """
        keys = [cache.entry_keys(prompt) for cache in self._caches]
        full = next((groups for groups in self._linked_groups if groups.window is None), None)
        for groups in self._linked_groups:
            if full is None or groups.window is None or groups.is_checkpointed:
                continue
            stop = min(len(prompt), prompt_end - TAIL_STEP - groups.window - self._chunk_size) // self._chunk_size
            for index in range(start // self._chunk_size, stop):
                window_keys = self._entry_keys(groups, keys, index)
                chunk = self._by_key.get(self._entry_keys(full, keys, index)[0])
                if chunk and window_keys[0] not in chunk.window_keys:
                    chunk.window_keys += window_keys
                    self._changes |= dict.fromkeys(window_keys, True)

    def find(self, prompt: Prompt, start: int) -> Iterator[CachedChunk]:
        """Yield those of a prompt's chunks that are cached, from the one at the position `start` on."""
        keys = [cache.entry_keys(prompt) for cache in self._caches]
        for index in range(start // self._chunk_size, len(prompt) // self._chunk_size):
            for groups in self._linked_groups:
                if chunk := self._by_key.get(self._entry_keys(groups, keys, index)[0]):
                    yield chunk

    def has_key(self, key: bytes) -> bool:
        """Return whether this is the first entry key of a cached chunk."""
        return key in self._by_key

    def remove(self, chunk: CachedChunk) -> None:
        """Forget a chunk without telling the daemon, as its late save begins. `release` must follow."""
        if self._by_key.get(chunk.entry_keys[0]) is chunk:
            del self._by_key[chunk.entry_keys[0]]
            for group_blocks in chunk.blocks:
                del self.by_last_block[group_blocks[-1].block_id]

    def release(self, chunk: CachedChunk) -> None:
        """Forget a chunk, and have the daemon do so too unless other blocks have it by now."""
        self.remove(chunk)
        if chunk.entry_keys[0] not in self._by_key:
            self._changes |= dict.fromkeys(chunk.entry_keys, False)
        self._changes |= dict.fromkeys((key for key in chunk.window_keys if key not in self._by_key), False)

    @property
    def has_changes(self) -> bool:
        """Whether the daemon has yet to be told of something."""
        return bool(self._changes)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """Return the keys that were released and those that were added since the last call, heads before tails."""
        changes = self._changes
        self._changes = {}
        return [key for key in reversed(changes) if not changes[key]], [key for key in changes if changes[key]]

    def _add_chunk(
        self,
        groups: LinkedGroups,
        keys: Sequence[list[bytes]],
        index: int,
        blocks: list[list[KVCacheBlock]],
        step: int,
    ) -> CachedChunk | None:
        """Add one chunk. Return None if it is cached already, or cannot be."""
        entry_keys = self._entry_keys(groups, keys, index)
        for group_blocks in blocks:
            other = self.by_last_block.get(group_blocks[-1].block_id)
            if other is None:
                continue
            if other.blocks[-1][-1].block_hash is not other.hashes[-1]:  # a late save checks its other blocks
                self.release(other)
            elif other.entry_keys != entry_keys:  # vLLM's hashes do not cover tags
                return None
            elif all(mine[-1] is theirs[-1] for mine, theirs in zip(blocks, other.blocks, strict=True)):
                self._changes |= dict.fromkeys(entry_keys, True)  # the daemon may have restarted
                return None

        hashes: list[object] = [block.block_hash for group_blocks in blocks for block in group_blocks]
        if None in hashes:
            return None
        if older := self._by_key.get(entry_keys[0]):
            self.release(older)
        chunk_keys = [keys[model][index * len(self._caches[model].model.kinds)] for model in groups.kinds]
        chunk = CachedChunk(groups, chunk_keys, entry_keys, blocks, hashes, step)
        self._by_key[entry_keys[0]] = chunk
        for group_blocks in blocks:
            self.by_last_block[group_blocks[-1].block_id] = chunk
        self._changes |= dict.fromkeys(entry_keys, True)
        return chunk

    def _entry_keys(self, groups: LinkedGroups, keys: Sequence[list[bytes]], index: int) -> list[bytes]:
        return [
            keys[model][index * len(self._caches[model].model.kinds) + kind]
            for model, kinds in groups.kinds.items()
            for kind in kinds
        ]


@dataclass(slots=True)
class Admission:
    """A request that has no blocks yet."""

    num_tokens_to_compute: int
    num_tokens_to_load: int = 0
    deadline: float | None = None  # while it waits for late saves, other than behind another request
    was_searched: bool = False  # for cached chunks that vLLM's own hit does not reach
    rescue_id: int | None = None  # of the late save of those chunks


@dataclass(slots=True)
class BlockDemand:
    """What vLLM will soon take blocks for. It is kept up while RAM has room too, as RAM can fill up at any time."""

    admissions: dict[str, Admission] = field(default_factory=dict)  # by request id
    running: dict[str, Request] = field(default_factory=dict)  # that have had their first blocks
    prefills: dict[str, Request] = field(default_factory=dict)  # those of them with more of the prompt to compute
    num_safe: int = 0  # at least so many of the first free blocks are saved, or being saved
    num_to_overtake: int = 0  # blocks that later requests may take, while the step's first one waits


class PoolKeeper:
    """In the scheduler: follows what vLLM's pool has cached, and what it is about to evict."""

    def __init__(
        self,
        config: VllmConfig,
        client: CacheClient,
        kv_cache_manager: KVCacheManager,
        builder: StepBuilder,
    ) -> None:
        self._config = config
        self._client = client
        self.block_pool = kv_cache_manager.block_pool
        self._managers = kv_cache_manager.coordinator.single_type_managers
        self._builder = builder
        self._thread = ThreadPool("vllm-pool", 1)
        self._sees_allocations = patches.wrap_allocations(self.block_pool, self._allocate)

        # From the first plan on
        self.finder: PrefixFinder | None = None
        self.cached: CachedChunks | None = None  # None if RAM is to keep its copies
        self.block_bytes = 0

        self.wants_late_saves = False  # the daemon's last word; the thread sets it
        self._last_hand_off = -math.inf
        self._loaded: dict[RequestState, range] = {}  # until vLLM has cached those blocks
        self.demand = BlockDemand()

    def has_chunk(self, key: bytes) -> bool:
        """Return whether a late save will bring the chunk with this key back. Any thread may call this."""
        cached = self.cached
        return cached is not None and cached.has_key(key)

    # The engine's life

    def on_plan(self, finder: PrefixFinder | None) -> None:
        """Start again under a new plan. None means that nothing will be cached."""
        is_first = self.finder is None
        self.finder = finder
        self.cached = None
        if finder is not None:
            self.block_bytes = _stored_bytes_per_block(finder)
            why_not = self._why_sizes_do_not_add_up(finder)
            if why_not is None:
                self.cached = CachedChunks(finder.plan, finder.models, finder.caches)
            if is_first and self.pool_bytes:
                ram_bytes = self._client.memory_capacity
                sizes = format_size(self.pool_bytes), format_size(ram_bytes) if ram_bytes else "not known yet"
                if self._config.kv_transfer_config.kv_role == "kv_producer":  # it follows chunks only to protect them
                    why_not = why_not or "this engine saves for others"
                outcome = f"RAM repeats what vLLM has, as {why_not}" if why_not else "the two add up"
                log.info("vLLM's own KV cache is %s, and kvloom's RAM is %s; %s", *sizes, outcome)
        self._loaded.clear()
        self.demand.num_safe = 0
        self._tell_daemon(is_empty=True)

    def forget_all(self) -> None:
        """Start again, as the pool has lost what it had cached."""
        self.on_plan(self.finder)

    def close(self) -> None:
        """Stop the thread."""
        self._thread.shutdown()

    # A request

    def on_new_request(self, request: Request) -> None:
        """Expect a request to need blocks soon."""
        if self.cached:
            self.demand.admissions[request.request_id] = Admission(request.num_tokens)

    def on_admitted(self, state: RequestState) -> None:
        """Learn whether RAM has filled up since the last request, and tell the daemon of a hand-off."""
        if state.options.do_remote_decode:
            self._last_hand_off = time.monotonic()
        self._tell_daemon()

    def on_local_hit(self, state: RequestState) -> None:
        """Expect a request to need no blocks for what vLLM's own cache has of it."""
        if admission := self.demand.admissions.get(state.request.request_id):
            admission.num_tokens_to_compute = state.request.num_tokens - state.num_local_computed_tokens

    def on_allocated(self, state: RequestState) -> None:
        """Note that a request has its first blocks."""
        self.demand.admissions.pop(state.request.request_id, None)
        self._loaded.pop(state, None)
        if self.cached:
            self.demand.running[state.request.request_id] = state.request
            self.demand.prefills[state.request.request_id] = state.request
            self.demand.num_safe = 0  # its hit in vLLM's own cache may have been at the head of the queue

    def on_loaded(self, state: RequestState) -> None:
        """Note that every rank has finished a request's load, and none fell short."""
        if self.cached and not state.request.num_preemptions:  # after one, the counts are those of the first load
            start = state.num_local_computed_tokens
            self._loaded[state] = range(start, start + sum(state.loaded_tokens_by_tier.values()))

    def add_save(self, save: PlannedSave, prompt: Prompt) -> bool:
        """Add the chunks of a save, which its ranks will vouch for. Return whether full RAM may decline that save."""
        if not self.cached:
            return False
        if save.state.hints.retains:  # these must be in RAM when the request ends
            for chunk in list(self.cached.find(prompt, save.start)):
                self.cached.release(chunk)
            return False
        cached = self.cached
        chunks = cached.add(prompt, save.start, save.runs, self._builder.step.number, has_checkpoint=True)
        if self._client.memory_capacity < MAX_POOLS_WITHOUT_WINDOWS * self.pool_bytes:
            cached.give_up_early_windows(prompt, save.start, save.state.request.num_prompt_tokens)

        def on_end(is_verified: bool) -> None:
            for chunk in chunks:
                chunk.is_verified = is_verified
                if not is_verified:
                    cached.release(chunk)

        save.on_end = on_end
        return not save.state.options.do_remote_decode

    def on_finished(self, state: RequestState) -> None:
        """Forget a request. Its chunks stay."""
        self.demand.admissions.pop(state.request.request_id, None)
        self.demand.running.pop(state.request.request_id, None)
        self.demand.prefills.pop(state.request.request_id, None)
        self._loaded.pop(state, None)

    # A step

    def plan_step(self, output: SchedulerOutput) -> None:
        """Take in a step, and tell the daemon what has changed."""
        if not self.cached:
            return
        scheduled = output.num_scheduled_tokens
        for state in [state for state in self._loaded if state.request.request_id in scheduled]:
            self._add_loaded(self.cached, state, self._loaded.pop(state))
        prefills = self.demand.prefills
        for request_id in [each for each, request in prefills.items() if not tokens_left(request, scheduled)]:
            del prefills[request_id]
        if self.cached.has_changes:
            self._tell_daemon()

    @property
    def pool_bytes(self) -> int:
        """The RAM that the tokens of a full pool would take."""
        return self.block_pool.num_gpu_blocks * self.block_bytes if self.block_pool.enable_caching else 0

    def _why_sizes_do_not_add_up(self, finder: PrefixFinder) -> str | None:
        plan = finder.plan
        if not self.block_pool.enable_caching:
            return "its prefix cache is off"
        if not (self._sees_allocations and hasattr(self.block_pool, "deprioritize_blocks")):
            return "this vLLM's evictions cannot be followed"
        if self._config.kv_transfer_config.kv_role == "kv_consumer":
            return "this engine saves nothing"
        if self._client.settings.blend or self._client.lossy:
            return "blending or a lossy codec is on"
        if len(plan.models) > 1:
            return "the ranks are on several nodes"
        if any(plan.chunk_size % group.block_size for group in plan.groups.values()):
            return "'chunk_size' is no multiple of its block size"
        return None

    def _tell_daemon(self, *, is_empty: bool = False) -> None:
        role = self._config.kv_transfer_config
        is_in_hand_offs = role.kv_role != "kv_both" or time.monotonic() < self._last_hand_off + HAND_OFF_SECONDS
        released, cached = self.cached.take_changes() if self.cached else ([], [])
        update = protocol.PoolUpdate(
            id=0,
            model=self.finder.models[0].model.fingerprint if self.finder else "",
            size=self.pool_bytes,
            serves_others=is_in_hand_offs or not self.cached,  # RAM is to keep its copies
            is_empty=is_empty,
            released=released,
            cached=cached,
        )
        self._thread.submit(self._send, update)

    def _send(self, update: protocol.PoolUpdate) -> None:
        wants_late_saves = False
        with contextlib.suppress(CacheFault):  # the requests' own calls count the fault
            connection = self._client.link.connection()
            update.id = connection.next_id()
            wants_late_saves = connection.call(update, protocol.PoolStatus, spin=False).wants_late_saves
        self.wants_late_saves = wants_late_saves

    def _allocate(self, get_new_blocks: Callable[..., list[KVCacheBlock]], *args: Any, **kwargs: Any) -> Any:
        """Stand in for vLLM's `get_new_blocks`, and release the chunks that it evicts with no late save."""
        blocks = get_new_blocks(*args, **kwargs)
        self.demand.num_safe -= len(blocks)
        self.demand.num_to_overtake -= len(blocks)
        try:
            for block in blocks:
                if self.cached and (chunk := self.cached.by_last_block.get(block.block_id)):
                    self.cached.release(chunk)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
        return blocks

    def _add_loaded(self, cached: CachedChunks, state: RequestState, span: range) -> None:
        if not (state.prompt and state.may_save) or state.hints.retains:
            return
        request_id = state.request.request_id
        tables = {
            group_id: ReferencedBlocks(0, manager.req_to_blocks.get(request_id, []))
            for group_id, manager in enumerate(self._managers)
        }
        prompt = state.prompt.up_to(state.request, span.stop)
        for chunk in cached.add(prompt, span.start, tables, self._builder.step.number, has_checkpoint=False):
            chunk.is_verified = True


def tokens_left(request: Request, scheduled: Mapping[str, int]) -> int:
    """Return how many tokens of its prompt a request has yet to compute, after the step `scheduled`."""
    return max(int(request.num_prompt_tokens - request.num_computed_tokens - scheduled.get(request.request_id, 0)), 0)


def _stored_bytes_per_block(finder: PrefixFinder) -> int:
    """Return the RAM that the KV in one of the pool's blocks takes, over all ranks of this node."""
    by_group = Counter[int]()
    for stored in finder.models:
        for group_ids, entry_bytes in zip(stored.group_ids, stored.entry_bytes, strict=True):
            for group_id in group_ids:
                group = finder.plan.groups[group_id]
                blocks_per_entry = group.checkpoint_blocks or finder.plan.chunk_size / group.block_size
                by_group[group_id] += math.ceil(entry_bytes / len(group_ids) / blocks_per_entry)
    return max(by_group.values())


def _blocks_of_chunk(
    groups: LinkedGroups, runs: Mapping[int, ReferencedBlocks], index: int
) -> list[list[KVCacheBlock]] | None:
    """Return each group's blocks of the chunk with this index, or None if a run lacks some."""
    blocks = []
    for group_id, count in groups.blocks_per_chunk.items():
        run = runs[group_id]
        offset = 0 if groups.is_checkpointed else index * count - run.first_index
        if offset < 0 or offset + count > len(run.blocks):
            return None
        blocks.append(run.blocks[offset : offset + count])
    return blocks


def _link_groups(plan: StoragePlan, models: Sequence[StoredModel]) -> list[LinkedGroups]:
    """Split the groups into the smallest sets that no entry and no rank's copy reaches across."""
    links = [set(group_ids) for stored in models for group_ids in stored.group_ids]
    links += [{layer.group_id for layer in share.layers} for shares in plan.shares.values() for share in shares]
    linked: list[set[int]] = []
    for link in links:
        joined = link.union(*(group_ids for group_ids in linked if group_ids & link))
        linked = [*(group_ids for group_ids in linked if not group_ids & link), joined]

    result = []
    for group_ids in linked:
        kinds = {
            index: [kind for kind, of_kind in enumerate(stored.group_ids) if of_kind <= group_ids]
            for index, stored in enumerate(models)
        }
        groups = {group_id: plan.groups[group_id] for group_id in sorted(group_ids)}
        windows = [group.window or 0 for group in groups.values()]
        result.append(
            LinkedGroups(
                blocks_per_chunk={
                    group_id: group.checkpoint_blocks or plan.chunk_size // group.block_size
                    for group_id, group in groups.items()
                },
                kinds={index: of_model for index, of_model in kinds.items() if of_model},
                is_checkpointed=any(group.checkpoint_blocks for group in groups.values()),
                window=max(windows) if all(windows) else None,
            )
        )
    return result
