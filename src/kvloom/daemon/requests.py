"""What engines report to the daemon: their requests, each with the reason for its miss, their metrics and models."""

import bisect
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvloom.core.keys import fingerprint_variants
from kvloom.core.lineage import PromptSignature
from kvloom.core.protocol import TOO_SLOW, ClientMetrics, MissReason, ModelSpec, RequestReport
from kvloom.core.request_ids import find_engine_requests, split_sample_index
from kvloom.daemon.admin.commands import UNSALTED
from kvloom.daemon.trace_recorder import TraceRecorder
from kvloom.store.miss_history import MissHistory, StoredPrompt
from kvloom.store.selection import Selection
from kvloom.store.sizing import SizeCurve
from kvloom.store.store import Store

MAX_RECENT_REQUESTS = 1024
MAX_RECENT_KEYS = 1 << 18  # of all recent requests together
MAX_LABELS = 64  # of one counter; any more are counted as "other"
MAX_MODELS = 64
LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)  # seconds
_TIMED_CALLS = ("lookup", "match", "load", "store")
_LABELLED_COUNTERS = ("exact_tokens", "blended_tokens", "missed_tokens", "misses", "faults", "bypasses", "not_blended")
_MISSES_AT_ANY_SIZE = ("expired", "cleared", "quota")

MISS_REASON_MEANINGS = {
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


@dataclass(frozen=True, slots=True)
class RequestOutcome:
    """A request, and why its hit ended where it did."""

    request: RequestReport
    reason: MissReason | None
    reported_at: float = field(default_factory=time.time)

    @property
    def missed_tokens(self) -> int:
        """The tokens that the engine had to compute."""
        request = self.request
        reused = request.num_computed_tokens + sum(request.exact.values()) + sum(request.blended.values())
        return max(request.tokens - reused, 0)

    def to_json(self) -> dict[str, Any]:
        """Return the outcome as `kvloom explain` reports it."""
        request = self.request
        return {
            "request": request.name or None,
            "time": self.reported_at,
            "model": request.model,
            "tenant": request.tenant or UNSALTED,
            "adapter": request.adapter or None,
            "tokens": request.tokens,
            "engine_tokens": request.num_computed_tokens,
            "exact_tokens": request.exact,
            "blended_tokens": request.blended,
            "missed_tokens": self.missed_tokens,
            "chunk_size": request.chunk_size,
            "reason": self.reason.name if self.reason else None,
            "detail": self.reason.detail if self.reason else None,
        }


@dataclass(slots=True)
class _LatencyHistogram:
    """The number of calls in each of `LATENCY_BUCKETS` and beyond the last, and their total seconds.

    This is no `prometheus_client.Histogram`: under PROMETHEUS_MULTIPROC_DIR, which a daemon inherits from its engine,
    that keeps its values in the engine's files.
    """

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS) + 1))
    seconds: float = 0.0


class RequestLog:
    """Totals and latencies of all requests that engines have reported, and the most recent requests."""

    def __init__(self, store: Store, eviction: str = "adaptive", trace: str | None = None) -> None:
        """`eviction` and `trace` are the daemon's settings."""
        self.recent: deque[RequestOutcome] = deque()  # oldest first
        self._store = store
        self._num_recent_keys = 0
        self._default_names = itertools.count(1)
        self._totals = Counter(requests=0, prompt_tokens=0, engine_tokens=0)
        self._seconds_saved = 0.0
        self._labelled_counters = {name: Counter[str]() for name in _LABELLED_COUNTERS}
        self._latencies = {call: _LatencyHistogram() for call in _TIMED_CALLS}
        self._size_curve = SizeCurve(store, eviction)
        self._recorder = TraceRecorder(trace) if trace else None

    def record_request(self, request: RequestReport) -> None:
        """Find out why a request missed, count it, and keep it among the recent ones."""
        outcome = RequestOutcome(request, miss_reason(self._store, request))
        request.name = request.name or str(next(self._default_names))
        self._totals.update(requests=1, prompt_tokens=request.tokens, engine_tokens=request.num_computed_tokens)
        self._seconds_saved += request.seconds_saved
        self._add_counts("exact_tokens", request.exact)
        self._add_counts("blended_tokens", request.blended)
        if outcome.reason:
            self._add_counts("missed_tokens", {outcome.reason.name: outcome.missed_tokens})
            self._add_counts("misses", {outcome.reason.name: 1})

        misses_at_any_size = request.reason or (outcome.reason and outcome.reason.name in _MISSES_AT_ANY_SIZE)
        self._size_curve.record_request(request, may_gain=not misses_at_any_size)
        if self._recorder:
            entry_bytes = self._size_curve.mean_entry_bytes
            self._recorder.record(request, entry_bytes=entry_bytes, engine_pool_bytes=self._store.pools.total_bytes)

        request.keys = tuple(request.keys)  # the garbage collector passes over a tuple of bytes, and not over a list
        self.recent.append(outcome)
        self._num_recent_keys += len(request.keys)
        while len(self.recent) > MAX_RECENT_REQUESTS or (
            self._num_recent_keys > MAX_RECENT_KEYS and len(self.recent) > 1
        ):
            self._num_recent_keys -= len(self.recent.popleft().request.keys)

    def record_metrics(self, metrics: ClientMetrics) -> None:
        """Add a client's counts and timings. Names that the daemon does not know are ignored."""
        for name in metrics.counts.keys() & self._labelled_counters.keys():
            self._add_counts(name, metrics.counts[name])
        for call, seconds in metrics.timings:
            if histogram := self._latencies.get(call):
                histogram.counts[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += 1
                histogram.seconds += seconds

    def find(self, name: str) -> list[RequestOutcome]:
        """Return a recent request by the id in its reply, or `last`: an outcome for each of its prompts."""
        recent = list(self.recent)
        names = [outcome.request.name for outcome in recent]
        wanted = name
        if name == "last" and names:
            _, wanted = split_sample_index(names[-1])
        positions = find_engine_requests(wanted, names)
        if not positions:
            raise ValueError(f"none of the last {len(recent)} requests is {name!r}; `kvloom explain` lists them")
        return [recent[position] for position in positions]

    def forget_prompts(self, cleared: Selection) -> None:
        """Drop the keys and digests of the requests whose prompts were cleared. Their counts stay."""
        for outcome in self.recent:
            request = outcome.request
            if cleared.covers_request(request):
                self._num_recent_keys -= len(request.keys)
                request.keys = ()
                request.digests = b""
                request.signature = ""
                request.salted_signature = ""

    def stats(self) -> dict[str, Any]:
        """Return the `traffic` part of the daemon's statistics."""
        stats: dict[str, Any] = _wrap_to_int64(self._totals)
        for name, counts in self._labelled_counters.items():
            stats[name] = _wrap_to_int64(counts)
        stats["prefill_seconds_saved"] = self._seconds_saved
        stats["latency"] = {
            call: {"counts": list(histogram.counts), "seconds": histogram.seconds}
            for call, histogram in self._latencies.items()
        }
        pools = self._store.pools
        stats |= _wrap_to_int64({"engine_pool_bytes": pools.total_bytes, "adding_pool_bytes": pools.adding_bytes})
        stats["size_curve"] = self._size_curve.to_json()
        stats["trace"] = self._recorder.stats() if self._recorder else None
        return stats

    def close(self) -> None:
        """Finish any trace."""
        if self._recorder:
            self._recorder.close()

    def _add_counts(self, name: str, counts_by_label: Mapping[str, int]) -> None:
        counter = self._labelled_counters[name]
        for label, count in counts_by_label.items():
            has_room = label in counter or len(counter) < MAX_LABELS
            counter[label if has_room else "other"] += count


def _wrap_to_int64(counts: Mapping[str, int]) -> dict[str, int]:
    """Wrap totals around, so that one client's absurd counts cannot break everyone's `Stats` message."""
    return {name: count % 2**63 for name, count in counts.items()}


class ModelRegistry:
    """The models that engines have used most recently, and their names for people."""

    def __init__(self) -> None:
        # The latest is last. The list is replaced and never changed, as the fleet's thread reads it.
        self.specs: list[ModelSpec] = []
        self.names: dict[str, str] = {}  # by fingerprint
        self.on_new_model: Callable[[], object] = lambda: None
        self._base_fingerprints: dict[str, str] = {}  # by each fingerprint that is derived from one

    def add(self, spec: ModelSpec) -> None:
        """Make a model the latest."""
        is_new = spec not in self.specs
        others = [known for known in self.specs if known != spec]
        self.specs = [*others, spec][-MAX_MODELS:]
        if is_new:
            self.on_new_model()

    def add_named(self, spec: ModelSpec, name: str) -> None:
        """Make a model the latest, and give it `name` unless that is empty."""
        self.add(spec)
        if name:
            self.names[spec.fingerprint] = name
        fingerprints = {known.fingerprint for known in self.specs}
        self.names = {fingerprint: self.names[fingerprint] for fingerprint in fingerprints & self.names.keys()}
        self._base_fingerprints = {derived: base for base in fingerprints for derived in fingerprint_variants(base)}

    def name_of(self, fingerprint: str) -> str | None:
        """Return the name of the model whose KV is stored under this fingerprint, if it has one."""
        return self.names.get(self._base_fingerprints.get(fingerprint, fingerprint))

    def to_json(self) -> list[dict[str, object]]:
        """Return the `models` part of the daemon's statistics."""
        return [
            {"name": self.name_of(spec.fingerprint), "fingerprint": spec.fingerprint, "dtype": spec.dtype}
            for spec in self.specs
        ]


def miss_reason(store: Store, request: RequestReport) -> MissReason | None:
    """Return why a request's hit ended where it did, or None if all of it hit.

    It goes by what the store contains now, so it must run before the request's own store.
    """
    hit_tokens = request.num_computed_tokens + sum(request.exact.values())
    is_full_hit = hit_tokens >= request.tokens - 1  # an engine computes the last token, for its logits
    if is_full_hit and (hit_tokens or not request.reason):
        return None
    if request.reason:  # the engine knows better
        name = request.reason.name
        return MissReason(name, request.reason.detail or MISS_REASON_MEANINGS.get(name, ""))

    chunk, tokens_into_chunk = divmod(hit_tokens, request.chunk_size)
    if tokens_into_chunk and not _missing_keys(store, request, chunk):  # the engine has rounded the hit down
        chunk += 1
    if chunk * request.entries_per_chunk >= len(request.keys):
        return _make_reason("partial_chunk")
    missing_keys = _missing_keys(store, request, chunk)
    if not missing_keys:
        return _make_reason("not_loaded")

    history = store.index.history
    removal_reason = next(filter(None, map(history.removal_reason, missing_keys)), None)
    failing = [reader for reader in store.readers if reader.is_unavailable]
    if failing and removal_reason in (None, "evicted", "quota"):
        errors = [f"{reader.tier.name}: {reader.last_error or 'it hangs'}" for reader in failing]
        return _make_reason("tier_down", detail="; ".join(errors))
    if removal_reason:
        return _make_reason(removal_reason)
    if chunk == 0:
        return _first_chunk_miss_reason(history, request)
    previous_key = request.keys[(chunk - 1) * request.entries_per_chunk]
    if history.successor_tokens(previous_key) >= request.chunk_size:
        return _make_reason("diverged", at_token=chunk * request.chunk_size)
    return _make_reason("never_stored")


def _missing_keys(store: Store, request: RequestReport, chunk: int) -> list[bytes]:
    """Return the keys of one chunk of a request that this machine does not contain."""
    keys = request.keys[chunk * request.entries_per_chunk : (chunk + 1) * request.entries_per_chunk]
    return [key for key in keys if not store.find_local_tier(key)]


def _first_chunk_miss_reason(history: MissHistory, request: RequestReport) -> MissReason:
    """Explain a miss at the first chunk by the stored prompts that start in the same way."""
    same_first_chunk = []  # how each stored prompt with the same first chunk differs
    similar = []  # how each with the same first tokens, or the same second chunk, differs
    for signature in filter(None, map(PromptSignature.parse, (request.signature, request.salted_signature))):
        requested = StoredPrompt(signature, request.model, request.tenant)
        for stored in history.prompts_with(signature.first_chunk):
            if stored.signature.first_chunk == signature.first_chunk:
                same_first_chunk.append(_differences(requested, stored))
        for stored in (*history.prompts_with(signature.first_tokens), *history.prompts_with(signature.second_chunk)):
            similar.append(_differences(requested, stored))

    fewest_differences = min(same_first_chunk, key=len, default=None)
    if fewest_differences:
        first, *others = fewest_differences
        return _make_reason(first, detail=" and ".join(f"also {name}" for name in others))
    for differences in similar:
        if not differences:
            return _make_reason("diverged")
        if differences == ["other_chunk_size"]:
            return _make_reason("other_chunk_size")
    return _make_reason("never_stored")


def _differences(requested: StoredPrompt, stored: StoredPrompt) -> list[str]:
    """Return a miss reason for each thing but their tokens in which two prompts differ."""
    differs = {
        # The dtype is first, as it changes some fingerprints too.
        "other_dtype": requested.signature.dtype != stored.signature.dtype,
        "other_weights": requested.model != stored.model,
        "other_adapter": requested.signature.adapter != stored.signature.adapter,
        "other_salt": requested.tenant != stored.tenant,
        "other_tags": requested.signature.tags != stored.signature.tags,
        "other_chunk_size": requested.signature.chunk_size != stored.signature.chunk_size,
    }
    return [name for name, is_different in differs.items() if is_different]


def _make_reason(name: str, *, detail: str = "", at_token: int = 0) -> MissReason:
    meaning = MISS_REASON_MEANINGS[name].format(at=at_token)
    return MissReason(name, f"{meaning} ({detail})" if detail else meaning)
