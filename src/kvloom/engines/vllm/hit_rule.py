"""What hits: each KV cache group's own manager decides, over a stand-in for vLLM's block pool.

So full attention needs every chunk, a sliding window the last few, a recurrent layer one state, and a kind of layer
that kvloom has never seen whatever its manager says.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvloom.client.lookup import ChainLookup
from kvloom.core.prompt import Prompt, last_stop
from kvloom.engines.vllm.plan import Plan, StoredModel


class PrefixHit(NamedTuple):
    end: int
    first_needed: dict[int, int]  # by group: the first token whose KV the hit needs
    attention_end: int  # as far as the full attention layers' KV is stored


@dataclass(frozen=True, slots=True)
class _JointGroups:
    """Groups that one manager can answer for, as they have one policy and their layers share entries."""

    manager: Any
    numbers: list[int]
    entries: tuple[tuple[int, int], ...]  # the model and the kind of each entry of a chunk that holds their layers
    keeps_all: bool


class _StoredBlocks:
    """Stands in for vLLM's `BlockPool`, and answers from a lookup. A block's hash is its index."""

    null_block = None

    def __init__(self, block_size: int, chunk_size: int, chunks: list[bool], span: range) -> None:
        self.hash_block_size = block_size
        self._chunk_size = chunk_size
        self._chunks = chunks
        self._span = span  # from the tokens that vLLM has to the end of the last chunk

    def get_cached_block(self, index: int, groups: list[int]) -> tuple[bool] | None:
        end = (index + 1) * self.hash_block_size
        return (True,) if self.reach(end - self.hash_block_size, end) == end else None

    def reach(self, start: int, end: int) -> int:
        """Return how far, up to `end`, all tokens from `start` on are stored or in vLLM's own cache."""
        position = max(start, self._span.start)
        while position < min(end, self._span.stop) and self._chunks[position // self._chunk_size]:
            position = min(position - position % self._chunk_size + self._chunk_size, self._span.stop)
        return min(position, end)


class HitRule:
    def __init__(self, plan: Plan, models: Sequence[StoredModel], managers: Sequence[Any], whole_media: bool) -> None:
        self._plan = plan
        self._whole_media = whole_media
        # With one group, vLLM takes a hit of any length. Its manager is still asked about whole blocks.
        self._block_size = plan.alignment if plan.alignment > 1 else managers[0].block_size
        joint: dict[tuple[object, ...], _JointGroups] = {}
        for number, group in plan.groups.items():
            entries = tuple(
                (at, kind)
                for at, stored in enumerate(models)
                for kind, groups in enumerate(stored.groups)
                if number in groups
            )
            manager = managers[number]
            policy = getattr(manager, "manager_config", None) or manager.kv_cache_spec
            keeps_all = not group.window or not manager.get_num_skipped_tokens(1 << 30)
            joint.setdefault((policy, entries), _JointGroups(manager, [], entries, keeps_all)).numbers.append(number)
        self._groups = sorted(joint.values(), key=lambda groups: not groups.keeps_all)

    def longest_hit(self, searches: Sequence[ChainLookup], prompt: Prompt, span: range, num_tokens: int) -> PrefixHit:
        """Return the longest hit in `span` that every group has. `searches` has one for each model."""
        pools = [self._stored_blocks(groups, searches, span.start) for groups in self._groups]
        full = [pool for groups, pool in zip(self._groups, pools, strict=True) if groups.keeps_all]
        end = min((pool.reach(span.start, span.stop) for pool in full), default=span.stop)
        end = last_stop(prompt, end, self._plan.alignment, self._whole_media)
        attention_end = end if full else span.start
        while end > span.start:
            first_needed: dict[int, int] = {}
            for groups, pool in zip(self._groups, pools, strict=True):
                first, reached = (0, end) if groups.keeps_all else self._ask(groups.manager, pool, end, num_tokens)
                if reached < end:
                    end = last_stop(prompt, reached, self._plan.alignment, self._whole_media)
                    break
                first_needed |= dict.fromkeys(groups.numbers, first)
            else:
                return PrefixHit(end, first_needed, attention_end)
        return PrefixHit(span.start, {}, attention_end)

    def _stored_blocks(self, groups: _JointGroups, searches: Sequence[ChainLookup], start: int) -> _StoredBlocks:
        found = [searches[at].entry_tiers[kind :: searches[at].chain.width] for at, kind in groups.entries]
        # A group that this node holds no layer of is taken to be stored as far as the first model could be.
        stop = min(searches[at].chain.tokens for at, _ in groups.entries or [(0, 0)])
        chunks = list(map(all, zip(*found, strict=False))) if found else [True] * len(searches[0].entry_tiers)
        return _StoredBlocks(self._block_size, self._plan.chunk_size, chunks, range(start, stop))

    def _ask(self, manager: Any, pool: _StoredBlocks, end: int, num_tokens: int) -> tuple[int, int]:
        """Return the first token that a group's longest hit up to `end` needs, and where that hit ends."""
        size = self._block_size
        arguments = {
            "block_hashes": range(end // size),
            "max_length": end,
            "kv_cache_group_ids": [0],
            "block_pool": pool,
            "alignment_tokens": size,
        }
        if config := getattr(manager, "manager_config", None):
            # vLLM gives a load the blocks that it retains below a window too, so they must be stored.
            if retained := getattr(config.params, "extra_retained_tokens", 0):
                window = config.params.sliding_window + retained
                config = config.replace_params(sliding_window=window, extra_retained_tokens=0)
            arguments |= {"block_size": size, "manager_config": config, "num_request_tokens": num_tokens}
        else:  # 0.32
            spec = manager.kv_cache_spec.copy_with_new_block_size(size)
            arguments |= {"kv_cache_spec": spec, "drop_eagle_block": False}
        (blocks,), reached = manager.find_longest_cache_hit(**arguments)
        first = blocks.index(True) * size if True in blocks else reached
        return first, pool.reach(reached, end) if self._plan.alignment == 1 else reached
