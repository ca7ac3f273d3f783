"""The scheduler's part of blending: which requests are blended, and keeping their KV out of vLLM's prefix cache."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Collection
from typing import Any

from kvloom.blend.plan import BlendPlan, NotBlended, prepare
from kvloom.blend.separator import Separator
from kvloom.client.cache import Cache
from kvloom.client.matches import Matches
from kvloom.config import Settings
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.messages import Report
from kvloom.engines.vllm.request import Options
from kvloom.engines.vllm.request_state import RequestState

log = logging.getLogger("kvloom")


class Matching:
    def __init__(self, config: Any, settings: Settings) -> None:
        self.tokens, self.refusals = Counter[str](), Counter[str]()
        self._settings, self._caches_prefixes = settings, config.cache_config.enable_prefix_caching
        self._separator = Separator(settings.blend_separator, config.model_config.tokenizer)
        self.never: str | None = None  # why this engine cannot blend
        self._device = "cpu"

    def on_handshake(self, reports: Collection[Report], whole_blocks: bool) -> None:
        reasons = [report.not_blended for report in reports]
        reasons += ["engine: blending does not support ranks on several nodes"] * (len({x.node for x in reports}) > 1)
        reasons += ["engine: blending does not support this model's kinds of KV"] * whole_blocks
        self.never, self._device = next(filter(None, reasons), None), next(iter(reports)).device
        if self.never and self._settings.blend:
            log.warning("only exact prefixes are reused (%s)", self.never)

    def find(self, cache: Cache, request: Any, prompt: Prompt, start: int) -> Matches:
        """Return where a prompt repeats stored text from `start` on, pinned. Raises `NotBlended`."""
        if self.never:
            raise NotBlended(*self.never.split(": ", 1))
        if request.mm_features or request.prompt_embeds is not None:
            raise NotBlended("media", "the prompt has media or embeddings")
        breaks = self._separator.breaks(prompt)
        return cache.find(prompt, skip=start, limit=len(prompt) - 1, breaks=breaks, prefetch=False)

    def prepare(self, matches: Matches, request: Any, span: range, layers: int, options: Options) -> BlendPlan | None:
        """Return a blend of the matches, which are then in RAM, or None if they are only an exact prefix.

        Raises `NotBlended` if only the prefix will be used.
        """
        settings = dataclasses.replace(self._settings, **options.settings)
        recipe = prepare(matches, span.start, span.stop, layers, self._device, settings)
        if recipe and recipe.moved and self.cannot_disown(request):
            raise NotBlended("cost", "the prompt is shorter than one of vLLM's blocks")
        return recipe

    def cannot_disown(self, request: Any) -> bool:
        """A prompt that is shorter than a block has no hash to replace."""
        return bool(self._caches_prefixes and not request.block_hashes)

    def count(self, recipe: BlendPlan | None, not_blended: str | None) -> dict[str, Any]:
        """Of a finished request. Returns what its reply says."""
        blended, recomputed = (recipe.blended_tokens, recipe.recomputed_tokens) if recipe else (0, 0)
        self.tokens += Counter(reused=blended, recomputed=recomputed)
        self.refusals.update([not_blended.partition(":")[0]] if not_blended else [])
        why = {"not_blended": not_blended} if self._settings.blend else {}
        return {"blended_tokens": blended, "recomputed_tokens": recomputed, **why}


def note_blend(state: RequestState, recipe: BlendPlan, hash_block_size: int) -> None:
    """Keep what a blend makes approximate out of every exact cache."""
    recipe.report()
    state.report.recipe = state.report.recipe or recipe
    if (position := recipe.approximate_from) is not None:
        disown(state, position, hash_block_size)
        if state.approximate_from is None or position < state.approximate_from:
            state.approximate_from = position


def disown(state: RequestState, position: int, hash_block_size: int) -> None:
    """Give a request's blocks from `position` on hashes that no other request has. Later ones chain from the last."""
    hashes = state.request.block_hashes
    first = max(min(position // hash_block_size, len(hashes) - 1), 0)
    for at in range(first, len(hashes)):
        hashes[at] = os.urandom(len(hashes[at]))
    if state.disowned_from is None or first * hash_block_size < state.disowned_from:
        state.disowned_from = first * hash_block_size
