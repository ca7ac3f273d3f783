"""Makes vLLM's own KV pool and the daemon's RAM add up: what full RAM has dropped is saved before vLLM evicts it.

`PoolKeeper` tells the daemon which chunks the pool holds, and starts a late save of those at the head of vLLM's queue
of free blocks, as far as its next allocations will reach. store/pools.py is the daemon's side.

Invariants:
- A late save copies only intact chunks that every rank has vouched for, after a save or a load of the same blocks.
- It has a reference to each block that it reads, and leaves the running requests the blocks that they need.
- No step waits for it. A request that is not running yet may, for `MAX_WAIT_SECONDS` at a time.
"""

import contextlib
import itertools
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvloom.client.cache_client import CacheClient
from kvloom.client.rpc import CacheFault
from kvloom.core import protocol
from kvloom.core.parsing import format_size
from kvloom.core.prompt import Prompt
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.free_queue import read_queue_head
from kvloom.engines.vllm.held_chunks import HeldChunk, HeldChunks, LinkedGroups
from kvloom.engines.vllm.lookup import PrefixFinder
from kvloom.engines.vllm.messages import LateChunks, LateSaveSpec, StepBuilder
from kvloom.engines.vllm.request import LookupResult, RequestState
from kvloom.engines.vllm.saves import BlockReferences, PlannedSave, ReferencedBlocks, SavesInFlight

log = logging.getLogger("kvloom")

STEPS_AHEAD = 3  # from planning a late save until its blocks are free again, with async scheduling
MAX_WAIT_SECONDS = 1.0
# The margin is saved beyond what is known to be needed, so that a short request need not wait. RAM and the pool both
# hold it, so it is the smaller of these two shares.
MARGIN_OF_RAM = 1 / 64
MARGIN_OF_POOL = 1 / 8
MAX_POOLS_WITHOUT_WINDOWS = 4  # RAM of this many pools has room for the sliding windows in the middle of prompts
HAND_OFF_SECONDS = 600.0  # after its last hand-off, an engine's entries count as needed by others


@dataclass(eq=False, slots=True)
class _LateSave:
    chunks: list[HeldChunk]
    next_to_evict: list[KVCacheBlock]  # those of its blocks that go back to the head of the queue
    held_in: HeldChunks
    num_ranks_done: int = 0


@dataclass(slots=True)
class _Admission:
    """A request that has no blocks yet."""

    num_tokens_to_compute: int
    num_tokens_to_load: int = 0
    deadline: float | None = None  # while it waits for late saves
    was_searched: bool = False  # for held chunks that vLLM's own hit does not reach
    rescue: _LateSave | None = None  # of those chunks


class PoolKeeper:
    """In the scheduler: follows what vLLM's pool holds, and what it is about to evict."""

    def __init__(
        self,
        config: VllmConfig,
        client: CacheClient,
        kv_cache_manager: KVCacheManager,
        references: BlockReferences,
        saves: SavesInFlight,
        builder: StepBuilder,
    ) -> None:
        self._config = config
        self._client = client
        self._block_pool = kv_cache_manager.block_pool
        self._managers = kv_cache_manager.coordinator.single_type_managers
        self._references = references
        self._saves = saves
        self._builder = builder
        self._step_tokens: int = config.scheduler_config.max_num_batched_tokens
        self._num_drafts: int = getattr(config.speculative_config, "num_speculative_tokens", None) or 0
        self._thread = ThreadPool("vllm-pool", 1)
        self._sees_allocations = patches.wrap_allocations(self._block_pool, self._allocate)

        # From the first plan on
        self._finder: PrefixFinder | None = None
        self._held: HeldChunks | None = None  # None if RAM is to keep its copies
        self._block_bytes = 0

        self._wants_late_saves = False  # the daemon's last word; the thread sets it
        self._last_hand_off = -math.inf
        self._late_saves: dict[int, _LateSave] = {}  # by save id
        self._admissions: dict[str, _Admission] = {}  # by request id
        self._prefills: dict[str, Request] = {}  # that have their first blocks, and have more to compute
        self._loaded: dict[RequestState, range] = {}  # until vLLM has cached those blocks
        self._num_running = 0
        self._num_safe = 0  # at least so many of the queue's first blocks are saved, or being saved

        # In the current step
        self._waiting: list[RequestState] = []
        self._num_to_overtake = 0  # blocks that later requests may take, while the first one waits

    @property
    def is_saving(self) -> bool:
        """Whether some rank has yet to finish a late save."""
        return bool(self._late_saves)

    def holds(self, key: bytes) -> bool:
        """Return whether a late save will bring the chunk with this key back. Any thread may call this."""
        held = self._held
        return held is not None and held.has_key(key)

    # The engine's life

    def on_plan(self, finder: PrefixFinder | None) -> None:
        """Start again under a new plan. None means that nothing will be cached."""
        is_first = self._finder is None
        self._finder = finder
        self._held = None
        if finder is not None:
            self._block_bytes = _stored_bytes_per_block(finder)
            why_not = self._why_sizes_do_not_add_up(finder)
            if why_not is None:
                self._held = HeldChunks(finder.plan, finder.models, finder.caches)
            if is_first and self._pool_bytes:
                sizes = format_size(self._pool_bytes), format_size(self._client.memory_capacity)
                if self._config.kv_transfer_config.kv_role == "kv_producer":  # it holds chunks only to protect them
                    why_not = why_not or "this engine saves for others"
                outcome = f"RAM repeats what vLLM holds, as {why_not}" if why_not else "the two add up"
                log.info("vLLM's own KV cache holds %s, and kvloom's RAM %s; %s", *sizes, outcome)
        self._loaded.clear()
        self._num_safe = 0
        self._tell_daemon(is_empty=True)

    def forget_all(self) -> None:
        """Start again, as the pool has lost what it held."""
        self.on_plan(self._finder)

    def close(self) -> None:
        """Stop the thread."""
        self._thread.shutdown()

    # A request

    def on_new_request(self, request: Request) -> None:
        """Expect a request to need blocks soon."""
        if self._held:
            self._admissions[request.request_id] = _Admission(request.num_tokens)

    def on_admitted(self, state: RequestState) -> None:
        """Learn whether RAM has filled up since the last request, and tell the daemon of a hand-off."""
        if state.options.do_remote_decode:
            self._last_hand_off = time.monotonic()
        self._tell_daemon()

    def on_local_hit(self, state: RequestState) -> None:
        """Expect a request to need no blocks for what vLLM's own cache has of it."""
        if admission := self._admissions.get(state.request.request_id):
            admission.num_tokens_to_compute = state.request.num_tokens - state.num_local_computed_tokens

    def must_wait(self, state: RequestState, num_tokens_to_load: int, result: LookupResult | None) -> bool:
        """Return whether a request is to get no blocks yet, as late saves of those blocks, or of its hit, must end."""
        if not self._held:
            return False
        request = state.request
        admission = self._admissions.setdefault(request.request_id, _Admission(0))
        admission.num_tokens_to_load = num_tokens_to_load
        admission.num_tokens_to_compute = request.num_tokens - state.num_local_computed_tokens - num_tokens_to_load
        now = time.monotonic()
        is_overdue = admission.deadline is not None and now > admission.deadline
        if is_overdue or self._saves.is_stalled or not (self._wants_late_saves or admission.rescue):
            return False
        if not (self._waits_for_rescue(state, admission, result) or self._waits_for_blocks(state, admission)):
            admission.deadline = None
            return False
        admission.deadline = admission.deadline or now + MAX_WAIT_SECONDS
        return True

    def on_allocated(self, state: RequestState) -> None:
        """Note that a request has its first blocks."""
        self._admissions.pop(state.request.request_id, None)
        self._loaded.pop(state, None)
        if self._held:
            self._prefills[state.request.request_id] = state.request
            self._num_safe = 0  # its hit in vLLM's own cache may have been at the head of the queue

    def on_loaded(self, state: RequestState) -> None:
        """Note that every rank has finished a request's load, and none fell short."""
        if self._held and not state.request.num_preemptions:  # after one, the counts are those of the first load
            start = state.num_local_computed_tokens
            self._loaded[state] = range(start, start + sum(state.loaded_tokens_by_tier.values()))

    def hold(self, save: PlannedSave, prompt: Prompt) -> bool:
        """Add the chunks of a save, which its ranks will vouch for. Return whether full RAM may decline that save."""
        if not self._held:
            return False
        if save.state.hints.retains:  # these must be in RAM when the request ends
            for chunk in list(self._held.find(prompt, save.start)):
                self._held.release(chunk)
            return False
        held = self._held
        chunks = held.add(prompt, save.start, save.runs, self._builder.step.number, has_checkpoint=True)
        if self._client.memory_capacity < MAX_POOLS_WITHOUT_WINDOWS * self._pool_bytes:
            held.give_up_early_windows(prompt, save.start, save.state.request.num_prompt_tokens)

        def on_end(is_verified: bool) -> None:
            for chunk in chunks:
                chunk.is_verified = is_verified
                if not is_verified:
                    held.release(chunk)

        save.on_end = on_end
        return not save.state.options.do_remote_decode

    def on_finished(self, state: RequestState) -> None:
        """Forget a request. Its chunks stay."""
        self._admissions.pop(state.request.request_id, None)
        self._prefills.pop(state.request.request_id, None)
        self._loaded.pop(state, None)

    # A step

    def plan_step(self, output: SchedulerOutput) -> None:
        """Start the late saves that the coming steps need, and tell the daemon what has changed."""
        waiting = self._waiting
        self._waiting = []
        if not self._held:
            return
        scheduled = output.num_scheduled_tokens
        self._num_running = len(scheduled)
        for state in [state for state in self._loaded if state.request.request_id in scheduled]:
            self._hold_loaded(self._held, state, self._loaded.pop(state))
        for request_id in [each for each, request in self._prefills.items() if not _tokens_left(request, scheduled)]:
            del self._prefills[request_id]
        if self._wants_late_saves and not self._saves.is_stalled:
            self._save_ahead(scheduled, waiting)
        if self._held.has_changes:
            self._tell_daemon()

    def on_rank_done(self, save_id: int, num_ranks: int) -> bool:
        """Count one rank's report of a save, and free its blocks after the last. Return False if it is no late save."""
        save = self._late_saves.get(save_id)
        if save is None:
            return False
        save.num_ranks_done += 1
        if save.num_ranks_done == num_ranks:
            del self._late_saves[save_id]
            self._references.release_all(save)
            self._block_pool.deprioritize_blocks(save.next_to_evict)
            for chunk in save.chunks:
                save.held_in.release(chunk)
        return True

    @property
    def _pool_bytes(self) -> int:
        return self._block_pool.num_gpu_blocks * self._block_bytes if self._block_pool.enable_caching else 0

    @property
    def _num_returning(self) -> int:
        """The blocks that late saves will put back at the head of the queue."""
        return sum(len(save.next_to_evict) for save in self._late_saves.values())

    def _why_sizes_do_not_add_up(self, finder: PrefixFinder) -> str | None:
        plan = finder.plan
        if not self._block_pool.enable_caching:
            return "its prefix cache is off"
        if not (self._sees_allocations and hasattr(self._block_pool, "deprioritize_blocks")):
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
        released, held = self._held.take_changes() if self._held else ([], [])
        update = protocol.PoolUpdate(
            id=0,
            model=self._finder.models[0].model.fingerprint if self._finder else "",
            size=self._pool_bytes,
            serves_others=is_in_hand_offs or not self._held,  # RAM is to keep its copies
            is_empty=is_empty,
            released=released,
            held=held,
        )
        self._thread.submit(self._send, update)

    def _send(self, update: protocol.PoolUpdate) -> None:
        wants_late_saves = False
        with contextlib.suppress(CacheFault):  # the requests' own calls count the fault
            connection = self._client.link.connection()
            update.id = connection.next_id()
            wants_late_saves = connection.call(update, protocol.PoolStatus, spin=False).wants_late_saves
        self._wants_late_saves = wants_late_saves

    def _allocate(self, get_new_blocks: Callable[..., list[KVCacheBlock]], *args: Any, **kwargs: Any) -> Any:
        """Stand in for vLLM's `get_new_blocks`, and release the chunks that it evicts with no late save."""
        blocks = get_new_blocks(*args, **kwargs)
        self._num_safe -= len(blocks)
        self._num_to_overtake -= len(blocks)
        try:
            for block in blocks:
                if self._held and (chunk := self._held.by_last_block.get(block.block_id)):
                    self._held.release(chunk)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
        return blocks

    def _hold_loaded(self, held: HeldChunks, state: RequestState, span: range) -> None:
        if not (state.prompt and state.may_save) or state.hints.retains:
            return
        request_id = state.request.request_id
        tables = {
            group_id: ReferencedBlocks(0, manager.req_to_blocks.get(request_id, []))
            for group_id, manager in enumerate(self._managers)
        }
        prompt = state.prompt.up_to(state.request, span.stop)
        for chunk in held.add(prompt, span.start, tables, self._builder.step.number, has_checkpoint=False):
            chunk.is_verified = True

    # How many blocks vLLM will take

    def _blocks_for(self, *, computed: int, loaded: int = 0) -> int:
        """Return about how many blocks vLLM allocates to compute and to load so many tokens."""
        assert self._finder
        num_blocks = 0
        for group in self._finder.plan.groups.values():
            if group.is_recurrent:  # a step takes a block for the state that it ends with, and one for a checkpoint
                num_blocks += bool(loaded) + math.ceil(computed / self._step_tokens) * (2 + self._num_drafts)
            else:
                num_blocks += math.ceil((min(loaded, group.window or loaded) + computed) / group.block_size)
        return num_blocks

    def _blocks_ahead(self, scheduled: Mapping[str, int], more_tokens: Iterable[int] = ()) -> int:
        """Return the blocks that the next steps take after `scheduled`, if they also have `more_tokens` to compute."""
        limit = STEPS_AHEAD * self._step_tokens
        num_tokens = STEPS_AHEAD * self._num_running
        for count in itertools.chain((_tokens_left(each, scheduled) for each in self._prefills.values()), more_tokens):
            num_tokens += count
            if num_tokens >= limit:
                return self._blocks_for(computed=limit)
        return self._blocks_for(computed=num_tokens)

    def _waits_for_blocks(self, state: RequestState, admission: _Admission) -> bool:
        """Return whether a request's first steps would evict chunks that are not saved yet."""
        assert self._held
        to_load = admission.num_tokens_to_load
        to_compute = admission.num_tokens_to_compute
        num_in_all = self._blocks_for(computed=to_compute, loaded=to_load)
        if self._waiting:
            must_wait = num_in_all > self._num_to_overtake
        else:
            num_spare = self._block_pool.get_num_free_blocks() + self._num_returning - num_in_all
            if num_spare < 0:  # vLLM makes it wait, and keeps its place in the line
                return False
            num_needed = self._blocks_for(computed=0, loaded=to_load) + self._blocks_ahead({}, [to_compute])
            head = read_queue_head(self._block_pool, self._held, num_needed, state)
            self._num_to_overtake = min(head.num_ready, num_spare)
            if self.is_saving:
                must_wait = head.num_ready < num_needed
            else:
                must_wait = bool(head.chunks) and self._num_lendable({}) > 0
        if must_wait:
            self._waiting.append(state)
        return must_wait

    def _waits_for_rescue(self, state: RequestState, admission: _Admission, result: LookupResult | None) -> bool:
        """Save the request's chunks that the pool holds beyond its hit, and then have it looked up again.

        vLLM cannot use those if it has evicted an earlier block, or the window or the state that they end with.
        """
        assert self._held and self._finder
        if admission.rescue:
            if admission.rescue not in self._late_saves.values():
                admission.rescue = None
                state.cancel_lookup()
            return True
        if admission.was_searched or result is None or not state.may_load:
            return False
        admission.was_searched = True
        hit_end = state.num_local_computed_tokens + admission.num_tokens_to_load
        chunk_size = self._finder.plan.chunk_size
        if any(chunk.is_verified for chunk in self._held.find(result.prompt, hit_end + -hit_end % chunk_size)):
            chunks = [chunk for chunk in self._held.find(result.prompt, hit_end) if chunk.is_verified]
            admission.rescue = self._start_late_save(chunks[::-1], set(), self._num_lendable({}))
        return admission.rescue is not None

    # Late saves

    def _save_ahead(self, scheduled: Mapping[str, int], waiting: Sequence[RequestState]) -> None:
        """Save the head of the queue, as far as the next steps and the waiting requests will reach."""
        assert self._held
        to_compute = (admission.num_tokens_to_compute for admission in self._admissions.values())
        num_needed = self._blocks_ahead(scheduled, to_compute)
        for state in waiting:
            if admission := self._admissions.get(state.request.request_id):
                num_needed += self._blocks_for(computed=0, loaded=admission.num_tokens_to_load)
        margin_bytes = min(MARGIN_OF_RAM * self._client.memory_capacity, MARGIN_OF_POOL * self._pool_bytes)
        margin = int(margin_bytes / self._block_bytes)
        num_returning = self._num_returning
        num_free = self._block_pool.get_num_free_blocks() + num_returning
        if not waiting and self._num_safe >= min(num_needed + margin // 2, num_free):
            return
        num_to_read = num_needed + margin - num_returning
        head = read_queue_head(self._block_pool, self._held, num_to_read, waiting[0] if waiting else None)
        self._start_late_save(head.chunks, head.block_ids, self._num_lendable(scheduled))
        self._num_safe = head.num_blocks + num_returning

    def _num_lendable(self, scheduled: Mapping[str, int]) -> int:
        """Return how many blocks late saves may take out of the queue, without a running request going short."""
        return int(self._block_pool.get_num_free_blocks() - self._blocks_ahead(scheduled))

    def _start_late_save(self, chunks: Iterable[HeldChunk], at_head: set[int], max_blocks: int) -> _LateSave | None:
        """Save chunks, which come tail first, up to `max_blocks`. `at_head` has the ids of the blocks to evict."""
        assert self._held
        save = _LateSave([], [], self._held)
        blocks: list[KVCacheBlock] = []
        for chunk in chunks:
            if len(blocks) >= max_blocks:
                break
            if not (chunk.is_verified and chunk.is_intact):
                self._held.release(chunk)
                continue
            self._held.remove(chunk)
            save.chunks.append(chunk)
            blocks += itertools.chain.from_iterable(chunk.blocks)
            # A chunk's first blocks may be those of a prefix that others use. Such a block must not go to the head.
            for of_one_position in reversed(list(itertools.zip_longest(*chunk.blocks))):
                if any(block and block.block_id in at_head for block in of_one_position):
                    save.next_to_evict += [block for block in of_one_position if block and not block.ref_cnt]
        if not save.chunks:
            return None
        save_id = self._saves.next_id()
        spec = LateSaveSpec(save_id, min(chunk.step for chunk in save.chunks), self._describe(save.chunks[::-1]))
        save.next_to_evict = list({block.block_id: block for block in save.next_to_evict}.values())
        self._references.acquire(save, 0, blocks[::-1])
        self._late_saves[save_id] = save
        self._builder.step.late_saves.append(spec)
        return save

    def _describe(self, chunks: Iterable[HeldChunk]) -> list[LateChunks]:
        assert self._finder
        by_groups: dict[LinkedGroups, list[HeldChunk]] = defaultdict(list)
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
                described.append(LateChunks(self._finder.models[model].model.fingerprint, chunk_keys, block_ids))
        return described


def _tokens_left(request: Request, scheduled: Mapping[str, int]) -> int:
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
