"""How fast the engine has been prefilling of late. The daemon weighs each tier's speed against it.

What a client tells its daemon for the operator's sake: its requests, counts, timings and models.

None of it is answered, so none of it makes a request wait.

A cache's notes to its daemon, from which come `kvloom explain`, the metrics, and what eviction learns.

One log line a request. A lookup and the load that follows it, of one `Prompt` object, are one request.
"""

import contextlib
import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping

import torch

from kvloom.client.rpc import CacheFault, Client
from kvloom.core import protocol
from kvloom.core.keys import Chain, tenant_digest
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import PrefillSpeed

LEAST_TOKENS = 64  # a shorter prefill shows mostly the cost of a step
KEPT = 0.8  # of the earlier measurements' weight, at each new one


class PrefillRate:
    def __init__(self) -> None:
        self._totals = 0.0, 0.0

    def note(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS:
            self._totals = KEPT * self._totals[0] + tokens, KEPT * self._totals[1] + seconds

    def seconds(self, tokens: int) -> float:
        """0 while nothing has been measured."""
        return tokens * self._totals[1] / self._totals[0] if self._totals[0] else 0

    def pace(self, chain: Chain) -> PrefillSpeed | None:
        tokens, seconds = self._totals
        size = chain.chunk_size
        return PrefillSpeed(chain.model.fingerprint, size, seconds / tokens * size / chain.width) if tokens else None


MAX_TIMINGS, MAX_MODELS = 4096, 64


class Reports:
    def __init__(self, client: Client) -> None:
        self.totals: dict[str, Mapping[str, int]] = {"faults": client.faults}  # running counts, by what they count
        self.timings: deque[tuple[str, float]] = deque(maxlen=MAX_TIMINGS)
        self._client = client
        self._told: dict[str, Counter[str]] = {}
        self._models: dict[protocol.ModelSpec, str] = {}
        self._introduced: tuple[object, object] = None, None  # to which connection, and which models
        self._tallying = threading.Lock()
        client.on_tick = self.tally

    def introduce(self, card: protocol.ModelSpec, name: str = "") -> None:
        """It is told again to a daemon that restarts."""
        if card not in self._models or (name and self._models[card] != name[-256:]):
            self._models = dict([*self._models.items(), (card, name[-256:])][-MAX_MODELS:])

    def send(self, message: protocol.Use | protocol.RequestReport | protocol.Retain | protocol.Claim) -> None:
        with contextlib.suppress(CacheFault, ValueError):  # such as a name that is not Unicode
            self._client.connection().send(message)

    def tally(self) -> None:
        """Send what is new, unless another thread is doing so."""
        if self._tallying.acquire(blocking=False):
            try:
                with contextlib.suppress(CacheFault, ValueError):
                    self._tally()
            finally:
                self._tallying.release()

    def _tally(self) -> None:
        connection = self._client.connection()
        now = {name: Counter(dict(counts)) for name, counts in list(self.totals.items())}
        counts = {name: dict(news) for name in now if (news := now[name] - self._told.get(name, Counter()))}
        timings = [self.timings.popleft() for _ in range(len(self.timings))]
        models, known = self._models, self._introduced
        new = [] if known[0] is connection.ids and known[1] is models else list(models.items())
        self._told, self._introduced = now, (connection.ids, models)
        if counts or timings or new:
            connection.send(
                protocol.ClientMetrics(0, counts, [(what, min(took, 86_400)) for what, took in timings], new)
            )


TOO_SLOW = f"too_slow: {protocol.TOO_SLOW}"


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
        note = protocol.RequestReport.of(chain, name)
        note.num_computed_tokens, note.exact, note.blended, note.reason = (
            held,
            dict(exact),
            dict(blended),
            parse_reason(reason),
        )
        note.seconds = min(self._prefill.seconds(sum(exact.values())), 86_400)
        if not self._blends:
            chunks = -(-(held + sum(exact.values())) // chain.chunk_size)
            self._reports.send(protocol.Use(0, chain.keys, chunks * chain.width))
        self._reports.send(note)

    def bypassed(self, tokens: int, reason: str, name: str = "") -> None:
        """A request that was not even looked up."""
        self._reports.send(protocol.RequestReport(0, name[:256], tokens, reason=parse_reason(reason)))

    def claim(self, keys: list[bytes], ttl: float | None) -> None:
        """Keep those of `keys` that are cached for at least `ttl` seconds from now; with None, without an end."""
        self._reports.send(protocol.Claim(0, keys, math.ceil(time.time() + ttl) if ttl else 0))

    def retain(self, name: str, chain: Chain, seconds: float) -> None:
        model = chain.model
        numbers = model.layers * model.kv_heads * (model.head_dim + (model.value_dim or 0)) * chain.chunk_size
        size = numbers * getattr(torch, model.dtype_name, torch.uint8).itemsize // chain.width
        self.retain_entries(name, chain.keys, size, seconds)

    def retain_entries(self, name: str, keys: list[bytes], entry_bytes: int, seconds: float) -> None:
        self._reports.send(protocol.Retain(0, name[:256], keys, entry_bytes, min(seconds, 86_400)))

    def invalidate(self, name: str, salt: str | None) -> None:
        """End what was retained under `name`, and clear those of its entries that were stored with `salt`."""
        self._reports.send(protocol.Retain(0, name[:256], [], 0, 0, tenant_digest(salt), invalidate=True))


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


def parse_reason(text: str) -> protocol.MissReason | None:
    name, _, detail = text.partition(":")
    return protocol.MissReason(name[:64], detail.strip()[:1024]) if text else None
