"""How an adapter says that it cannot serve a request exactly."""

import logging
from collections import Counter

from kvloom.client.lookup import Hit
from kvloom.core.protocol import TOO_SLOW, MissReason

log = logging.getLogger("kvloom")


class Bypass(Exception):
    """The request runs uncached. `reason` names the counter, and the message says what was found."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.miss_reason = MissReason.of(reason, detail)


def shortfall(*hits: Hit) -> Bypass | None:
    """Why lookups may have found less than is cached."""
    for hit in hits:
        if hit.fault:
            return Bypass("fault", f"the lookup failed ({hit.fault})")
        if hit.too_slow:
            return Bypass("too_slow", TOO_SLOW)
    return None


class Bypasses(Counter[str]):
    def count(self, bypass: Bypass) -> str:
        """The first of each reason is a warning. Returns what to tell the caller."""
        self[bypass.reason] += 1
        level = logging.WARNING if self[bypass.reason] == 1 else logging.INFO
        log.log(level, "request not cached (%s): %s", bypass.reason, bypass)
        return str(bypass.miss_reason)
