"""Saves what full RAM has dropped before vLLM evicts it, so that vLLM's own KV pool and RAM add up.

It reads vLLM's queue of free blocks as far as the next allocations will reach. While RAM has room, nothing here runs.

Invariants:
- A late save copies only intact chunks that every rank has vouched for, after a save or a load of the same blocks.
- It has a reference to each block that it reads, and leaves the running requests the blocks of their next steps.
- It has about one step's worth of blocks. So of many at once, the first ends before those steps have run.
- A request that is not running yet may wait for it: for `MAX_WAIT_SECONDS` at a time, once it is the first in line.
"""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvloom.client.cache_client import CacheClient
from kvloom.engines.vllm.messages import LateChunks, LateSaveSpec, StepBuilder
from kvloom.engines.vllm.pool import Admission, CachedChunk, CachedChunks, LinkedGroups, PoolKeeper, tokens_left
from kvloom.engines.vllm.request import LookupResult, RequestState
from kvloom.engines.vllm.saves import BlockReferences, SavesInFlight

STEPS_AHEAD = 3  # from planning a late save until its blocks are free again, with async scheduling
DECODE_STEPS_AHEAD = 16  # the same, in steps that only decode: those are shorter than a late save
MAX_WAIT_SECONDS = 1.0
# The margin is saved beyond what is known to be needed, so that a short request need not wait. RAM and the pool both
# have it, so it is the smaller of these two shares.
MARGIN_OF_RAM = 1 / 64
MARGIN_OF_POOL = 1 / 8


@dataclass(eq=False, slots=True)
class _LateSave:
    chunks: list[CachedChunk]
    next_to_evict: list[KVCacheBlock]  # those of its blocks that go back to the head of the queue
    cached_in: CachedChunks
    started: float
    num_ranks_done: int = 0


@dataclass(slots=True)
class _QueueHead:
    """The first blocks of the free queue."""

    num_blocks: int = 0
    chunks: dict[CachedChunk, None] = field(default_factory=dict)  # whose last blocks are among them, in order
    block_ids: set[int] = field(default_factory=set)  # from the first of those on


class LateSaver:
    """In the scheduler: plans the late saves, and delays the requests that must wait for one."""

    def __init__(
        self,
        config: VllmConfig,
        client: CacheClient,
        pool: PoolKeeper,
        references: BlockReferences,
        saves: SavesInFlight,
        builder: StepBuilder,
    ) -> None:
        self.running: dict[int, _LateSave] = {}  # by save id
        self.waiting: list[RequestState] = []  # in the current step
        self._client = client
        self._pool = pool
        self._block_pool = pool.block_pool
        self._demand = pool.demand
        self._references = references
        self._saves = saves
        self._builder = builder
        self._step_tokens: int = config.scheduler_config.max_num_batched_tokens
        self._num_drafts: int = getattr(config.speculative_config, "num_speculative_tokens", None) or 0

    def must_wait(self, state: RequestState, num_tokens_to_load: int, result: LookupResult | None) -> bool:
        """Return whether a request is to get no blocks yet, as late saves of those blocks, or of its hit, must end."""
        if not self._pool.cached:
            return False
        request = state.request
        admission = self._demand.admissions.setdefault(request.request_id, Admission(0))
        admission.num_tokens_to_load = num_tokens_to_load
        admission.num_tokens_to_compute = request.num_tokens - state.num_local_computed_tokens - num_tokens_to_load
        if admission.rescue_id is not None and admission.rescue_id not in self.running:
            admission.rescue_id = None
            admission.deadline = None
            state.cancel_lookup()  # as RAM has more of it now
            return True
        now = time.monotonic()
        is_overdue = admission.deadline is not None and now > admission.deadline
        if is_overdue or self._is_behind(now):
            return False
        if self._waits_for_rescue(state, admission, result):
            admission.deadline = admission.deadline or now + MAX_WAIT_SECONDS
            return True
        must_wait = self._waits_for_blocks(state, admission)
        # One that waits behind another has no deadline yet. It may have to queue for long before its own turn comes.
        is_first = must_wait and self.waiting[0] is state
        admission.deadline = (admission.deadline or now + MAX_WAIT_SECONDS) if is_first else None
        return must_wait

    def plan_step(self, scheduled: Mapping[str, int]) -> None:
        """Start the late saves that the steps after `scheduled` need."""
        waiting = self.waiting
        self.waiting = []
        if self._pool.cached and self._pool.wants_late_saves and not self._saves.is_stalled:
            self._save_ahead(scheduled, waiting)

    def on_rank_done(self, save_id: int, num_ranks: int) -> None:
        """Count one rank's report of a late save, and free its blocks after the last."""
        save = self.running[save_id]
        save.num_ranks_done += 1
        if save.num_ranks_done == num_ranks:
            del self.running[save_id]
            self._references.release_all(save)
            self._block_pool.deprioritize_blocks(save.next_to_evict)
            for chunk in save.chunks:
                save.cached_in.release(chunk)

    @property
    def _num_returning(self) -> int:
        """The blocks that late saves will put back at the head of the queue."""
        return sum(len(save.next_to_evict) for save in self.running.values())

    def _is_behind(self, now: float) -> bool:
        """Return whether saves take so long that no request is to wait for another."""
        oldest = next(iter(self.running.values()), None)
        return self._saves.is_stalled or (oldest is not None and now > oldest.started + MAX_WAIT_SECONDS)

    # How many blocks vLLM will take

    def _blocks_for(self, *, computed: int, loaded: int = 0) -> int:
        """Return about how many blocks vLLM allocates to compute and to load so many tokens."""
        assert self._pool.finder
        num_blocks = 0
        for group in self._pool.finder.plan.groups.values():
            if group.is_recurrent:  # a step takes a block for the state that it ends with, and one for a checkpoint
                num_blocks += bool(loaded) + math.ceil(computed / self._step_tokens) * (2 + self._num_drafts)
            else:
                num_blocks += math.ceil((min(loaded, group.window or loaded) + computed) / group.block_size)
        return num_blocks

    def _blocks_ahead(self, scheduled: Mapping[str, int], more_tokens: Iterable[int] = ()) -> int:
        """Return the blocks that the next steps take after `scheduled`, if they also have `more_tokens` to compute."""
        limit = STEPS_AHEAD * self._step_tokens
        num_tokens = STEPS_AHEAD * len(self._demand.running) * (1 + self._num_drafts)
        prefill_tokens = (tokens_left(request, scheduled) for request in self._demand.prefills.values())
        for count in itertools.chain(prefill_tokens, more_tokens):
            num_tokens += count
            if num_tokens >= limit:
                return self._blocks_for(computed=limit)
        return self._blocks_for(computed=num_tokens)

    def _blocks_to_decode(self) -> int:
        """Return the blocks that the running requests reach in their next steps. They may all need one at once."""
        assert self._pool.finder
        num_tokens = DECODE_STEPS_AHEAD * (1 + self._num_drafts)
        num_groups_by_size = Counter(group.block_size for group in self._pool.finder.plan.groups.values())
        return sum(
            num_groups * (((request.num_computed_tokens - 1) % block_size + num_tokens) // block_size)
            for block_size, num_groups in num_groups_by_size.items()
            for request in self._demand.running.values()
        )

    def _waits_for_blocks(self, state: RequestState, admission: Admission) -> bool:
        """Return whether a request's first steps would evict chunks that are not saved yet."""
        assert self._pool.cached
        to_load = admission.num_tokens_to_load
        to_compute = admission.num_tokens_to_compute
        num_in_all = self._blocks_for(computed=to_compute, loaded=to_load)
        if self.waiting:
            must_wait = num_in_all > self._demand.num_to_overtake
        else:
            num_spare = self._block_pool.get_num_free_blocks() + self._num_returning - num_in_all
            if num_spare < 0:  # vLLM makes it wait, and keeps its place in the line
                return False
            num_needed = self._blocks_for(computed=0, loaded=to_load) + self._blocks_ahead({}, [to_compute])
            num_ready, is_next_unsaved = _count_ready(self._block_pool, self._pool.cached, num_needed, state)
            self._demand.num_to_overtake = min(num_ready, num_spare)
            must_wait = num_ready < num_needed if self.running else is_next_unsaved and self._num_lendable({}) > 0
        if must_wait:
            self.waiting.append(state)
        return must_wait

    def _waits_for_rescue(self, state: RequestState, admission: Admission, result: LookupResult | None) -> bool:
        """Save the request's chunks that the pool has beyond its hit, and then have it looked up again.

        vLLM cannot use those if it has evicted an earlier block, or the window or the state that they end with.
        """
        assert self._pool.cached and self._pool.finder
        if admission.rescue_id is not None:
            return True
        if admission.was_searched or result is None or not state.may_load:
            return False
        admission.was_searched = True
        hit_end = state.num_local_computed_tokens + admission.num_tokens_to_load
        chunk_size = self._pool.finder.plan.chunk_size
        if any(chunk.is_verified for chunk in self._pool.cached.find(result.prompt, hit_end + -hit_end % chunk_size)):
            chunks = [chunk for chunk in self._pool.cached.find(result.prompt, hit_end) if chunk.is_verified]
            num_running_before = len(self.running)
            self._start_late_saves(chunks[::-1], set(), self._num_lendable({}))
            if len(self.running) > num_running_before:
                admission.rescue_id = max(self.running)  # they end in order
        return admission.rescue_id is not None

    # Late saves

    def _save_ahead(self, scheduled: Mapping[str, int], waiting: Sequence[RequestState]) -> None:
        """Save the head of the queue, as far as the next steps and the waiting requests will reach."""
        assert self._pool.cached
        to_compute = (admission.num_tokens_to_compute for admission in self._demand.admissions.values())
        num_needed = self._blocks_ahead(scheduled, to_compute)
        for state in waiting:
            if admission := self._demand.admissions.get(state.request.request_id):
                num_needed += self._blocks_for(computed=0, loaded=admission.num_tokens_to_load)
        margin_bytes = min(MARGIN_OF_RAM * self._client.memory_capacity, MARGIN_OF_POOL * self._pool.pool_bytes)
        margin = int(margin_bytes / self._pool.block_bytes)
        num_returning = self._num_returning
        num_free = self._block_pool.get_num_free_blocks() + num_returning
        if not waiting and self._demand.num_safe >= min(num_needed + margin // 2, num_free):
            return
        num_lendable = self._num_lendable(scheduled)
        if not num_lendable:
            return
        num_to_read = num_needed + margin - num_returning
        head = _read_queue_head(self._block_pool, self._pool.cached, num_to_read, waiting[0] if waiting else None)
        are_all_started = self._start_late_saves(head.chunks, head.block_ids, num_lendable)
        self._demand.num_safe = head.num_blocks + num_returning if are_all_started else 0

    def _num_lendable(self, scheduled: Mapping[str, int]) -> int:
        """Return how many blocks late saves may take out of the queue, without a running request going short."""
        assert self._pool.cached
        num_reserved = self._blocks_ahead(scheduled) + self._blocks_to_decode()
        num_spare: int = self._block_pool.get_num_free_blocks() - num_reserved
        return num_spare if num_spare >= self._pool.cached.max_blocks_per_chunk else 0

    def _start_late_saves(self, chunks: Iterable[CachedChunk], at_head: set[int], max_blocks: int) -> bool:
        """Save chunks, which come tail first, up to `max_blocks`. Return whether that covers all of them.

        `at_head` has the ids of the blocks that vLLM is to evict next.
        """
        assert self._pool.cached
        blocks_per_save = self._blocks_for(computed=self._step_tokens)
        chunks_by_save: dict[int, list[CachedChunk]] = defaultdict(list)
        num_blocks = 0
        for chunk in chunks:
            if not (chunk.is_verified and chunk.is_intact):
                self._pool.cached.release(chunk)
                continue
            save_number = num_blocks // blocks_per_save
            num_blocks += len(chunk.hashes)
            if num_blocks > max_blocks:
                break
            chunks_by_save[save_number].append(chunk)
        for of_one_save in chunks_by_save.values():
            self._start_late_save(of_one_save, at_head)
        return num_blocks <= max_blocks

    def _start_late_save(self, chunks: list[CachedChunk], at_head: set[int]) -> None:
        assert self._pool.cached
        blocks: list[KVCacheBlock] = []
        next_to_evict: dict[int, KVCacheBlock] = {}
        for chunk in chunks:
            self._pool.cached.remove(chunk)
            blocks += itertools.chain.from_iterable(chunk.blocks)
            # A chunk's first blocks may be those of a prefix that others use. Such a block must not go to the head.
            for of_one_position in reversed(list(itertools.zip_longest(*chunk.blocks))):
                if any(block and block.block_id in at_head for block in of_one_position):
                    next_to_evict |= {block.block_id: block for block in of_one_position if block and not block.ref_cnt}
        save = _LateSave(chunks, list(next_to_evict.values()), self._pool.cached, started=time.monotonic())
        save_id = self._saves.next_id()
        spec = LateSaveSpec(save_id, min(chunk.step for chunk in chunks), self._describe(chunks[::-1]))
        self._references.acquire(save, 0, blocks[::-1])
        self.running[save_id] = save
        self._builder.step.late_saves.append(spec)

    def _describe(self, chunks: Iterable[CachedChunk]) -> list[LateChunks]:
        assert self._pool.finder
        by_groups: dict[LinkedGroups, list[CachedChunk]] = defaultdict(list)
        for chunk in chunks:
            by_groups[chunk.groups].append(chunk)
        described = []
        for groups, alike in by_groups.items():
            block_ids = {
                group_id: [block.block_id for chunk in alike for block in chunk.blocks[index]]
                for index, group_id in enumerate(groups.blocks_per_chunk)
            }
            for index, model in enumerate(groups.kinds):
                chunk_keys = [chunk.chunk_keys[index] for chunk in alike]
                fingerprint = self._pool.finder.models[model].model.fingerprint
                described.append(LateChunks(fingerprint, chunk_keys, block_ids))
        return described


def _read_queue_head(
    pool: BlockPool, cached: CachedChunks, num_blocks: int, waiting: RequestState | None
) -> _QueueHead:
    """Look at so many blocks. Those that the request `waiting` hits will leave the queue, and so do not count."""
    head = _QueueHead()
    last_chunk_ids: set[int] = set()
    for block in _free_blocks(pool, waiting):
        if head.num_blocks >= num_blocks and block.block_id not in last_chunk_ids:  # no chunk is cut in two
            break
        head.num_blocks += 1
        if chunk := cached.by_last_block.get(block.block_id):
            head.chunks[chunk] = None
            last_chunk_ids = {each.block_id for group_blocks in chunk.blocks for each in group_blocks}
        if head.chunks:
            head.block_ids.add(block.block_id)
    return head


def _count_ready(pool: BlockPool, cached: CachedChunks, limit: int, waiting: RequestState) -> tuple[int, bool]:
    """Return how many blocks vLLM may take with no loss, up to `limit`, and whether an unsaved chunk ends them."""
    num_ready = 0
    for block in itertools.islice(_free_blocks(pool, waiting), limit):
        if block.block_id in cached.by_last_block:
            return num_ready, True
        num_ready += 1
    return num_ready, False


def _free_blocks(pool: BlockPool, waiting: RequestState | None) -> Iterator[KVCacheBlock]:
    """Yield the free blocks in the order in which vLLM takes them, less those of a request's own hit."""
    blocks: Iterator[KVCacheBlock] = pool.free_block_queue.iter_blocks_after(None)
    if waiting is None or not waiting.num_local_computed_tokens:
        return blocks
    hit_end = waiting.num_local_computed_tokens
    hashes = waiting.request.block_hashes

    def is_hit(block: KVCacheBlock) -> bool:
        end = block.block_hash_num_tokens
        return bool(end and end <= hit_end and block.block_hash.startswith(hashes[end // pool.hash_block_size - 1]))

    return itertools.filterfalse(is_hit, blocks)
