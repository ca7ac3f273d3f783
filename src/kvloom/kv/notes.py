"""A cache's notes to its daemon, from which come `kvloom explain`, the metrics, and what eviction learns."""

import math
import time
from collections.abc import Mapping

import torch

from kvloom import wire
from kvloom.chain import Chain
from kvloom.keys import tenant_digest
from kvloom.kv.pace import PrefillRate
from kvloom.reports import Reports

TOO_SLOW = f"too_slow: {wire.TOO_SLOW}"


class Notes:
    def __init__(self, reports: Reports, prefill: PrefillRate, blends: bool) -> None:
        self.of_lookups = True  # each lookup, and each load without one, counts as a request
        self._reports, self._prefill, self._blends = reports, prefill, blends

    def leave_to_adapter(self, **totals: Mapping[str, int]) -> None:
        """It asks several times for one request, so it notes them itself. `totals` are its running counts."""
        self.of_lookups = False
        self._reports.totals |= totals

    def took(self, work: str, started: float) -> None:
        self._reports.timings.append((work, time.monotonic() - started))

    def served(
        self, chain: Chain, held: int, exact: Mapping[str, int], blended: Mapping[str, int], name: str, reason: str
    ) -> None:
        note = chain.served(name)
        note.held, note.exact, note.blended, note.reason = held, dict(exact), dict(blended), reason[:1024]
        note.seconds, note.blends = min(self._prefill.seconds(sum(exact.values())), 86_400), self._blends
        self._reports.send(note)

    def bypassed(self, tokens: int, reason: str, name: str = "") -> None:
        """A request that was not even looked up."""
        self._reports.send(wire.Served(0, name[:256], tokens, reason=reason[:1024]))

    def claim(self, keys: list[bytes], ttl: float | None) -> None:
        """Keep those of `keys` that are cached for at least `ttl` seconds from now; with None, without an end."""
        self._reports.send(wire.Claim(0, keys, math.ceil(time.time() + ttl) if ttl else 0))

    def retain(self, name: str, chain: Chain, seconds: float) -> None:
        model = chain.model
        numbers = model.layers * model.kv_heads * (model.head_dim + (model.value_dim or 0)) * chain.chunk_size
        size = numbers * getattr(torch, model.dtype_name, torch.uint8).itemsize // chain.width
        self.retain_entries(name, chain.keys, size, seconds)

    def retain_entries(self, name: str, keys: list[bytes], entry_bytes: int, seconds: float) -> None:
        self._reports.send(wire.Retain(0, name[:256], keys, entry_bytes, min(seconds, 86_400)))

    def invalidate(self, name: str, salt: str | None) -> None:
        """End what was retained under `name`, and clear those of its entries that were stored with `salt`."""
        self._reports.send(wire.Retain(0, name[:256], [], 0, 0, tenant_digest(salt), invalidate=True))
