"""The KV of one request's rows: restored before `generate`, and stored after it.

`generate` resumes every row of a batch at the same column. Rows whose hits end sooner are first computed up to
that column, one by one, where that is cheaper than giving up the other rows' hits.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from kvloom.blend.blender import Blender
from kvloom.blend.plan import BlendPlan, NotBlended, prepare
from kvloom.blend.separator import Separator
from kvloom.client.cache import Cache
from kvloom.client.lookup import Hit, fastest_tokens
from kvloom.core.prompt import Prompt
from kvloom.engines.bypass import Bypass, shortfall
from kvloom.engines.transformers.buffers import Buffers
from kvloom.engines.transformers.hooks import hidden_from_hooks
from kvloom.engines.transformers.probe import Traits, prefill
from kvloom.engines.transformers.request import Request
from kvloom.engines.transformers.verify import is_reproduced, tokens_to_check

SPARE_COLUMNS = 256  # for new tokens, before the buffers have to grow
PASS_TOKENS = 64  # what one more forward pass costs, in tokens of prefill


@dataclass(frozen=True, slots=True)
class Views:
    """The cache under each name that a model has."""

    usual: list[Cache]  # the best first
    former: list[Cache]  # which are only read. They load sliding layers whole, so that those can be stored anew.
    spare: Cache  # for prompts whose KV under another name is not what this model computes


class Batch:
    """`whose` carries the adapter, salt and tags."""

    def __init__(self, model: Any, traits: Traits, views: Views, request: Request, whose: Prompt) -> None:
        self.shortfall: Bypass | None = None
        self._model = model
        self._traits = traits
        self._views = views
        self._request = request
        self._whose = whose
        self._caches = views.usual + views.former  # less any that were rejected
        self._cache = self._caches[0]  # the one with the longest hit
        self._prompts = [self._prompt(row, ids) for row, ids in enumerate(request.ids.tolist())]
        self._forget_hits()

    def _forget_hits(self) -> None:
        self.column = 0  # where generate starts
        self.loaded = [0] * len(self._request.pads)  # tokens of each row
        self._exact: dict[int, dict[str, int]] = {}  # each row's tokens by tier
        self._blended: dict[int, dict[str, int]] = {}
        self.recipes: dict[int, BlendPlan] = {}  # of the rows that were blended
        self.not_blended: str | None = None

    @property
    def tiers(self) -> Counter[str]:
        return sum(map(Counter, self._exact.values()), Counter[str]())

    def note(self, name: str) -> None:
        """Tell the daemon of each row, as a request of the model `name`."""
        self._cache.introduce(name)
        for row, prompt in enumerate(self._prompts):
            exact, blended = self._exact.get(row, {}), self._blended.get(row)
            self._cache.note_request(
                prompt, exact, blended=blended, reason=self.shortfall.miss_reason if self.shortfall else None
            )

    def restore(self, blender: Blender | None = None, separator: Separator | None = None) -> Any:
        """A cache for `generate`, filled up to `self.column`."""
        buffers = self._fill(blender, separator)
        rejected = 0  # the tokens of the longest hit that failed its check
        spares = [self._views.spare]
        while not self._are_hits_reproduced(buffers):
            rejected = max(rejected, sum(self.loaded))
            self._caches.remove(self._cache)
            self._caches += spares
            spares = []
            self._forget_hits()
            del buffers  # a GPU may not have room for two
            buffers = self._fill(blender, separator)
        if sum(self.loaded) < rejected:
            self.shortfall = Bypass("other_kv", "the cached KV is not what this model computes for the prompt")
        return buffers.repeat(self._request.copies).as_cache(self.column)

    def _fill(self, blender: Blender | None, separator: Separator | None) -> Buffers:
        request, traits = self._request, self._traits
        buffers = Buffers.empty(traits.model, request.pads, request.width + SPARE_COLUMNS, traits.devices)
        if self._caches and not (blender and self._blend(buffers, blender, separator or Separator(None, None))):
            self._load(buffers)
        buffers = buffers.to(traits.devices)
        self._catch_up(buffers)
        return buffers

    def _are_hits_reproduced(self, buffers: Buffers) -> bool:
        """Check the end of each row's exact hit. Rows whose hits end at one column share a forward pass."""
        pads, hits = self._request.pads, list(self.loaded)
        for row, recipe in self.recipes.items():
            hits[row] = max((piece.end for piece in recipe.pieces if piece.exact), default=0)
        by_end: dict[int, dict[int, int]] = {}
        for row, tokens in enumerate(hits):
            if tokens:
                count = tokens_to_check(self._traits.model, tokens, self._cache.chunk_size)
                by_end.setdefault(pads[row] + tokens, {})[row] = count
        with hidden_from_hooks(self._model):
            for end, counts in by_end.items():
                # One token costs least. If it differs, as when rounding sends it to another expert, more decide.
                starts = dict.fromkeys((end - 1, end - min(counts.values())))
                if not any(self._is_reproduced(buffers, counts.keys(), start, end) for start in starts):
                    return False
        return True

    def _is_reproduced(self, buffers: Buffers, hit_rows: Collection[int], start: int, end: int) -> bool:
        """Check these rows from the column `start` to `end`."""
        request = self._request
        rows = slice(min(hit_rows), max(hit_rows) + 1)
        is_text = request.images.text_columns(start, end)
        is_hit = torch.tensor([row in hit_rows for row in range(len(request.pads))])
        # An image cannot be computed in part. So the pass starts after it, or leaves the row out if nothing follows.
        is_hit &= is_text[:, -1]
        if not is_hit.any():
            return True
        start = end - int(is_text[is_hit].all(0).sum())
        ids = request.ids[:, start:end].cpu() * is_hit[:, None]
        mask = (torch.arange(end) >= torch.tensor(request.pads)[:, None]).long()
        positions = request.images.positions(start, end)
        return is_reproduced(
            self._model,
            buffers.rows(rows),
            ids[rows],
            mask[rows],
            counted=is_hit[rows],
            positions=None if positions is None else positions[..., rows, :],
            is_lossy=self._cache.lossy,
        )

    def _blend(self, buffers: Buffers, blender: Blender, separator: Separator) -> bool:
        """False if no row gains by it. Otherwise the other rows get their exact prefixes."""
        shape, device, settings = self._traits.model, self._traits.devices[0].type, self._cache.settings
        with contextlib.ExitStack() as pins:
            for row, prompt in enumerate(self._prompts):
                limit, breaks = len(prompt) - 1, separator.breaks(prompt)
                caches = self._caches if not row else [self._cache]
                asked: dict[str, Any] = {"limit": limit, "breaks": breaks, "prefetch": False}
                finds = {one: pins.enter_context(one.find(prompt, **asked)) for one in caches}
                self._cache = max(finds, key=lambda one: sum(piece.end - piece.start for piece in finds[one].pieces))
                found, pages = finds[self._cache], buffers.row(row, self._request.pads[row]).pages()
                try:
                    recipe = prepare(found, 0, len(prompt), shape.layers, device, settings)
                except NotBlended as why:
                    recipe, self.not_blended = None, str(why)
                if not recipe:
                    continue
                with contextlib.closing(self._cache.hold_pieces(prompt, recipe.pieces, pages)) as held:
                    if held.pieces != recipe.pieces:
                        self.not_blended = "short_load: a part of the match was lost"
                        continue
                    self.recipes[row], self.loaded[row] = recipe, recipe.end
                    list(blender.steps(recipe, prompt.tokens, held, pages, [0]))
                self._exact[row], self._blended[row] = (
                    found.exact_tokens_by_tier(recipe.end),
                    found.blended_tokens_by_tier(recipe.pieces),
                )
                recipe.report()
        for row, pad in enumerate(self._request.pads if self.recipes else ()):
            if row not in self.recipes:
                with self._cache.lookup(prompt := self._prompts[row], limit=len(prompt) - 1) as hit:
                    mask = self._cache.retrieve(prompt, buffers.row(row, pad).pages(), [0], limit=len(prompt) - 1)
                self.loaded[row], self.shortfall = int(mask.sum()), self.shortfall or shortfall(hit)
                self._exact[row] = fastest_tokens(hit.tiers, self.loaded[row])
            self.column = max(self.column, pad + self.loaded[row])
        return bool(self.recipes)

    def _load(self, buffers: Buffers) -> None:
        request = self._request
        with contextlib.ExitStack() as pins:
            hits: dict[int, Hit] = {}
            self._cache = self._caches[0]
            if len(self._caches) > 1:
                self._cache = max(self._caches, key=lambda one: pins.enter_context(one.lookup(self._prompts[0])).tokens)

            def look(row: int, limit: int) -> int:
                hits[row] = pins.enter_context(self._cache.lookup(self._prompts[row], limit=limit))
                self.shortfall = self.shortfall or shortfall(hits[row])
                return hits[row].tokens

            def load(row: int, limit: int) -> int:
                pages = buffers.row(row, request.pads[row]).pages()
                return int(self._cache.retrieve(self._prompts[row], pages, [0], limit=limit).sum())

            # The last token is always computed, as its logits are not cached.
            self.column = self._settle(request.width - 1, look)
            self.column = self._settle(self.column, load) if any(self.loaded) else 0
        for row, hit in hits.items():
            self._exact[row] = fastest_tokens(hit.tiers, self.loaded[row])

    def may_store(self, engine_cache: Any) -> bool:
        """False if no row has completed a chunk past those that it loaded."""
        written, size = Buffers.behind(engine_cache)[1], self._cache.chunk_size
        rows = zip(self._request.pads, self.loaded, strict=True)
        return self._cache.settings.tail or any((written - pad) // size > loaded // size for pad, loaded in rows)

    def store(self, engine_cache: Any, sequences: torch.Tensor | None) -> int:
        """Store each row's prompt, and what `sequences` adds to it. Returns the tokens now cached, over all rows."""
        request = self._request
        cache = next((one for one in (self._cache, *self._caches) if self._is_writable(one)), None)
        if cache is None:
            return 0
        buffers, written = Buffers.behind(engine_cache)
        total = 0
        for at in range(0, len(request.pads) * request.copies, request.beams):
            row = at // request.copies
            pad, prompts = request.pads[row], [self._prompts[row]]
            if sequences is not None and request.beams == 1:  # beams are shuffled at every step
                # The last token was only chosen, so it has no KV.
                ids = sequences[at, : min(written, sequences.shape[1] - 1, request.max_columns)].tolist()
                ends = (end for end in range(request.width, len(ids)) if ids[end] in request.end_tokens)
                prompts.append(self._prompt(row, ids[: next(ends, len(ids)) + 1]))
            # Below the hit's last chunk, sliding layers were not even loaded.
            is_whole = row in self.recipes or cache is not self._cache
            skip = 0 if is_whole else self.loaded[row] - self.loaded[row] % cache.chunk_size
            exact = self.recipes[row].approximate_from if row in self.recipes else None
            pages = buffers.row(at, pad).pages()
            # With tails, the bare prompt has an entry of its own, for when it comes again without this answer.
            prompts = prompts[0 if cache.settings.tail else -1 :]
            total += max(cache.store(prompt, pages, [0], skip=skip, approximate_from=exact) for prompt in prompts)
        return total

    def _is_writable(self, cache: Cache) -> bool:
        return cache in self._caches and cache not in self._views.former

    def _prompt(self, row: int, padded: list[int]) -> Prompt:
        pad, whose = self._request.pads[row], self._whose
        return Prompt(padded[pad:], self._request.images.media(row, pad), whose.adapter, whose.salt, whose.tags)

    def _settle(self, column: int, reach: Callable[[int, int], int]) -> int:
        """The column, up to `column`, at which to resume. A sliding window makes a shorter hit another question."""
        request = self._request
        while True:
            column = request.images.boundary(column)
            self.loaded = [reach(row, column - pad) if pad < column else 0 for row, pad in enumerate(request.pads)]
            ends = [min(pad + tokens, column) for pad, tokens in zip(request.pads, self.loaded, strict=True)]
            best = min(ends) if request.images.all else min(ends, key=lambda start: _cost(ends, start))
            if request.images.boundary(best) == best == max(ends):
                return best
            column = best

    def _catch_up(self, buffers: Buffers) -> None:
        for row, (pad, loaded) in enumerate(zip(self._request.pads, self.loaded, strict=True)):
            if pad + loaded < self.column:
                ids = self._request.ids[row, None, pad : self.column]
                prefill(self._model, ids[:, loaded:], torch.ones_like(ids), buffers.row(row, pad).as_cache(loaded))


def _cost(ends: list[int], start: int) -> int:
    """Tokens to compute, less a constant, if the batch resumes at `start`."""
    return sum(start - end + PASS_TOKENS for end in ends if end < start) - start * len(ends)
