"""One log line a request. A lookup and the load that follows it, of one `Prompt` object, are one request."""

import logging
from collections.abc import Callable

from kvloom.prompt import Prompt

log = logging.getLogger("kvloom")


class RequestLog:
    def __init__(self) -> None:
        self._unreported: set[Prompt] = set()

    def looked_up(self, prompt: Prompt, hit: int, tiers: dict[str, int]) -> Callable[[], None]:
        """Returns what to call when the lookup is released. It logs, unless a load has done so."""
        self._unreported.add(prompt)

        def released() -> None:
            if prompt in self._unreported:
                self.loaded(prompt, hit, 0, tiers)

        return released

    def awaits(self, prompt: Prompt) -> bool:
        """Whether a load of it belongs to an earlier lookup."""
        return prompt in self._unreported

    def hand_over(self, prompt: Prompt) -> None:
        self._unreported.discard(prompt)

    def loaded(self, prompt: Prompt, hit: int, loaded: int, tiers: dict[str, int]) -> None:
        self._unreported.discard(prompt)
        if log.isEnabledFor(logging.INFO):
            sources = ", ".join(f"{tokens} from {tier}" for tier, tokens in tiers.items())
            log.info("request: %d tokens, %d hit, %d loaded%s", len(prompt), hit, loaded, sources and f" ({sources})")
