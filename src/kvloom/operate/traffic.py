"""The requests that engines have reported: totals, latencies, and the most recent ones."""

import bisect
import itertools
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvloom import wire
from kvloom.commands import UNSALTED
from kvloom.operate.reasons import Reason
from kvloom.request_ids import find_parts, split_sample
from kvloom.store.selection import Selection

MAX_RECENT, MAX_RECENT_KEYS = 1024, 1 << 18
MAX_LABELS = 64  # of one count; any more are counted as "other"
BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)  # seconds
_LABELLED = ("exact_tokens", "blended_tokens", "missed_tokens", "misses", "faults", "bypasses", "not_blended")


@dataclass(frozen=True, slots=True)
class Outcome:
    request: wire.Served
    reason: Reason | None
    at: float = field(default_factory=time.time)

    @property
    def missed(self) -> int:
        request = self.request
        return max(request.tokens - request.held - sum(request.exact.values()) - sum(request.blended.values()), 0)

    def shown(self) -> dict[str, Any]:
        request, (reason, detail) = self.request, self.reason or (None, None)
        whose = {"model": request.model, "tenant": request.tenant or UNSALTED, "adapter": request.adapter or None}
        counts = {"tokens": request.tokens, "engine_tokens": request.held, "exact_tokens": request.exact}
        counts |= {"blended_tokens": request.blended, "missed_tokens": self.missed, "chunk_size": request.chunk_size}
        return {"request": request.name or None, "time": self.at, **whose, **counts, "reason": reason, "detail": detail}


@dataclass(slots=True)
class Latency:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0


class Traffic:
    def __init__(self) -> None:
        self.recent: deque[Outcome] = deque()
        self._recent_keys = 0
        self._numbers = itertools.count(1)
        self._totals = Counter(requests=0, prompt_tokens=0, engine_tokens=0)
        self._seconds_saved = 0.0
        self._labelled = {name: Counter[str]() for name in _LABELLED}
        self._latencies = {work: Latency() for work in ("lookup", "match", "load", "store")}

    def note(self, outcome: Outcome) -> None:
        request = outcome.request
        request.name = request.name or str(next(self._numbers))
        self._totals.update(requests=1, prompt_tokens=request.tokens, engine_tokens=request.held)
        self._seconds_saved += request.seconds
        self._count("exact_tokens", request.exact)
        self._count("blended_tokens", request.blended)
        if outcome.reason:
            self._count("missed_tokens", {outcome.reason.name: outcome.missed})
            self._count("misses", {outcome.reason.name: 1})
        self.recent.append(outcome)
        self._recent_keys += len(request.keys)
        while len(self.recent) > MAX_RECENT or (self._recent_keys > MAX_RECENT_KEYS and len(self.recent) > 1):
            self._recent_keys -= len(self.recent.popleft().request.keys)

    def tally(self, news: wire.Tally) -> None:
        for name in news.counts.keys() & self._labelled.keys():
            self._count(name, news.counts[name])
        for work, seconds in news.timings:
            if latency := self._latencies.get(work):
                latency.counts[bisect.bisect_left(BUCKETS, seconds)] += 1
                latency.seconds += seconds

    def find(self, name: str) -> list[Outcome]:
        """Return a recent request by the id in its reply, or `last`: an outcome for each of its prompts."""
        recent = list(self.recent)
        names = [one.request.name for one in recent]
        asked = split_sample(names[-1])[1] if name == "last" and names else name
        if positions := find_parts(asked, names):
            return [recent[at] for at in positions]
        raise ValueError(f"none of the last {len(recent)} requests is {name!r}; `kvloom explain` lists them")

    def forget(self, cleared: Selection) -> None:
        """Drop the keys and digests of the requests whose prompts were cleared. Their counts stay."""
        for outcome in self.recent:
            if cleared.covers_request(request := outcome.request):
                self._recent_keys -= len(request.keys)
                request.keys = []
                request.digests = b""
                request.opening = request.salted_opening = ""

    def stats(self) -> dict[str, Any]:
        latency = {work: {"counts": one.counts[:], "seconds": one.seconds} for work, one in self._latencies.items()}
        labelled = {name: _wrapped(counts) for name, counts in self._labelled.items()}
        return {**_wrapped(self._totals), **labelled, "prefill_seconds_saved": self._seconds_saved, "latency": latency}

    def _count(self, name: str, news: Mapping[str, int]) -> None:
        counts = self._labelled[name]
        for label, count in news.items():
            counts[label if label in counts or len(counts) < MAX_LABELS else "other"] += count


def _wrapped(counts: Mapping[str, int]) -> dict[str, int]:
    """One client's absurd counts must not make the totals too large for everyone's `Stats` message."""
    return {name: count % 2**63 for name, count in counts.items()}
