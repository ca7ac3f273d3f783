"""Loading a batch's KV before `generate`: the exact prefix of each row, or a blend of its matches.

`generate` resumes every row of a batch at the same column. Rows whose hits end sooner are first computed up to that
column, one by one, where that is cheaper than giving up the other rows' hits.

A row's last token is never loaded, as its logits are not cached.
"""

import contextlib
from collections.abc import Callable

import torch

from kvloom.blend.blender import Blender
from kvloom.blend.plan import NotBlended, plan_blend
from kvloom.blend.separator import Separator
from kvloom.client.cache import Cache
from kvloom.client.lookup import Hit, fastest_tokens
from kvloom.client.matches import Matches
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass, explain_short_lookup
from kvloom.engines.transformers.batch import Batch, BatchHit, LoadedBatch, RowHit
from kvloom.engines.transformers.buffers import ROW_BLOCKS, KVBuffers
from kvloom.engines.transformers.forward_pass import prefill
from kvloom.engines.transformers.hit_check import is_hit_reproduced

SPARE_COLUMNS = 256  # for generated tokens, before the buffers have to grow
FORWARD_PASS_COST_TOKENS = 64  # what one more forward pass costs, in tokens of prefill


class BatchLoader:
    """Loads one batch, once. With a `blender`, it blends the rows that gain by that."""

    def __init__(self, batch: Batch, blender: Blender | None, separator: Separator) -> None:
        self._batch = batch
        self._request = batch.request
        self._blender = blender
        self._separator = separator
        self._candidates = batch.views.current + batch.views.legacy  # the caches to look in
        self._rejected: list[Cache] = []  # those whose hit was not what the model computes
        self._shortfall: Bypass | None = None
        self._not_blended: MissReason | None = None

    def load(self) -> LoadedBatch:
        """Load the longest hit that the model reproduces. A cache whose hit it does not reproduce is passed over."""
        buffers, hit = self._fill_new_buffers()
        num_rejected_tokens = 0
        while not is_hit_reproduced(self._batch, hit, buffers):
            num_rejected_tokens = max(num_rejected_tokens, hit.num_tokens)
            self._reject(hit.cache)
            del buffers  # a GPU may not have room for two
            buffers, hit = self._fill_new_buffers()
        if hit.num_tokens < num_rejected_tokens:
            self._shortfall = Bypass("other_kv", "the cached KV is not what this model computes for the prompt")

        return LoadedBatch(
            kv_cache=buffers.repeat_rows(self._request.copies_per_row).as_cache(hit.resume_column),
            hit=hit,
            store_cache=self._choose_store_cache(hit),
            shortfall=self._shortfall,
            not_blended=self._not_blended,
        )

    def _reject(self, cache: Cache) -> None:
        """Look in this cache no more. From the first rejection on, the spare one is a candidate."""
        self._candidates.remove(cache)
        if not self._rejected:
            self._candidates.append(self._batch.views.spare)
        self._rejected.append(cache)
        self._not_blended = None  # it was about that cache's matches

    def _choose_store_cache(self, hit: BatchHit) -> Cache | None:
        """Return the hit's cache if it may be written to, or else the best that may."""
        writable = [cache for cache in self._candidates if cache not in self._batch.views.legacy]
        if hit.cache in writable:
            return hit.cache
        return writable[0] if writable else None

    def _fill_new_buffers(self) -> tuple[KVBuffers, BatchHit]:
        """Return buffers in which every row has KV up to the hit's resume column, and that hit."""
        request = self._request
        traits = self._batch.traits
        buffers = KVBuffers.empty(traits.kv_shape, request.pads, request.num_columns + SPARE_COLUMNS, traits.devices)
        hit = self._blend_or_load(buffers)
        buffers = buffers.to(traits.devices)
        self._prefill_short_rows(buffers, hit)
        return buffers, hit

    def _blend_or_load(self, buffers: KVBuffers) -> BatchHit:
        if not self._candidates:
            return BatchHit(self._rejected[-1], [RowHit() for _ in self._batch.prompts], resume_column=0)
        if self._blender and (hit := self._blend_rows(buffers, self._blender)):
            return hit
        return self._load_prefixes(buffers)

    def _prefill_short_rows(self, buffers: KVBuffers, hit: BatchHit) -> None:
        """Compute each row from the end of its own hit up to the resume column."""
        for row, pad in enumerate(self._request.pads):
            num_loaded = hit.rows[row].num_tokens
            if pad + num_loaded < hit.resume_column:
                token_ids = self._request.token_ids[row, None, pad : hit.resume_column]
                kv_cache = buffers.row(row, pad).as_cache(num_loaded)
                prefill(self._batch.model, token_ids[:, num_loaded:], torch.ones_like(token_ids), kv_cache)

    # Exact prefixes

    def _load_prefixes(self, buffers: KVBuffers) -> BatchHit:
        """Load each row's exact prefix, as far as the column at which the batch is best resumed."""
        prompts = self._batch.prompts
        hits: dict[int, Hit] = {}
        with contextlib.ExitStack() as pins:
            cache = self._cache_with_longest_prefix(pins)

            def look_up_row(row: int, limit: int) -> int:
                hits[row] = pins.enter_context(cache.lookup(prompts[row], limit=limit))
                self._record_shortfall(hits[row])
                return hits[row].tokens

            def load_row(row: int, limit: int) -> int:
                return self._retrieve_row(cache, buffers, row, limit)

            # A load may fall short of its lookup, so the column is chosen again from what really arrives.
            column, num_tokens_by_row = self._choose_resume_column(self._request.num_columns - 1, look_up_row)
            if any(num_tokens_by_row):
                column, num_tokens_by_row = self._choose_resume_column(column, load_row)
            else:
                column = 0

        rows = []
        for row, num_tokens in enumerate(num_tokens_by_row):
            tiers = hits[row].tiers if row in hits else {}
            rows.append(RowHit(num_tokens, fastest_tokens(tiers, num_tokens)))
        return BatchHit(cache, rows, column)

    def _cache_with_longest_prefix(self, pins: contextlib.ExitStack) -> Cache:
        """Return the candidate that has the most of the first row. All rows are loaded from it."""
        if len(self._candidates) == 1:
            return self._candidates[0]
        first_prompt = self._batch.prompts[0]
        return max(self._candidates, key=lambda cache: pins.enter_context(cache.lookup(first_prompt)).tokens)

    def _choose_resume_column(self, column: int, fetch_row: Callable[[int, int], int]) -> tuple[int, list[int]]:
        """Return the column, up to `column`, at which to resume, and the tokens that each row has for it.

        `fetch_row(row, limit)` returns the length of a row's hit. It is asked again whenever the column moves, as a
        shorter hit needs other entries of a sliding layer.
        """
        pads = self._request.pads
        images = self._request.images
        while True:
            column = images.last_resumable_column(column)
            num_tokens_by_row = [fetch_row(row, column - pad) if pad < column else 0 for row, pad in enumerate(pads)]
            ends = [min(pad + num_tokens, column) for pad, num_tokens in zip(pads, num_tokens_by_row, strict=True)]
            # `_prefill_short_rows` takes only text, so a batch with images resumes where its shortest hit ends.
            best = min(ends) if images.all else _cheapest_resume_column(ends)
            if best == max(ends) and images.last_resumable_column(best) == best:
                return best, num_tokens_by_row
            column = best

    def _retrieve_row(self, cache: Cache, buffers: KVBuffers, row: int, limit: int) -> int:
        """Load a row's prefix of up to `limit` tokens, and return its length."""
        pages = buffers.row(row, self._request.pads[row]).pages()
        return int(cache.retrieve(self._batch.prompts[row], pages, ROW_BLOCKS, limit=limit).sum())

    def _record_shortfall(self, hit: Hit) -> None:
        """Keep the first reason that a lookup found less than may be cached."""
        if self._shortfall is None:
            self._shortfall = explain_short_lookup(hit)

    # Blends

    def _blend_rows(self, buffers: KVBuffers, blender: Blender) -> BatchHit | None:
        """Blend the rows that gain by it, and load the others' exact prefixes. Return None if no row gains."""
        blended_rows: dict[int, RowHit] = {}
        caches = self._candidates
        with contextlib.ExitStack() as pins:
            for row in range(len(self._batch.prompts)):
                cache, matches = self._find_most_matches(caches, row, pins)
                caches = [cache]  # the first row chooses the cache for all
                try:
                    row_hit = self._blend_row(cache, matches, buffers, row, blender)
                except NotBlended as refusal:
                    self._not_blended = refusal.miss_reason
                    continue
                if row_hit:
                    blended_rows[row] = row_hit
        if not blended_rows:
            return None

        rows = []
        column = 0
        for row, pad in enumerate(self._request.pads):
            row_hit = blended_rows.get(row) or self._load_whole_prefix(cache, buffers, row)
            rows.append(row_hit)
            column = max(column, pad + row_hit.num_tokens)
        return BatchHit(cache, rows, column)

    def _find_most_matches(self, caches: list[Cache], row: int, pins: contextlib.ExitStack) -> tuple[Cache, Matches]:
        """Return the cache in which most of a row's tokens match, and those matches."""
        prompt = self._batch.prompts[row]
        breaks = self._separator.find_in(prompt)
        matches = {}
        for cache in caches:
            matches[cache] = pins.enter_context(
                cache.find(prompt, limit=len(prompt) - 1, breaks=breaks, prefetch=False)
            )
        best = max(caches, key=lambda cache: sum(segment.end - segment.start for segment in matches[cache].pieces))
        return best, matches[best]

    def _blend_row(
        self, cache: Cache, matches: Matches, buffers: KVBuffers, row: int, blender: Blender
    ) -> RowHit | None:
        """Blend a row's matches, or raise `NotBlended`. Return None if a load of its prefix gets as much."""
        traits = self._batch.traits
        prompt = self._batch.prompts[row]
        plan = plan_blend(matches, 0, len(prompt), traits.kv_shape.layers, traits.devices[0].type, cache.settings)
        if plan is None:
            return None
        pages = buffers.row(row, self._request.pads[row]).pages()
        with contextlib.closing(cache.hold_pieces(prompt, plan.segments, pages)) as leased:
            if leased.pieces != plan.segments:
                raise NotBlended("short_load", "a part of the match was lost")
            for _ in blender.blend_in_steps(plan, prompt.tokens, leased, pages, ROW_BLOCKS):
                pass  # the pauses are for an engine that has other requests to run
        plan.log_request()
        return RowHit(
            num_tokens=plan.end,
            exact_by_tier=matches.exact_tokens_by_tier(plan.end),
            blended_by_tier=matches.blended_tokens_by_tier(plan.segments),
            blend_plan=plan,
        )

    def _load_whole_prefix(self, cache: Cache, buffers: KVBuffers, row: int) -> RowHit:
        """Load a row's exact prefix, wherever the other rows end."""
        prompt = self._batch.prompts[row]
        limit = len(prompt) - 1
        with cache.lookup(prompt, limit=limit) as hit:
            num_tokens = self._retrieve_row(cache, buffers, row, limit)
        self._record_shortfall(hit)
        return RowHit(num_tokens, fastest_tokens(hit.tiers, num_tokens))


def _cheapest_resume_column(ends: list[int]) -> int:
    """Return the one of the rows' hit `ends` from which the batch has the least to compute."""

    def cost(column: int) -> int:
        catching_up = sum(column - end + FORWARD_PASS_COST_TOKENS for end in ends if end < column)
        saved = column * len(ends)
        return catching_up - saved

    return min(ends, key=cost)
