"""kvloom's counters in vLLM's own /metrics and periodic log line."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

_COUNTERS = {  # the label, and what is counted
    "loaded_tokens": ("tier", "Prompt tokens that kvloom loaded."),
    "bypasses": ("reason", "Requests that kvloom did not cache in full."),
    "blended_tokens": ("kind", "Prompt tokens of blends: all that were reused, and those recomputed."),
    "not_blended": ("reason", "Requests that reused only their exact prefix, with blend on."),
    "faults": ("reason", "Faults of the cache that became misses."),
}


class Stats(metrics.KVConnectorStats):  # type: ignore[misc]
    """What was counted since the last one, by names such as 'faults.timeout'."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Tally:
    """Turns running totals into `Stats`."""

    def __init__(self, **totals: Mapping[str, int]) -> None:
        self._totals, self._told = totals, Counter[str]()

    def news(self) -> Stats | None:
        now = Counter({f"{name}.{key}": n for name, counts in self._totals.items() for key, n in dict(counts).items()})
        news, self._told = now - self._told, now
        return Stats(dict(news)) if news else None


class Prometheus(metrics.KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {
            name: self._counter_cls(f"vllm:kvloom_{name}", meaning, [*self._labelnames, label])
            for name, (label, meaning) in _COUNTERS.items()
        }

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for key, count in transfer_stats_data.items():
            name, _, label = key.partition(".")
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx], label).inc(count)
