"""The scheduler's part of blending: which requests are blended, and from which stored segments."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvloom.blend.plan import NotBlended, plan_blend
from kvloom.blend.separator import Separator
from kvloom.client.cache import Cache
from kvloom.config import Settings
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.vllm.features.approximate import can_make_blocks_private
from kvloom.engines.vllm.messages import WorkerHandshake
from kvloom.engines.vllm.request import LookupResult, RequestOptions, RequestState
from kvloom.engines.vllm.saves import PlannedSave
from kvloom.engines.vllm.startup.plan import StoragePlan

log = logging.getLogger("kvloom")

SAMPLE_TOKENS = 32  # a save is taken to have a passage of another prompt if so many of its tokens are in it


class BlendFinder:
    """Looks a prompt up for a blend. It exists only with the setting `blend`."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._separator = Separator(settings.blend_separator, config.model_config.tokenizer)
        self._why_engine_cannot_blend: MissReason | None = None
        self._device_type = "cpu"
        self._entry_bytes = 0

    def on_handshake(self, handshakes: Sequence[WorkerHandshake], plan: StoragePlan) -> None:
        """Find out whether this engine can blend."""
        reasons = [handshake.why_not_blended for handshake in handshakes if handshake.why_not_blended]
        if len(plan.models) > 1:
            reasons.append(MissReason("engine", "blending does not support ranks on several nodes"))
        if plan.alignment > 1:
            reasons.append(MissReason("engine", "blending does not support this model's kinds of KV"))
        if reasons:
            self._why_engine_cannot_blend = reasons[0]
            log.warning("only exact prefixes are reused (%s)", reasons[0])
            return
        self._device_type = handshakes[0].device_type
        self._entry_bytes = plan.models[handshakes[0].node][0].entry_bytes[0]

    def may_blend(self, state: RequestState) -> bool:
        """Return whether the request's options allow a blend."""
        options = state.options
        is_load_limited = options.max_load_tokens is not None or options.load_tiers is not None
        return state.may_load and not (options.exact or options.is_hand_off or is_load_limited)

    def would_match_a_save(self, state: RequestState, saves: Iterable[PlannedSave]) -> bool:
        """Return whether a running save has a passage that the request could blend. It judges by a few tokens."""
        if self._why_engine_cannot_blend or not self.may_blend(state):
            return False
        prompt_bytes = None
        for save in saves:
            other = save.state
            if other.request.cache_salt != state.request.cache_salt or other.options.tags != state.options.tags:
                continue
            if prompt_bytes is None:
                prompt_bytes = _pack(state.request.all_token_ids[state.num_local_computed_tokens :])
            middle = (save.start + save.end) // 2
            if _pack(other.request.all_token_ids[middle : middle + SAMPLE_TOKENS]) in prompt_bytes:
                return True
        return False

    def find(
        self,
        cache: Cache,
        request: Request,
        prompt: Prompt,
        start: int,
        options: RequestOptions,
        reserve_budget: Callable[[Mapping[bytes, int]], object | None],
    ) -> LookupResult | None:
        """Return a blend from `start` on, pinned and in RAM, or None if no more than an exact prefix is stored.

        Raise `NotBlended` if only the exact prefix is to be used.
        """
        if reason := self._why_engine_cannot_blend:
            raise NotBlended(reason.name, reason.detail)
        if request.mm_features or request.prompt_embeds is not None:
            raise NotBlended("media", "the prompt has media or embeddings")
        breaks = self._separator.find_in(prompt)
        matches = cache.find(prompt, skip=start, limit=len(prompt) - 1, breaks=breaks, prefetch=False)
        entry_bytes = {segment.key: self._entry_bytes for segment in matches.pieces}
        budget_share = reserve_budget(entry_bytes)
        if budget_share is None:
            return LookupResult(prompt, start, start, entries_over_budget=entry_bytes)
        settings = dataclasses.replace(self._settings, **options.blend_settings)
        blend_plan = plan_blend(matches, start, len(prompt), cache.model.layers, self._device_type, settings)
        if blend_plan is None:
            return None
        if blend_plan.blended_spans and not can_make_blocks_private(request, self._config):
            raise NotBlended("cost", "the prompt is shorter than one of vLLM's blocks")
        return LookupResult(
            prompt, start, blend_plan.end, matches=matches, blend_plan=blend_plan, budget_share=budget_share
        )


def _pack(token_ids: list[int]) -> bytes:
    return bytes(Prompt(token_ids).token_bytes)
