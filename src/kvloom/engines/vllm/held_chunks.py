"""Which blocks of vLLM's own KV pool hold which chunks, long after their requests have finished.

Invariant: an intact chunk's blocks have the bytes that they had when it was added. vLLM writes to no block that has a
hash, and a block that is reused gets a new hash object. So a chunk keeps those objects, and compares by identity: an
equal hash would not do, as other weights or another adapter of the same name compute other KV under it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvloom.client.cache import Cache
from kvloom.core.keys import TAIL_STEP
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.saves import ReferencedBlocks
from kvloom.engines.vllm.startup.plan import StoragePlan, StoredModel


@dataclass(frozen=True, eq=False, slots=True)
class LinkedGroups:
    """KV cache groups that have parts of the same entries, and so must be saved together."""

    blocks_per_chunk: dict[int, int]  # by group
    kinds: dict[int, list[int]]  # of those entries, by the index of their model
    is_checkpointed: bool
    window: int | None  # None if some layer reads every token


@dataclass(eq=False, slots=True)
class HeldChunk:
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


class HeldChunks:
    """The chunks that the pool holds under one plan, and the changes that the daemon has yet to be told of."""

    def __init__(self, plan: StoragePlan, models: Sequence[StoredModel], caches: Sequence[Cache]) -> None:
        self.by_last_block: dict[int, HeldChunk] = {}  # by block id. Of a chunk's blocks, vLLM evicts that one first.
        self._by_key: dict[bytes, HeldChunk] = {}  # by the first of its entry keys
        self._changes: dict[bytes, bool] = {}  # by entry key, whether it is held now
        self._chunk_size = plan.chunk_size
        self._caches = caches
        self._linked_groups = _link_groups(plan, models)

    def add(
        self, prompt: Prompt, start: int, runs: Mapping[int, ReferencedBlocks], step: int, *, has_checkpoint: bool
    ) -> list[HeldChunk]:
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

    def find(self, prompt: Prompt, start: int) -> Iterator[HeldChunk]:
        """Yield those of a prompt's chunks that are held, from the one at the position `start` on."""
        keys = [cache.entry_keys(prompt) for cache in self._caches]
        for index in range(start // self._chunk_size, len(prompt) // self._chunk_size):
            for groups in self._linked_groups:
                if chunk := self._by_key.get(self._entry_keys(groups, keys, index)[0]):
                    yield chunk

    def has_key(self, key: bytes) -> bool:
        """Return whether this is the first entry key of a held chunk."""
        return key in self._by_key

    def remove(self, chunk: HeldChunk) -> None:
        """Forget a chunk without telling the daemon, as its late save begins. `release` must follow."""
        if self._by_key.get(chunk.entry_keys[0]) is chunk:
            del self._by_key[chunk.entry_keys[0]]
            for group_blocks in chunk.blocks:
                del self.by_last_block[group_blocks[-1].block_id]

    def release(self, chunk: HeldChunk) -> None:
        """Forget a chunk, and have the daemon do so too unless other blocks hold it by now."""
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
    ) -> HeldChunk | None:
        """Add one chunk. Return None if it is held already, or cannot be."""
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
        chunk = HeldChunk(groups, chunk_keys, entry_keys, blocks, hashes, step)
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
