"""A request's lookup, on a thread, so that the scheduler never waits for a daemon, a disk or a digest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvloom.blend.recipe import Recipe
from kvloom.cache import Cache
from kvloom.engines.bypass import Bypass, shortfall
from kvloom.engines.stops import last_stop
from kvloom.engines.vllm.request import Who
from kvloom.kv.lookup import Hit
from kvloom.kv.matches import Matches
from kvloom.prompt import Prompt


@dataclass(slots=True)
class Found:
    """Its pins end when it is dropped."""

    prompt: Prompt
    start: int
    end: int
    hits: list[Hit] = field(default_factory=list)
    matches: Matches | None = None
    recipe: Recipe | None = None  # with matches, what to make of them
    not_blended: str | None = None
    shortfall: Bypass | None = None
    short_of_hand_off: bool = False

    def tiers(self, tokens: int) -> dict[str, int]:
        """Of the exact ones among the first `tokens`."""
        if self.matches:
            return self.matches.tiers(self.start + tokens)
        return self.hits[0].tiers_of(tokens) if self.hits else {}


def look_up(caches: Sequence[Cache], who: Who, tokens: list[int], span: range, step: int, whole_media: bool) -> Found:
    """The longest hit in `span` that every cache has, and that ends at a multiple of `step`."""
    prompt, end, short = who.prompt(tokens), min(span.stop, who.known_tokens), None
    while caches:
        limit = last_stop(prompt, end, step, whole_media)
        if limit <= span.start:
            break
        hits = [future.result() for future in [c.lookup_async(prompt, skip=span.start, limit=limit) for c in caches]]
        end, short = min(hit.tokens for hit in hits), short or shortfall(*hits)
        # With sliding windows, a hit that is cut short needs other entries, so it is asked for again.
        if end == max(hit.tokens for hit in hits) == last_stop(prompt, end, step, whole_media):
            return Found(prompt, span.start, end, hits, shortfall=short)
    return Found(prompt, span.start, span.start, shortfall=short)
