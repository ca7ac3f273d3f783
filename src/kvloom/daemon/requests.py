"""Why a request's hit ended where it did.

The requests that engines have reported: totals, latencies, and the most recent ones.
"""

import bisect
import itertools
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvloom.core import protocol
from kvloom.core.lineage import PromptSignature
from kvloom.core.protocol import TOO_SLOW, MissReason, RequestReport
from kvloom.core.request_ids import find_parts, split_sample
from kvloom.daemon.admin.commands import UNSALTED
from kvloom.store.miss_history import Opened, Past
from kvloom.store.selection import Selection
from kvloom.store.store import Store

MEANINGS = {
    "never_stored": "no prompt with these tokens was stored, as far back as the daemon remembers",
    "diverged": "a stored prompt differs from this one, in tokens or media, in the chunk at token {at}",
    "partial_chunk": "the rest is shorter than a chunk; 'tail' caches that too, in steps of 16 tokens",
    "evicted": "it was stored, and then evicted; give the cache more room, or pin the prompt",
    "expired": "it was stored with a 'ttl', which has passed",
    "cleared": "it was stored, and then cleared",
    "quota": "its tenant was at its quota",
    "no_room": "there was no room to store it, as all of 'memory' was in use or pinned",
    "incomplete": "some ranks never stored their part of it",
    "damaged": "its record was damaged, and has been removed",
    "other_weights": "these tokens were stored for other weights or engine settings, or with another lossy codec",
    "other_dtype": "these tokens were stored with another dtype of KV",
    "other_adapter": "these tokens were stored with another adapter, or none",
    "other_salt": "these tokens were stored with another salt, or none",
    "other_tags": "these tokens were stored with other tags",
    "other_chunk_size": "a prompt that opens like this one was stored with another 'chunk_size'",
    "tier_down": "it may be on a tier that is failing",
    "too_slow": TOO_SLOW,
    "not_loaded": "it is cached, but the engine did not load it",
}


def judge(store: Store, request: RequestReport) -> MissReason | None:
    """None if all of it hit. It goes by what the store has now, so it must run before the request's own store."""
    end, size, width = request.num_computed_tokens + sum(request.exact.values()), request.chunk_size, request.width
    if end >= request.tokens - 1 and (end or not request.reason):  # an engine computes the last token, for its logits
        return None
    if request.reason:
        name = request.reason.name
        return MissReason(name, request.reason.detail or MEANINGS.get(name, ""))

    def lacking(chunk: int) -> list[bytes]:
        return [key for key in request.keys[chunk * width : (chunk + 1) * width] if not store.holds(key)]

    chunk = end // size
    chunk += bool(end % size and not lacking(chunk))  # the engine has rounded the hit down
    if chunk * width >= len(request.keys):
        return _reason("partial_chunk")
    if not (keys := lacking(chunk)):
        return _reason("not_loaded")
    past = store.index.past
    fate = next(filter(None, map(past.fates.get, keys)), None)
    failing = [reader for reader in store.readers if reader.resting]
    if failing and fate in (None, "evicted", "quota"):
        return _reason("tier_down", "; ".join(f"{one.tier.name}: {one.trouble or 'it hangs'}" for one in failing))
    if fate:
        return _reason(fate)
    if chunk == 0:
        return _of_opening(past, request)
    follows = past.next_tokens.get(request.keys[(chunk - 1) * width], 0) >= size
    return _reason("diverged", at=chunk * size) if follows else _reason("never_stored")


def _of_opening(past: Past, request: RequestReport) -> MissReason:
    """Explain a miss at the first chunk by the stored prompts that open in the same way."""
    twins = []  # how each prompt with the same first chunk differs
    relatives = []  # and each with the same start, or the same second chunk
    for opening in filter(None, map(PromptSignature.parse, (request.opening, request.salted_opening))):
        own = Opened(opening, request.model, request.tenant)
        twins += [_differences(own, one) for one in past.alike(opening.first) if one.opening.first == opening.first]
        relatives += [_differences(own, one) for one in (*past.alike(opening.start), *past.alike(opening.second))]
    if nearest := min(twins, key=len, default=None):
        return _reason(nearest[0], " and ".join(f"also {name}" for name in nearest[1:]))
    for differences in relatives:
        if not differences:
            return _reason("diverged")
        if differences == ["other_chunk_size"]:
            return _reason("other_chunk_size")
    return _reason("never_stored")


def _differences(own: Opened, other: Opened) -> list[str]:
    differs = {
        "other_dtype": own.opening.dtype != other.opening.dtype,  # first, as it changes some fingerprints too
        "other_weights": own.model != other.model,
        "other_adapter": own.opening.adapter != other.opening.adapter,
        "other_salt": own.tenant != other.tenant,
        "other_tags": own.opening.tags != other.opening.tags,
        "other_chunk_size": own.opening.chunk_size != other.opening.chunk_size,
    }
    return [name for name, does in differs.items() if does]


def _reason(name: str, more: str = "", at: int = 0) -> MissReason:
    return MissReason(name, MEANINGS[name].format(at=at) + (more and f" ({more})"))


MAX_RECENT, MAX_RECENT_KEYS = 1024, 1 << 18
MAX_LABELS = 64  # of one count; any more are counted as "other"
BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)  # seconds
_LABELLED = ("exact_tokens", "blended_tokens", "missed_tokens", "misses", "faults", "bypasses", "not_blended")


@dataclass(frozen=True, slots=True)
class Outcome:
    request: protocol.RequestReport
    reason: MissReason | None
    at: float = field(default_factory=time.time)

    @property
    def missed(self) -> int:
        request = self.request
        return max(
            request.tokens - request.num_computed_tokens - sum(request.exact.values()) - sum(request.blended.values()),
            0,
        )

    def shown(self) -> dict[str, Any]:
        request, (reason, detail) = (
            self.request,
            (self.reason.name, self.reason.detail) if self.reason else (None, None),
        )
        whose = {"model": request.model, "tenant": request.tenant or UNSALTED, "adapter": request.adapter or None}
        counts = {"tokens": request.tokens, "engine_tokens": request.num_computed_tokens, "exact_tokens": request.exact}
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
        self._totals.update(requests=1, prompt_tokens=request.tokens, engine_tokens=request.num_computed_tokens)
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

    def tally(self, news: protocol.ClientMetrics) -> None:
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
