"""What the scheduler's half knows of one request."""

import math
import time
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from kvloom.blend.recipe import Recipe
from kvloom.cache import Cache
from kvloom.config import Settings
from kvloom.engines.vllm.lookups import Found
from kvloom.engines.vllm.request import Options, Who
from kvloom.keys import TAIL_STEP
from kvloom.prompt import Prompt


@dataclass(eq=False, slots=True)
class State:
    request: Any
    options: Options = field(default_factory=Options)
    who: Who | None = None
    text: Prompt | None = None  # its tokens, while it waits for another request's save
    arrived: float = field(default_factory=time.monotonic)
    lookup: futures.Future[Found] | None = None
    held: int = 0  # by vLLM, when it last asked
    may_load: bool = True
    may_save: bool = True
    loading: Found | None = None
    tiers: dict[str, int] = field(default_factory=dict)
    saved: int = 0
    reason: str | None = None
    recipe: Recipe | None = None  # of its first blend
    not_blended: str | None = None
    approximate_from: int | None = None  # by a blend
    disowned_from: int | None = None  # by a blend or a lossy load: its blocks have names that no other request has
    noted: tuple[int, int] | None = None  # as told to the daemon: the tokens that vLLM held, and those loaded
    prefill: tuple[float, int] | None = None  # when it began, and its tokens

    @property
    def lora_id(self) -> int | None:
        return self.request.lora_request.lora_int_id if self.request.lora_request else None

    def next_save(self, scheduled: int, settings: Settings, chunk_size: int, unit: int) -> int | None:
        """Where a save after this step would end, if it would add anything."""
        request, lookahead = self.request, self.who.lookahead if self.who else 0
        settled = request.num_tokens - lookahead  # without drafts, which may be rejected
        prompt_end = request.num_prompt_tokens - lookahead
        most = settled if settings.save_generated else prompt_end
        most = min(most, self.options.max_offload_tokens, self.who.known_tokens if self.who else 0)
        end = min(request.num_computed_tokens + scheduled, most)
        has_tail = (settings.tail or self.options.hands_off) and request.num_computed_tokens < prompt_end <= end
        end -= end % math.lcm(unit, TAIL_STEP) if has_tail else end % chunk_size
        return end if end > self.saved + 1 else None  # a hit of the whole prompt is one token short

    def handed_off(self, unit: int) -> int:
        """The tokens that a consumer can count on."""
        length = self.request.num_prompt_tokens - (self.who.lookahead if self.who else 0)
        return int(min(self.saved, length - length % math.lcm(unit, TAIL_STEP))) if self.may_save else 0

    def time_prefill(self, cache: Cache) -> None:
        """At each step that has it, and at its end. Others' share of those steps counts, as it would in a recompute."""
        request = self.request
        if not request.num_output_tokens:
            self.prefill = self.prefill or (time.monotonic(), request.num_prompt_tokens - request.num_computed_tokens)
        elif self.prefill:
            cache.note_prefill(max(self.prefill[1], 0), time.monotonic() - self.prefill[0])
            self.prefill = None
