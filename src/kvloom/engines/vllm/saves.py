"""What of a request's KV to save after a step, and the saves that the workers have not finished.

Invariants:
- A save holds a reference to each block that it reads, until every rank has reported it.
- In a model with checkpoints, every save ends at one. So no attention KV is stored that no hit could use.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvloom.config import Settings
from kvloom.core.keys import TAIL_STEP
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.block_refs import BlockRefs, HeldRun
from kvloom.engines.vllm.plan import Plan
from kvloom.engines.vllm.request_state import Checkpoint, RequestState

SAMPLE = 32  # tokens by which a save is taken to have a passage of another prompt
Offer = tuple[int, int, int]  # of a recurrent state, by vLLM: its group, its block and its position


@dataclass(eq=False, slots=True)
class Save:
    state: RequestState
    start: int
    end: int
    runs: dict[int, HeldRun]  # by group
    ranks_done: int = 0


class SavePlanner:
    def __init__(self, plan: Plan, manager: Any, refs: BlockRefs, settings: Settings, config: Any) -> None:
        self._plan = plan
        self._chunk_size = plan.chunk_size
        self._pool = manager.block_pool
        self._managers = manager.coordinator.single_type_managers
        self._refs = refs
        self._tail = settings.tail
        # A diffusion model rewrites the KV of the tokens that it is generating.
        self._save_generated = settings.save_generated and getattr(config, "diffusion_config", None) is None
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._checkpoint_spacing: int = config.scheduler_config.max_num_batched_tokens // 2
        # With hits inside a block, vLLM keeps a prompt's last state there, and ends no step at its last chunk.
        self._hits_inside_chunks = self._managers[0].cache_hit_alignment_tokens < plan.chunk_size
        self._checkpointed = [number for number, group in plan.groups.items() if group.checkpoint_blocks]
        self._windows = {  # of the groups that are saved whole, though vLLM lets go of their blocks
            number: group.window
            for number, group in plan.groups.items()
            if group.window and not group.checkpoint_blocks and self._managers[number].get_num_skipped_tokens(1 << 30)
        }

    def ask_for_checkpoint(self, state: RequestState, computed: int, shared_prefix: int = 0) -> None:
        """Have vLLM end a prefill step at the next position after `computed` whose state is to be saved.

        That is the end of a prefix that the prompt shares with a stored one, or else the prompt's last whole chunk.
        """
        if not self._checkpointed:
            return
        request = state.request
        if shared_prefix > computed:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared_prefix)
        last = self._last_prompt_checkpoint(state)
        stops_sooner = computed < self._floor(request.shared_prefix_boundary) <= last
        vllm_keeps_it = not self._hits_inside_chunks and last == self._floor(self._reusable_tokens(state))
        if computed < last and not (stops_sooner or vllm_keeps_it):
            request.shared_prefix_boundary = last

    def after_step(self, state: RequestState, num_scheduled: int, offers: Sequence[Offer]) -> Iterator[Save]:
        """Yield the saves that are due once a step has computed so many more tokens, and note when more will be."""
        request = state.request
        progress = state.saves
        step = range(request.num_computed_tokens, request.num_computed_tokens + num_scheduled)
        most = self._most_to_save(state)
        end = min(step.stop, request.num_tokens - self._lookahead, most)  # without drafts, which may be rejected
        is_prefill = step.start < progress.prefill_end
        if is_prefill:
            progress.prefill_end = max(progress.prefill_end, request.num_tokens)
        last_step_end = request.num_prompt_tokens + request.max_tokens - 1
        saved_before = progress.saved
        self._hold_windows(state, step)

        if not self._checkpointed:
            yield from self._save_chunks(state, step, end)
        elif is_prefill:
            yield from self._save_prefill_checkpoints(state, step, end, offers)
            self.ask_for_checkpoint(state, step.stop)
        else:
            end = self._hold_decode_checkpoint(state)
            if step.stop >= last_step_end:  # an engine that is driven by hand may not step again
                yield from self._save_held_checkpoint(state)

        if progress.saved != saved_before:
            self._hold_windows(state, step)  # which lets go of those that the saves now hold
        if end >= most:
            yield from self._save_held_checkpoint(state)
            self.release(state)
            progress.due_at = sys.maxsize
        elif step.stop >= progress.prefill_end:
            due = [self._floor(end) + self._chunk_size, *(step.stop + window for window in self._windows.values())]
            progress.due_at = min(*due, last_step_end if progress.checkpoint else sys.maxsize)

    def at_finish(self, state: RequestState) -> Iterator[Save]:
        """Yield the save of the last checkpoint that decoding passed, from which a chat's next turn goes on."""
        if self._checkpointed and state.request.num_computed_tokens > state.saves.prefill_end:
            self._hold_decode_checkpoint(state)
            yield from self._save_held_checkpoint(state)

    def lacks_a_checkpoint(self, state: RequestState) -> bool:
        """Whether a request's prompt has been computed, and yet a repeat of it could not resume from its end."""
        is_computed = state.request.num_computed_tokens >= state.request.num_prompt_tokens
        return bool(self._checkpointed and is_computed and state.saves.saved < self._last_prompt_checkpoint(state))

    def release(self, state: RequestState) -> None:
        """Let go of the blocks that are held for later saves."""
        self._refs.release_all(state)
        state.saves.checkpoint = None
        state.saves.windows = {}

    def tokens_handed_off(self, state: RequestState) -> int:
        """Return the tokens that a consumer can count on."""
        length: int = state.request.num_prompt_tokens - self._lookahead
        return min(state.saves.saved, length - length % math.lcm(self._plan.alignment, TAIL_STEP))

    def _floor(self, position: int) -> int:
        return position - position % self._chunk_size

    def _last_prompt_checkpoint(self, state: RequestState) -> int:
        """Return the furthest position from which a repeat of the prompt could resume."""
        return self._floor(min(self._reusable_tokens(state), self._most_to_save(state)))

    def _reusable_tokens(self, state: RequestState) -> int:
        return int(state.request.num_prompt_tokens - max(self._lookahead, 1))

    def _most_to_save(self, state: RequestState) -> int:
        assert state.identified
        most = min(state.options.max_offload_tokens, state.identified.identity.known_tokens)
        return most if self._save_generated else min(most, state.request.num_prompt_tokens - self._lookahead)

    def _save_chunks(self, state: RequestState, step: range, end: int) -> Iterator[Save]:
        prompt_end = state.request.num_prompt_tokens - self._lookahead
        has_tail = (self._tail or state.options.hands_off) and step.start < prompt_end <= end
        end -= end % (math.lcm(self._plan.alignment, TAIL_STEP) if has_tail else self._chunk_size)
        if end > state.saves.saved + 1:  # a hit of the whole prompt is one token short
            yield self._save(state, end, {})

    def _save_prefill_checkpoints(
        self, state: RequestState, step: range, end: int, offers: Sequence[Offer]
    ) -> Iterator[Save]:
        """Yield a save for each position that later requests are likely to resume from, and for a few between."""
        request = state.request
        wanted = {position for _, _, position in offers}
        wanted.add(self._last_prompt_checkpoint(state))  # a repeat, or the next turn
        wanted.add(self._floor(request.shared_prefix_boundary))  # another ending to a shared prefix
        wanted.add(state.num_local_tokens)
        for position in sorted({*wanted, self._floor(end)}):
            saved = state.saves.saved
            is_worth_it = position in wanted or position >= saved + self._checkpoint_spacing
            if is_worth_it and saved < position <= end and not position % self._chunk_size:
                offered = {group: block for group, block, at in offers if at == position}
                # A recurrent group's table has the state from which a step starts, and that with which it ends.
                checkpoint = self._hold_checkpoint(state, position, offered, position in (step.start, step.stop))
                if checkpoint:
                    yield self._save(state, position, checkpoint.runs)

    def _hold_decode_checkpoint(self, state: RequestState) -> int:
        """Hold the latest checkpoint that decoding has passed, in place of the last. Returns the tokens settled."""
        request = state.request
        progress = state.saves
        settled: int = request.num_tokens - max(self._lookahead, 1)
        settled = min(settled, request.num_computed_tokens - request.num_in_flight_tokens, self._most_to_save(state))
        position = self._floor(settled)
        latest = progress.checkpoint.position if progress.checkpoint else progress.saved
        if position > max(latest, progress.prefill_end):
            # Decoding leaves the state after a block's last token in that block.
            checkpoint = self._hold_checkpoint(state, position, {}, table_has_state=True)
            if checkpoint:
                for run in progress.checkpoint.runs.values() if progress.checkpoint else ():
                    self._refs.release(state, run)
                progress.checkpoint = checkpoint
        return settled

    def _save_held_checkpoint(self, state: RequestState) -> Iterator[Save]:
        checkpoint, state.saves.checkpoint = state.saves.checkpoint, None
        if checkpoint:
            yield self._save(state, checkpoint.position, checkpoint.runs)

    def _hold_checkpoint(
        self, state: RequestState, position: int, offered: Mapping[int, int], table_has_state: bool
    ) -> Checkpoint | None:
        """Hold what each checkpointed group needs to resume at `position`, or return None if one does not have it."""
        found = {}
        for number in self._checkpointed:
            group = self._plan.groups[number]
            stop = position // group.block_size
            first = self._managers[number].get_num_skipped_tokens(position) // group.block_size
            if number in offered:
                blocks = [self._pool.blocks[offered[number]]]
            elif table_has_state or not group.recurrent:
                blocks = self._table(state, number)[first:stop]
            else:
                return None
            size = group.checkpoint_blocks or 0
            if len(blocks) != stop - first or len(blocks) > size or any(block.is_null for block in blocks):
                return None
            # A checkpoint has a fixed size. What lies before the window is never read, so any of its blocks will do.
            found[number] = blocks[:1] * (size - len(blocks)) + blocks, stop
        runs = {number: self._refs.hold(state, stop - len(held), held) for number, (held, stop) in found.items()}
        return Checkpoint(position, runs)

    def _hold_windows(self, state: RequestState, step: range) -> None:
        """Hold each sliding window's unsaved blocks: a short window lets go of a chunk's first before it is whole."""
        progress = state.saves
        for number in self._windows:
            block_size = self._plan.groups[number].block_size
            start = progress.saved
            if self._checkpointed:  # only the window before the next checkpoint is of use
                earliest = progress.checkpoint.position if progress.checkpoint else step.start - self._chunk_size
                start = max(start, self._managers[number].get_num_skipped_tokens(max(self._floor(earliest), 0)))
            lowest = self._floor(start) // block_size
            table = self._table(state, number)
            first = stop = min(-(-step.stop // block_size), len(table))
            while first > lowest and not table[first - 1].is_null:
                first -= 1
            blocks = table[first:stop]
            old = progress.windows.get(number)
            if old and max(old.first, lowest) < first <= old.stop:
                blocks = old.blocks[max(lowest - old.first, 0) : first - old.first] + blocks
            progress.windows[number] = self._refs.hold(state, stop - len(blocks), blocks)
            if old:
                self._refs.release(state, old)

    def _save(self, state: RequestState, end: int, checkpoint_runs: dict[int, HeldRun]) -> Save:
        start = self._floor(state.saves.saved)
        runs = dict(checkpoint_runs)
        for number, group in self._plan.groups.items():
            if number in runs:
                continue
            first = start // group.block_size
            stop = -(-end // group.block_size)
            if number in self._windows:
                held = state.saves.windows.get(number)
                first = min(max(first, held.first), stop) if held and held.stop >= stop else stop
                blocks = held.blocks[first - held.first : stop - held.first] if held and first < stop else []
            else:
                blocks = self._table(state, number)[first:stop]
            runs[number] = self._refs.hold(state, first, blocks)
        state.saves.saved = end
        return Save(state, start, end, runs)

    def _table(self, state: RequestState, group: int) -> list[Any]:
        table: list[Any] = self._managers[group].req_to_blocks.get(state.request.request_id, [])
        return table


class SavesInFlight:
    def __init__(self, refs: BlockRefs, hash_block_size: int) -> None:
        self.stalled = False  # a worker's oldest save is overdue
        self._refs = refs
        self._hash_block_size = hash_block_size
        self._saves: dict[int, Save] = {}
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._saves)

    def add(self, save: Save) -> int:
        """Take over a save's blocks from its request. Returns the number by which the workers will report it."""
        for run in save.runs.values():
            self._refs.pass_on(save.state, run, save)
        self._count += 1
        self._saves[self._count] = save
        return self._count

    def on_rank_done(self, number: int, ranks: int) -> None:
        save = self._saves[number]
        save.ranks_done += 1
        if save.ranks_done == ranks:
            self.remove(number)

    def remove(self, number: int) -> None:
        self._refs.release_all(self._saves.pop(number))

    def will_free_blocks(self) -> bool:
        """Whether one of them is all that keeps some block from vLLM's pool."""
        runs = (run for save in self._saves.values() for run in save.runs.values())
        return any(block.ref_cnt == 1 for run in runs for block in run.blocks)

    def would_lengthen_hit(self, state: RequestState, least_tokens: int | None) -> bool:
        """Whether a request would hit more after one of them. Waiting for that beats computing the same KV.

        A save counts if `least_tokens` more of it would hit, or with None, all of it.
        """
        request = state.request
        for save in self._saves.values():
            probe = save.end
            if least_tokens:
                probe = min(max(save.start, state.num_local_tokens) + least_tokens, probe)
            if state.num_local_tokens < probe < request.num_tokens and save.state.options.tags == state.options.tags:
                last = probe // self._hash_block_size - 1  # vLLM's hashes cover the salt, the adapter and media
                own = request.block_hashes[last : last + 1]
                if own and own == save.state.request.block_hashes[last : last + 1]:
                    return True
        return False

    def would_match(self, state: RequestState) -> bool:
        """Whether one of them has a passage of a request's prompt. It judges by a few tokens of each."""
        text = None
        for save in self._saves.values():
            other = save.state
            if (other.request.cache_salt, other.options.tags) == (state.request.cache_salt, state.options.tags):
                text = text or bytes(Prompt(state.request.all_token_ids[state.num_local_tokens :]).packed)
                middle = (save.start + save.end) // 2
                if bytes(Prompt(other.request.all_token_ids[middle : middle + SAMPLE]).packed) in text:
                    return True
        return False
