"""Renders the daemon's statistics as Prometheus metrics, for `GET /metrics`. Each name gets the prefix `kvloom_`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvloom.core.protocol import MEMORY, PEER, TIERS
from kvloom.daemon.requests import LATENCY_BUCKETS

# Each of these tables gives the help texts of metrics that are named after their statistics.
_TRAFFIC_COUNTERS = {
    "requests": "Requests that engines reported.",
    "prompt_tokens": "Prompt tokens of the reported requests.",
    "engine_tokens": "Prompt tokens that hit in the engine's own prefix cache.",
    "prefill_seconds_saved": "Time that the exact hits would have taken to compute, at the engine's measured speed.",
}
_STORE_COUNTERS = {
    "loaded_bytes": "Bytes of KV that engines loaded.",
    "stored_bytes": "Bytes of KV that engines stored.",
    "evictions": "Entries evicted from RAM.",
    "pool_drops": "Entries that RAM gave up or did not take, as an engine's pool has them.",
    "late_saves": "Entries that were stored again as an engine's pool evicted them.",
    "unstored_entries": "Entries for which a store found no room.",
    "expired_entries": "Entries that left RAM at the end of their ttl.",
    "corrupt_records": "Damaged records that were removed.",
}
_GAUGES = {
    "healthy": "1 if no tier is failing.",
    "entries": "Entries in RAM.",
    "leases": "Open lookups and copies.",
    "clients": "Connections to the daemon's socket.",
}
_COUNTERS_BY_REASON = {
    "misses": "Requests that did not hit in full.",
    "missed_tokens": "Prompt tokens that missed, and were computed.",
    "bypasses": "Requests that an engine could not cache in full.",
    "not_blended": "Requests that reused only their exact prefix, with blend on.",
    "faults": "Faults that clients turned into misses.",
}
_HIT_KINDS = ("exact", "blended")
_TIER_FAULTS = ("read_errors", "write_errors", "timeouts", "skips", "dropped_writes", "late_writes", "skipped_writes")


def render_metrics(stats: Mapping[str, Any]) -> bytes:
    """Return the daemon's statistics in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_StatsCollector(stats))
    return generate_latest(registry)


class _StatsCollector(Collector):
    """Presents one reading of the statistics to `prometheus_client`."""

    def __init__(self, stats: Mapping[str, Any]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        """Yield every metric."""
        traffic = self._stats["traffic"]
        yield from _unlabelled_metrics(self._stats)
        yield from _counters_by_reason(traffic)
        yield _hit_tokens(traffic)
        yield from _sizing_metrics(traffic)
        yield from _tier_metrics(self._stats)
        yield _tier_faults(self._stats)
        yield _latency_histogram(traffic)


def _unlabelled_metrics(stats: Mapping[str, Any]) -> Iterator[Metric]:
    for name, help_text in _TRAFFIC_COUNTERS.items():
        yield CounterMetricFamily(f"kvloom_{name}", help_text, value=stats["traffic"][name])
    for name, help_text in _STORE_COUNTERS.items():
        yield CounterMetricFamily(f"kvloom_{name}", help_text, value=stats[name])
    for name, help_text in _GAUGES.items():
        yield GaugeMetricFamily(f"kvloom_{name}", help_text, value=stats[name])


def _counters_by_reason(traffic: Mapping[str, Any]) -> Iterator[Metric]:
    for name, help_text in _COUNTERS_BY_REASON.items():
        counter = CounterMetricFamily(f"kvloom_{name}", help_text, labels=["reason"])
        for reason, count in traffic[name].items():
            counter.add_metric([reason], count)
        yield counter


def _hit_tokens(traffic: Mapping[str, Any]) -> Metric:
    counter = CounterMetricFamily("kvloom_hit_tokens", "Prompt tokens that kvloom supplied.", labels=["tier", "kind"])
    for tier in TIERS:
        for kind in _HIT_KINDS:
            counter.add_metric([tier, kind], traffic[f"{kind}_tokens"].get(tier, 0))
    return counter


def _sizing_metrics(traffic: Mapping[str, Any]) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "kvloom_engine_pool_bytes", "The KV pools of the connected engines.", value=traffic["engine_pool_bytes"]
    )
    counter = CounterMetricFamily(
        "kvloom_estimated_hit_tokens",
        "Prompt tokens that RAM and disk would have supplied at this multiple of their size.",
        labels=["scale"],
    )
    for point in traffic["size_curve"]:
        counter.add_metric([f"{point['scale']:g}"], point["hit_tokens"])
    yield counter


def _tier_metrics(stats: Mapping[str, Any]) -> Iterator[Metric]:
    """Yield the metrics whose only label is the tier."""
    lower_tiers = stats["tiers"]
    writable_tiers = [MEMORY, *(tier for tier in lower_tiers if tier != PEER)]

    used = {tier: stats.get(f"{tier}_bytes") for tier in writable_tiers}
    yield _by_tier(GaugeMetricFamily, "tier_bytes", "Bytes in use, where that is known.", used)
    capacity = {tier: stats.get(f"{tier}_capacity") for tier in writable_tiers}
    yield _by_tier(GaugeMetricFamily, "tier_capacity_bytes", "The tier's size limit, where it has one.", capacity)
    pinned = {tier: stats.get(f"pinned_{tier}_bytes") for tier in writable_tiers}
    yield _by_tier(GaugeMetricFamily, "tier_pinned_bytes", "Bytes that are pinned.", pinned)
    is_up = {tier: tier not in stats["trouble"] for tier in (MEMORY, *lower_tiers)}
    yield _by_tier(GaugeMetricFamily, "tier_up", "0 while the tier is failing, and otherwise 1.", is_up)
    read = {tier: stats.get(f"{tier}_read_bytes") for tier in lower_tiers}
    yield _by_tier(CounterMetricFamily, "tier_read_bytes", "Bytes of records read from the tier.", read)
    written = {tier: stats.get(f"{tier}_written_bytes") for tier in lower_tiers}
    yield _by_tier(CounterMetricFamily, "tier_written_bytes", "Bytes of records written to the tier.", written)


def _by_tier(
    family: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help_text: str,
    values: Mapping[str, float | None],
) -> Metric:
    """Return a metric with a sample for each tier whose value is known."""
    metric = family(f"kvloom_{name}", help_text, labels=["tier"])
    for tier, value in values.items():
        if value is not None:
            metric.add_metric([tier], value)
    return metric


def _tier_faults(stats: Mapping[str, Any]) -> Metric:
    counter = CounterMetricFamily("kvloom_tier_faults", "Faults of the tiers below RAM.", labels=["tier", "kind"])
    for tier in stats["tiers"]:
        for kind in _TIER_FAULTS:
            counter.add_metric([tier, kind], stats[f"{tier}_{kind}"])
    return counter


def _latency_histogram(traffic: Mapping[str, Any]) -> Metric:
    histogram = HistogramMetricFamily(
        "kvloom_latency_seconds", "Duration of calls to the cache, as engines timed them.", labels=["work"]
    )
    upper_bounds = [*map(str, LATENCY_BUCKETS), "+Inf"]
    for call, latency in traffic["latency"].items():
        cumulative_counts = itertools.accumulate(latency["counts"])
        buckets = list(zip(upper_bounds, cumulative_counts, strict=True))
        histogram.add_metric([call], buckets, sum_value=latency["seconds"])
    return histogram
