"""How a connector says that a request runs uncached, and counts why.

Whatever a connector cannot identify or serve exactly bypasses the cache: the engine computes it as if kvloom were not
there.
"""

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
        self.miss_reason = MissReason.of(reason, detail)  # both, as they are reported to the daemon


class BypassCounter(Counter[str]):
    """A connector's running count of bypasses, by reason."""

    def record(self, bypass: Bypass) -> None:
        """Count and log a bypass. The first of each reason is a warning."""
        self[bypass.reason] += 1
        level = logging.WARNING if self[bypass.reason] == 1 else logging.INFO
        log.log(level, "request not cached (%s): %s", bypass.reason, bypass)


def as_bypass(error: Exception) -> Bypass:
    """Return the bypass for an error that must not reach the engine. An unexpected one has the reason "error"."""
    if isinstance(error, Bypass):
        return error
    return Bypass("error", repr(error))


def no_identity(why: str) -> Bypass:
    """Return the reason for the misses of an engine whose weights could not be identified."""
    return Bypass("no_identity", f"{why}, so KV is reused only within this run of the engine")


def explain_short_lookup(*hits: Hit) -> Bypass | None:
    """Return why these lookups may have found less than is cached, or None if they found all of it."""
    for hit in hits:
        if hit.fault:
            return Bypass("fault", f"the lookup failed ({hit.fault})")
        if hit.too_slow:
            return Bypass("too_slow", TOO_SLOW)
    return None
