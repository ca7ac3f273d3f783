"""What a client reports: each request, its counters and timings to the daemon, and one log line a request.

`kvloom explain`, `kvloom status` and the metrics are made from these reports. None is answered, so none makes a
request wait, and one that is lost changes nothing in the cache.
"""

import contextlib
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping

from kvloom.client.rpc import CacheFault, Connection, DaemonLink
from kvloom.core.keys import KeyChain
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import (
    MAX_SECONDS,
    ClientMetrics,
    MissReason,
    ModelSpec,
    PrefillSpeed,
    RequestReport,
)
from kvloom.core.record import MAX_NAME_CHARACTERS

log = logging.getLogger("kvloom")

MAX_UNSENT_TIMINGS = 4096
MAX_MODELS = 64
MIN_PREFILL_TOKENS = 64  # a shorter prefill shows mostly the fixed cost of a step
PREFILL_DECAY = 0.8  # the weight that earlier measurements keep at each new one


class PrefillMeter:
    """A moving average of the engine's prefill speed. The daemon weighs each tier's speed against it."""

    def __init__(self) -> None:
        self._totals = (0.0, 0.0)  # tokens and seconds, replaced together as threads share them

    def record(self, tokens: int, seconds: float) -> None:
        """Add one prefill."""
        if tokens >= MIN_PREFILL_TOKENS:
            total_tokens, total_seconds = self._totals
            self._totals = (PREFILL_DECAY * total_tokens + tokens, PREFILL_DECAY * total_seconds + seconds)

    def seconds_for(self, tokens: int) -> float:
        """Return how long a prefill of `tokens` would take, or 0 while nothing has been measured."""
        total_tokens, total_seconds = self._totals
        return tokens * total_seconds / total_tokens if total_tokens else 0

    def speed_for(self, chain: KeyChain) -> PrefillSpeed | None:
        """Return the time to compute one of the chain's entries, or None while nothing has been measured."""
        total_tokens, _ = self._totals
        if not total_tokens:
            return None
        return PrefillSpeed(
            chain.model.fingerprint, chain.chunk_size, self.seconds_for(chain.chunk_size) / chain.entries_per_chunk
        )


class Telemetry:
    """The reports of one client. Threads may share it."""

    def __init__(self, link: DaemonLink) -> None:
        self.prefill = PrefillMeter()
        self.lookups_are_requests = True  # each lookup, and each load without one, is reported as a request
        self._link = link
        self._counters: dict[str, Mapping[str, int]] = {"faults": link.faults}
        self._timings: deque[tuple[str, float]] = deque(maxlen=MAX_UNSENT_TIMINGS)
        self._model_names: dict[ModelSpec, str] = {}  # replaced, never changed, as threads share it
        self._unlogged_prompts: set[Prompt] = set()
        self._sending = threading.Lock()
        self._sent_counters: dict[str, Counter[str]] = {}
        self._sent_model_names: dict[ModelSpec, str] | None = None
        self._sent_to_connection: int | None = None
        link.on_tick = self.send_metrics

    def leave_to_adapter(self, **counters: Mapping[str, int]) -> None:
        """Stop reporting each lookup as a request, for a connector that reports its requests itself.

        `counters` are as in `add_counters`.
        """
        self.lookups_are_requests = False
        self.add_counters(**counters)

    def add_counters(self, **counters: Mapping[str, int]) -> None:
        """Keep sending the growth of these running counts, such as a connector's bypasses by reason."""
        self._counters |= counters

    def add_model(self, model_spec: ModelSpec, name: str = "") -> None:
        """Tell the daemon of a model and its name for people, now and after each restart of the daemon."""
        name = name[-MAX_NAME_CHARACTERS:]
        if model_spec not in self._model_names or (name and self._model_names[model_spec] != name):
            self._model_names = dict([*self._model_names.items(), (model_spec, name)][-MAX_MODELS:])

    def record_timing(self, operation: str, started: float) -> None:
        """Record an operation that began at the monotonic time `started` and has just ended."""
        self._timings.append((operation, min(time.monotonic() - started, MAX_SECONDS)))

    def report_request(
        self,
        chain: KeyChain,
        num_computed_tokens: int,
        exact: Mapping[str, int],
        *,
        blended: Mapping[str, int] | None = None,
        name: str = "",
        reason: MissReason | None = None,
    ) -> None:
        """Report a request with the tokens that it reused by tier, after those that the engine already had."""
        report = RequestReport.of(chain, name)
        report.num_computed_tokens = num_computed_tokens
        report.exact = dict(exact)
        report.blended = dict(blended or {})
        report.reason = reason
        report.seconds_saved = min(self.prefill.seconds_for(sum(exact.values())), MAX_SECONDS)
        self._link.notify(report)

    def report_bypass(self, tokens: int, reason: MissReason | None, name: str = "") -> None:
        """Report a request that was not even looked up."""
        self._link.notify(RequestReport(id=0, name=name[:MAX_NAME_CHARACTERS], tokens=tokens, reason=reason))

    def send_metrics(self) -> None:
        """Send the counts, timings and models that are new, unless another thread is doing so."""
        if not self._sending.acquire(blocking=False):
            return
        try:
            with contextlib.suppress(CacheFault, ValueError):
                self._send_metrics(self._link.connection())
        finally:
            self._sending.release()

    # A lookup and the load that follows it, of the same `Prompt` object, are one request with one log line.

    def defer_log(self, prompt: Prompt) -> None:
        """Leave a lookup's log line to the load that may follow it."""
        self._unlogged_prompts.add(prompt)

    def is_log_deferred(self, prompt: Prompt) -> bool:
        """Return whether a load of the prompt belongs to an earlier lookup."""
        return prompt in self._unlogged_prompts

    def cancel_log(self, prompt: Prompt) -> None:
        """Drop a lookup's log line, as another process will load its hit."""
        self._unlogged_prompts.discard(prompt)

    def log_unless_loaded(self, prompt: Prompt, hit_tokens: int, tiers: Mapping[str, int]) -> None:
        """Log a lookup that is being released, unless a load has logged the request."""
        if prompt in self._unlogged_prompts:
            self.log_request(prompt, hit_tokens, 0, tiers)

    def log_request(self, prompt: Prompt, hit_tokens: int, loaded_tokens: int, tiers: Mapping[str, int]) -> None:
        """Write a request's log line."""
        self._unlogged_prompts.discard(prompt)
        if log.isEnabledFor(logging.INFO):
            sources = ", ".join(f"{tokens} from {tier}" for tier, tokens in tiers.items())
            suffix = f" ({sources})" if sources else ""
            log.info("request: %d tokens, %d hit, %d loaded%s", len(prompt), hit_tokens, loaded_tokens, suffix)

    def _send_metrics(self, connection: Connection) -> None:
        counters = {name: Counter(dict(counts)) for name, counts in list(self._counters.items())}
        growth = {}
        for name, counts in counters.items():
            if added := counts - self._sent_counters.get(name, Counter()):
                growth[name] = dict(added)
        timings = [self._timings.popleft() for _ in range(len(self._timings))]
        model_names = self._model_names
        are_models_known = connection.number == self._sent_to_connection and model_names is self._sent_model_names
        models = [] if are_models_known else list(model_names.items())

        self._sent_counters = counters
        self._sent_model_names = model_names
        self._sent_to_connection = connection.number
        if growth or timings or models:
            connection.send(ClientMetrics(id=0, counts=growth, timings=timings, models=models))
