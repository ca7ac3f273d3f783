"""Decides which of a request's KV to save after a step, and keeps its blocks until the workers have saved them.

A checkpoint is what a KV cache group needs to resume at one position: a recurrent state, or a short window of opaque
pages. Most models have none, and are simply saved chunk by chunk.

Invariants:
- A save has a reference to each block that it reads, until every rank has reported it.
- Each referenced run of blocks has one owner, a request or a save. So none outlives both, whatever goes wrong.
- In a model with checkpoints, every save ends at one. So no attention KV is stored that no hit could use.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvloom.config import Settings
from kvloom.core.keys import TAIL_STEP, shorter_tail_end
from kvloom.engines.vllm.messages import BlockRun
from kvloom.engines.vllm.request import RequestState
from kvloom.engines.vllm.startup.plan import StoragePlan, frees_early_blocks

NEVER = sys.maxsize  # a position that no request reaches
BoundaryState = tuple[int, int, int]  # a recurrent state that vLLM offers for saving: its group, block id and position


@dataclass(frozen=True, eq=False, slots=True)
class ReferencedBlocks:
    """Blocks that follow each other in a request's block table, and that vLLM cannot give to another request."""

    first_index: int  # in the table
    blocks: list[KVCacheBlock]

    @property
    def stop_index(self) -> int:
        """The index after the last block's."""
        return self.first_index + len(self.blocks)


class BlockReferences:
    """The connector's references to blocks of vLLM's pool, by owner."""

    def __init__(self, block_pool: BlockPool) -> None:
        self._block_pool = block_pool
        self._by_owner: dict[Hashable, list[ReferencedBlocks]] = {}

    def acquire(self, owner: Hashable, first_index: int, blocks: list[KVCacheBlock]) -> ReferencedBlocks:
        """Add a reference to each of the blocks."""
        run = ReferencedBlocks(first_index, blocks)
        self._block_pool.touch(blocks)
        self._by_owner.setdefault(owner, []).append(run)
        return run

    def transfer(self, owner: Hashable, run: ReferencedBlocks, new_owner: Hashable) -> None:
        """Give a run's references to another owner."""
        self._by_owner[owner].remove(run)
        self._by_owner.setdefault(new_owner, []).append(run)

    def release(self, owner: Hashable, run: ReferencedBlocks) -> None:
        """Drop a run's references."""
        self._by_owner[owner].remove(run)
        self._free(run)

    def release_all(self, owner: Hashable) -> None:
        """Drop all of an owner's references."""
        for run in self._by_owner.pop(owner, ()):
            self._free(run)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Drop every reference during the `with` block. vLLM resets its prefix cache only if no block is in use."""
        runs = [run for owned in self._by_owner.values() for run in owned]
        for run in runs:
            self._free(run)
        try:
            yield
        finally:
            for run in runs:
                self._block_pool.touch(run.blocks)

    def _free(self, run: ReferencedBlocks) -> None:
        self._block_pool.free_blocks(run.blocks[::-1])  # last first, as vLLM does, so that a prefix is evicted last


@dataclass(eq=False, slots=True)
class PlannedSave:
    """The KV from `start` to `end` of a request, with the blocks that it lies in."""

    state: RequestState
    start: int
    end: int
    runs: dict[int, ReferencedBlocks]  # by KV cache group
    on_end: Callable[[bool], None] | None = None  # is told whether every rank has verified it
    num_ranks_done: int = 0
    num_ranks_verified: int = 0

    def block_runs(self) -> dict[int, BlockRun]:
        """Return its blocks as the workers need them."""
        return {
            group_id: BlockRun(run.first_index, [block.block_id for block in run.blocks])
            for group_id, run in self.runs.items()
        }


class SavesInFlight:
    """The saves that some rank has yet to finish. It is false when there are none."""

    def __init__(self, references: BlockReferences, hash_block_size: int) -> None:
        self.is_stalled = False  # a worker's oldest save is overdue
        self._references = references
        self._hash_block_size = hash_block_size
        self._saves: dict[int, PlannedSave] = {}
        self.next_id = itertools.count(1).__next__  # returns the id for a save, or for a late save

    def __bool__(self) -> bool:
        return bool(self._saves)

    def __iter__(self) -> Iterator[PlannedSave]:
        return iter(self._saves.values())

    def add(self, save: PlannedSave) -> int:
        """Take over a save's blocks from its request. Return the id by which the workers will report it."""
        for run in save.runs.values():
            self._references.transfer(save.state, run, new_owner=save)
        save_id = self.next_id()
        self._saves[save_id] = save
        return save_id

    def on_rank_verified(self, save_id: int) -> None:
        """Count that one rank has found the save's keys to name its weights and its adapter."""
        self._saves[save_id].num_ranks_verified += 1

    def on_rank_done(self, save_id: int, num_ranks: int) -> None:
        """Count one rank's report of a save, and remove the save after the last."""
        save = self._saves[save_id]
        save.num_ranks_done += 1
        if save.num_ranks_done == num_ranks:
            self.remove(save_id, is_verified=save.num_ranks_verified == num_ranks)

    def remove(self, save_id: int, *, is_verified: bool = False) -> None:
        """Forget a save, and release its blocks."""
        save = self._saves.pop(save_id)
        self._references.release_all(save)
        if save.on_end:
            save.on_end(is_verified)

    def will_free_blocks(self) -> bool:
        """Return whether a save is all that keeps some block out of vLLM's pool."""
        return any(block.ref_cnt == 1 for save in self for run in save.runs.values() for block in run.blocks)

    def would_lengthen_hit(self, state: RequestState, min_tokens: int | None) -> bool:
        """Return whether a request would hit `min_tokens` more after one of the saves. None asks for all of a save."""
        request = state.request
        num_computed_tokens = state.num_local_computed_tokens
        for save in self:
            end = save.end
            if min_tokens:
                end = min(max(save.start, num_computed_tokens) + min_tokens, end)
            if num_computed_tokens < end < request.num_tokens and save.state.options.tags == state.options.tags:
                index = end // self._hash_block_size - 1  # vLLM's hashes cover the salt, the adapter and the media
                block_hash = request.block_hashes[index : index + 1]
                if block_hash and block_hash == save.state.request.block_hashes[index : index + 1]:
                    return True
        return False


class _StateCheckpoint(NamedTuple):
    position: int
    runs: dict[int, ReferencedBlocks]  # by KV cache group


@dataclass(slots=True)
class _SaveProgress:
    """How far one request has been saved."""

    state: RequestState
    num_saved_tokens: int = 0
    next_due: int = 0  # a step that ends before this position has nothing to save
    prefill_end: int = 0  # from this position on, the request is decoded
    decode_checkpoint: _StateCheckpoint | None = None  # the latest that decoding has passed, to be saved at the end
    unsaved_windows: dict[int, ReferencedBlocks] = field(default_factory=dict)  # by group; vLLM may free these blocks


class SavePlanner:
    """Follows each running request, and yields its saves as they become due."""

    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        plan: StoragePlan,
        kv_cache_manager: KVCacheManager,
        references: BlockReferences,
    ) -> None:
        self._groups = plan.groups
        self._chunk_size = plan.chunk_size
        self._tail_step = math.lcm(plan.alignment, TAIL_STEP)
        self._block_pool = kv_cache_manager.block_pool
        self._managers = kv_cache_manager.coordinator.single_type_managers
        self._references = references
        self._progress: dict[str, _SaveProgress] = {}  # by request id, from the request's first allocation on

        self._saves_tails = settings.tail
        self._saves_shorter_tails = settings.tail and not settings.blend  # a blend matches any part of a tail
        # A diffusion model rewrites the KV of the tokens that it is generating.
        self._saves_generated = settings.save_generated and getattr(config, "diffusion_config", None) is None
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._checkpoint_spacing: int = config.scheduler_config.max_num_batched_tokens // 2
        # With hits inside a block, vLLM keeps a prompt's last state there, and ends no step at its last chunk.
        self._vllm_hits_inside_chunks = self._managers[0].cache_hit_alignment_tokens < plan.chunk_size
        self._checkpointed_groups = [group_id for group_id, group in plan.groups.items() if group.checkpoint_blocks]
        # The window of each group whose KV is all saved, though vLLM frees its blocks as the window slides.
        self._sliding_windows = {
            group_id: group.window
            for group_id, group in plan.groups.items()
            if group.window and not group.checkpoint_blocks and frees_early_blocks(self._managers[group_id])
        }

    # A request's progress

    def on_allocated(self, state: RequestState) -> None:
        """Follow a request whose prefill begins, for the first time or after a preemption."""
        progress = self._progress.setdefault(state.request.request_id, _SaveProgress(state))
        progress.prefill_end = state.request.num_tokens
        progress.next_due = 0 if state.may_save else NEVER

    def num_saved_tokens(self, state: RequestState) -> int:
        """Return the length of the request's prefix that is saved, or being saved."""
        progress = self._progress_of(state)
        return progress.num_saved_tokens if progress else 0

    def num_handed_off_tokens(self, state: RequestState) -> int:
        """Return the tokens that the consumer of a hand-off can count on."""
        prompt_end: int = state.request.num_prompt_tokens - self._lookahead
        return min(self.num_saved_tokens(state), prompt_end - prompt_end % self._tail_step)

    def mark_saved(self, state: RequestState, end: int) -> None:
        """Do not save the request's KV before `end`, as the cache has it."""
        if progress := self._progress_of(state):
            progress.num_saved_tokens = max(progress.num_saved_tokens, end)

    def mark_unsaved(self, state: RequestState) -> None:
        """Save the request from its start again."""
        if progress := self._progress_of(state):
            progress.num_saved_tokens = 0

    def release_blocks(self, state: RequestState) -> None:
        """Release the blocks that are referenced for the request's later saves."""
        self._references.release_all(state)
        if progress := self._progress_of(state):
            progress.decode_checkpoint = None
            progress.unsaved_windows = {}

    def stop(self, state: RequestState) -> None:
        """Plan no more saves of the request."""
        if progress := self._progress_of(state):
            progress.next_due = NEVER
        self.release_blocks(state)

    def forget(self, state: RequestState) -> None:
        """Stop following a request that has finished."""
        self._progress.pop(state.request.request_id, None)
        self._references.release_all(state)

    # What is due

    def due_requests(self, num_scheduled_tokens: Mapping[str, int]) -> Iterator[tuple[RequestState, int]]:
        """Yield each request that may have something to save after a step, with the tokens that the step computes."""
        all_progress = self._progress
        for request_id, num_tokens in num_scheduled_tokens.items():  # the connector's one loop over running requests
            progress = all_progress.get(request_id)
            if progress and progress.next_due <= progress.state.request.num_computed_tokens + num_tokens:
                yield progress.state, num_tokens

    def saves_after_step(
        self, state: RequestState, num_scheduled_tokens: int, boundary_states: Sequence[BoundaryState]
    ) -> Iterator[PlannedSave]:
        """Yield the saves that are due once a step has computed so many more tokens, and work out when more are."""
        request = state.request
        progress = self._progress[request.request_id]
        step = range(request.num_computed_tokens, request.num_computed_tokens + num_scheduled_tokens)
        max_end = self._max_tokens_to_save(state)
        end = min(step.stop, request.num_tokens - self._lookahead, max_end)  # without drafts, which may be rejected
        is_prefill = step.start < progress.prefill_end
        if is_prefill:
            progress.prefill_end = max(progress.prefill_end, request.num_tokens)
        last_step_end = request.num_prompt_tokens + request.max_tokens - 1
        num_saved_before = progress.num_saved_tokens
        self._reference_windows(progress, step)

        if not self._checkpointed_groups:
            yield from self._save_chunks(progress, step, end)
        elif is_prefill:
            yield from self._save_prefill_checkpoints(progress, step, end, boundary_states)
            self.request_checkpoint(state, num_computed_tokens=step.stop)
        else:
            end = self._advance_decode_checkpoint(progress)
            if step.stop >= last_step_end:  # an engine that is driven by hand may not step again
                yield from self._save_decode_checkpoint(progress)

        if progress.num_saved_tokens != num_saved_before:
            self._reference_windows(progress, step)  # releases the blocks that the saves have taken over
        if end >= max_end:
            yield from self._save_decode_checkpoint(progress)
            self.stop(state)
        elif step.stop >= progress.prefill_end:
            due_positions = [self._chunk_start(end) + self._chunk_size]
            due_positions += [step.stop + window for window in self._sliding_windows.values()]
            if progress.decode_checkpoint:
                due_positions.append(last_step_end)
            progress.next_due = min(due_positions)

    def saves_at_finish(self, state: RequestState) -> Iterator[PlannedSave]:
        """Yield the save of the last checkpoint that decoding passed, from which a chat's next turn goes on."""
        progress = self._progress[state.request.request_id]
        if self._checkpointed_groups and state.request.num_computed_tokens > progress.prefill_end:
            self._advance_decode_checkpoint(progress)
            yield from self._save_decode_checkpoint(progress)

    def request_checkpoint(self, state: RequestState, num_computed_tokens: int, shared_prefix_end: int = 0) -> None:
        """Have vLLM end a prefill step at the next position whose state is to be saved.

        That is the end of a prefix that the prompt shares with a stored one, or else the prompt's last whole chunk.
        """
        if not self._checkpointed_groups:
            return
        request = state.request
        if shared_prefix_end > num_computed_tokens:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared_prefix_end)
        last_checkpoint = self._last_prompt_checkpoint(state)
        stops_sooner = num_computed_tokens < self._chunk_start(request.shared_prefix_boundary) <= last_checkpoint
        is_last_chunk = last_checkpoint == self._chunk_start(self._num_reusable_tokens(state))
        vllm_stops_there_anyway = is_last_chunk and not self._vllm_hits_inside_chunks
        if num_computed_tokens < last_checkpoint and not (stops_sooner or vllm_stops_there_anyway):
            request.shared_prefix_boundary = last_checkpoint

    def lacks_prompt_checkpoint(self, state: RequestState) -> bool:
        """Return whether the prompt has been computed, and yet a repeat of it could not resume from its end."""
        if not self._checkpointed_groups or state.request.num_computed_tokens < state.request.num_prompt_tokens:
            return False
        return self.num_saved_tokens(state) < self._last_prompt_checkpoint(state)

    def _progress_of(self, state: RequestState) -> _SaveProgress | None:
        return self._progress.get(state.request.request_id)

    def _chunk_start(self, position: int) -> int:
        return position - position % self._chunk_size

    def _block_table(self, state: RequestState, group_id: int) -> list[KVCacheBlock]:
        table: list[KVCacheBlock] = self._managers[group_id].req_to_blocks.get(state.request.request_id, [])
        return table

    def _max_tokens_to_save(self, state: RequestState) -> int:
        assert state.prompt
        max_tokens = min(state.options.max_offload_tokens, state.prompt.max_cacheable_tokens)
        if not self._saves_generated:
            max_tokens = min(max_tokens, state.request.num_prompt_tokens - self._lookahead)
        return max_tokens

    def _save_chunks(self, progress: _SaveProgress, step: range, end: int) -> Iterator[PlannedSave]:
        """Yield the save of the whole chunks up to `end`, and of the prompt's tail if that is wanted."""
        state = progress.state
        ends_prompt = step.start < state.request.num_prompt_tokens - self._lookahead <= end
        has_tail = ends_prompt and (self._saves_tails or state.options.do_remote_decode)
        end -= end % (self._tail_step if has_tail else self._chunk_size)
        if end > progress.num_saved_tokens + 1:  # a hit of the whole prompt is one token short
            yield self._make_save(progress, end, checkpoint_runs={})
        shorter_end = shorter_tail_end(end, self._chunk_size, self._tail_step)
        if shorter_end and ends_prompt and self._saves_shorter_tails:
            yield self._plan_save(progress, self._chunk_start(shorter_end), shorter_end, checkpoint_runs={})

    def _make_save(
        self, progress: _SaveProgress, end: int, checkpoint_runs: dict[int, ReferencedBlocks]
    ) -> PlannedSave:
        """Return the save of all that is unsaved up to `end`, with references to its blocks."""
        save = self._plan_save(progress, self._chunk_start(progress.num_saved_tokens), end, checkpoint_runs)
        progress.num_saved_tokens = end
        return save

    def _plan_save(
        self, progress: _SaveProgress, start: int, end: int, checkpoint_runs: dict[int, ReferencedBlocks]
    ) -> PlannedSave:
        runs = dict(checkpoint_runs)
        for group_id, group in self._groups.items():
            if group_id in runs:
                continue
            first = start // group.block_size
            stop = -(-end // group.block_size)
            window = progress.unsaved_windows.get(group_id)
            if group_id not in self._sliding_windows:
                blocks = self._block_table(progress.state, group_id)[first:stop]
            elif window and window.first_index < stop <= window.stop_index:
                first = min(max(first, window.first_index), stop)
                blocks = window.blocks[first - window.first_index : stop - window.first_index]
            else:  # vLLM has freed the window's blocks
                first = stop
                blocks = []
            runs[group_id] = self._references.acquire(progress.state, first, blocks)
        return PlannedSave(progress.state, start, end, runs)

    def _reference_windows(self, progress: _SaveProgress, step: range) -> None:
        """Reference each sliding window's unsaved blocks: vLLM may free a chunk's first block before it is whole."""
        for group_id in self._sliding_windows:
            block_size = self._groups[group_id].block_size
            start = progress.num_saved_tokens
            if self._checkpointed_groups:  # only the window before the next checkpoint is of use
                checkpoint = progress.decode_checkpoint
                earliest = self._chunk_start(checkpoint.position if checkpoint else step.start - self._chunk_size)
                start = max(start, self._managers[group_id].get_num_skipped_tokens(max(earliest, 0)))
            lowest = self._chunk_start(start) // block_size
            table = self._block_table(progress.state, group_id)
            stop = min(-(-step.stop // block_size), len(table))
            first = stop
            while first > lowest and not table[first - 1].is_null:
                first -= 1
            blocks = table[first:stop]
            old = progress.unsaved_windows.get(group_id)
            if old and max(old.first_index, lowest) < first <= old.stop_index:  # it has blocks that left the table
                blocks = old.blocks[max(lowest - old.first_index, 0) : first - old.first_index] + blocks
            progress.unsaved_windows[group_id] = self._references.acquire(progress.state, stop - len(blocks), blocks)
            if old:
                self._references.release(progress.state, old)

    # Checkpoints

    def _num_reusable_tokens(self, state: RequestState) -> int:
        """Return the longest hit that vLLM would take for a repeat of the prompt."""
        return int(state.request.num_prompt_tokens - max(self._lookahead, 1))

    def _last_prompt_checkpoint(self, state: RequestState) -> int:
        """Return the furthest position from which a repeat of the prompt could resume."""
        return self._chunk_start(min(self._num_reusable_tokens(state), self._max_tokens_to_save(state)))

    def _save_prefill_checkpoints(
        self, progress: _SaveProgress, step: range, end: int, boundary_states: Sequence[BoundaryState]
    ) -> Iterator[PlannedSave]:
        """Yield a save for each position that later requests are likely to resume from, and for a few in between."""
        state = progress.state
        likely = {position for _, _, position in boundary_states}
        likely.add(self._last_prompt_checkpoint(state))  # a repeat, or the next turn
        likely.add(self._chunk_start(state.request.shared_prefix_boundary))  # another ending to a shared prefix
        likely.add(state.num_local_computed_tokens)
        for position in sorted({*likely, self._chunk_start(end)}):
            if position % self._chunk_size or not progress.num_saved_tokens < position <= end:
                continue
            if position not in likely and position < progress.num_saved_tokens + self._checkpoint_spacing:
                continue
            offered = {group_id: block_id for group_id, block_id, boundary in boundary_states if boundary == position}
            # A recurrent group's table has the state from which a step starts, and the one with which it ends.
            table_has_state = position in (step.start, step.stop)
            checkpoint = self._reference_checkpoint(state, position, offered, table_has_state=table_has_state)
            if checkpoint:
                yield self._make_save(progress, position, checkpoint.runs)

    def _advance_decode_checkpoint(self, progress: _SaveProgress) -> int:
        """Keep the latest checkpoint that decoding has passed, in place of the last. Return the final tokens' count."""
        state = progress.state
        request = state.request
        num_final_tokens: int = min(
            request.num_tokens - max(self._lookahead, 1),
            request.num_computed_tokens - request.num_in_flight_tokens,
            self._max_tokens_to_save(state),
        )
        position = self._chunk_start(num_final_tokens)
        old = progress.decode_checkpoint
        if position <= max(old.position if old else progress.num_saved_tokens, progress.prefill_end):
            return num_final_tokens
        # Decoding leaves the state after a block's last token in that block.
        checkpoint = self._reference_checkpoint(state, position, offered_block_ids={}, table_has_state=True)
        if checkpoint:
            if old:
                for run in old.runs.values():
                    self._references.release(state, run)
            progress.decode_checkpoint = checkpoint
        return num_final_tokens

    def _save_decode_checkpoint(self, progress: _SaveProgress) -> Iterator[PlannedSave]:
        checkpoint = progress.decode_checkpoint
        progress.decode_checkpoint = None
        if checkpoint:
            yield self._make_save(progress, checkpoint.position, checkpoint.runs)

    def _reference_checkpoint(
        self, state: RequestState, position: int, offered_block_ids: Mapping[int, int], *, table_has_state: bool
    ) -> _StateCheckpoint | None:
        """Reference what each checkpointed group needs to resume at `position`. Return None if one lacks it."""
        found = {}
        for group_id in self._checkpointed_groups:
            group = self._groups[group_id]
            first = self._managers[group_id].get_num_skipped_tokens(position) // group.block_size
            stop = position // group.block_size
            if group_id in offered_block_ids:
                blocks = [self._block_pool.blocks[offered_block_ids[group_id]]]
            elif table_has_state or not group.is_recurrent:
                blocks = self._block_table(state, group_id)[first:stop]
            else:
                return None
            size = group.checkpoint_blocks or 0
            if len(blocks) != stop - first or len(blocks) > size or any(block.is_null for block in blocks):
                return None
            # A checkpoint has a fixed size. What lies before the window is never read, so any block can pad it.
            padded = blocks[:1] * (size - len(blocks)) + blocks
            found[group_id] = (stop - len(padded), padded)
        runs = {group_id: self._references.acquire(state, first, blocks) for group_id, (first, blocks) in found.items()}
        return _StateCheckpoint(position, runs)
