"""The daemon's statistics as Prometheus metrics."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvloom.core.protocol import MEMORY, PEER, TIERS
from kvloom.daemon.requests import BUCKETS

CONTENT_TYPE = CONTENT_TYPE_LATEST
_COUNTERS = {
    "requests": "Requests that engines reported.",
    "prompt_tokens": "Their prompts' tokens.",
    "engine_tokens": "Of those, the tokens that the engine's own cache held.",
    "prefill_seconds_saved": "What the exact hits would have taken to compute, at the engine's measured speed.",
    "loaded_bytes": "KV that engines were given.",
    "stored_bytes": "KV that engines stored.",
    "evictions": "Entries pushed out of RAM.",
    "unstored_entries": "Entries for which a store found no room.",
    "expired_entries": "Entries that left RAM at the end of their ttl.",
    "corrupt_records": "Damaged records that were removed.",
}
_GAUGES = {
    "healthy": "1 if no tier is failing.",
    "entries": "Entries in RAM.",
    "leases": "Open lookups and copies.",
    "clients": "Connections.",
}
_BY_REASON = {
    "misses": "Requests that did not hit in full.",
    "missed_tokens": "Their tokens that were computed.",
    "bypasses": "Requests that an engine could not cache in full.",
    "not_blended": "Requests that reused only their exact prefix, with blend on.",
    "faults": "Faults that clients turned into misses.",
}
_TIER_FAULTS = ("read_errors", "write_errors", "timeouts", "skips", "dropped_writes")
Samples = Mapping[Any, float | None]  # by a tuple of labels


def exposition(stats: dict[str, Any]) -> bytes:
    (registry := CollectorRegistry()).register(_Snapshot(stats))
    return generate_latest(registry)


@dataclass(eq=False)
class _Snapshot(Collector):
    stats: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        stats, traffic = self.stats, self.stats["traffic"]
        for name, about in _COUNTERS.items():
            yield _counter(name, about, (), {(): (stats | traffic)[name]})
        for name, about in _GAUGES.items():
            yield _gauge(name, about, (), {(): stats[name]})
        for name, about in _BY_REASON.items():
            yield _counter(name, about, ("reason",), {(reason,): count for reason, count in traffic[name].items()})
        hits = {(tier, kind): traffic[f"{kind}_tokens"].get(tier, 0) for tier in TIERS for kind in ("exact", "blended")}
        yield _counter("hit_tokens", "Prompt tokens that kvloom supplied.", ("tier", "kind"), hits)
        yield from self._tiers()
        latency = HistogramMetricFamily("kvloom_latency_seconds", "Calls, as engines timed them.", labels=["work"])
        for work, one in traffic["latency"].items():
            buckets = zip([*map(str, BUCKETS), "+Inf"], itertools.accumulate(one["counts"]), strict=True)
            latency.add_metric([work], list(buckets), one["seconds"])
        yield latency

    def _tiers(self) -> Iterator[Metric]:
        stats, lower = self.stats, self.stats["tiers"]

        def each(name: str, tiers: list[str]) -> Samples:
            return {(tier,): stats.get(name.format(tier)) for tier in tiers}

        own = [MEMORY, *(tier for tier in lower if tier != PEER)]
        yield _gauge("tier_bytes", "In use, where that is known.", ("tier",), each("{}_bytes", own))
        yield _gauge("tier_capacity_bytes", "The bound, where there is one.", ("tier",), each("{}_capacity", own))
        yield _gauge("tier_pinned_bytes", "Held by pins.", ("tier",), each("pinned_{}_bytes", own))
        up = {(tier,): tier not in stats["trouble"] for tier in (MEMORY, *lower)}
        yield _gauge("tier_up", "0 while it fails.", ("tier",), up)
        yield _counter("tier_read_bytes", "Of records that were read.", ("tier",), each("{}_read_bytes", lower))
        yield _counter("tier_written_bytes", "Of records written.", ("tier",), each("{}_written_bytes", lower))
        faults = {(tier, kind): stats[f"{tier}_{kind}"] for tier in lower for kind in _TIER_FAULTS}
        yield _counter("tier_faults", "What went wrong on a lower tier.", ("tier", "kind"), faults)


def _counter(name: str, about: str, labels: tuple[str, ...], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"kvloom_{name}", about, labels=labels), samples)


def _gauge(name: str, about: str, labels: tuple[str, ...], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"kvloom_{name}", about, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples.items():
        if value is not None:
            family.add_metric(labels, value)
    return family
