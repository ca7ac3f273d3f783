"""Queries one lower tier, reads its records into the arena, and tracks its health and speed.

Invariant: a load leases its entry until its thread is done, however long after the request gave up. So a late
read writes only into space that is still its own, and an entry becomes visible only once it is verified.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cachetools import FIFOCache

from kvloom.core import host, threads
from kvloom.core.protocol import DISK, PrefillSpeed
from kvloom.core.record import BadRecord, Header
from kvloom.store import codecs
from kvloom.store.breaker import RETRY_SECONDS, CircuitBreaker
from kvloom.store.index import Entry, Index
from kvloom.store.tiers.tier import AbandonedRead, Tier, batches

T = TypeVar("T")

POLL_SECONDS = 0.1  # between checks, while a request waits, that the tier has not stalled
OPENING_SECONDS = 3.0  # after the daemon's start, for which a request waits for a tier that is not ready
CHECK_SECONDS = 2.0  # between the round trips that show a remote tier's health
DISK_QUERY_THREADS = 2
REMOTE_QUERY_THREADS = 16
DISK_QUERY_KEYS = 16  # whose headers one call reads
READS_PER_DIRECTORY = 8  # that run at once. They mostly wait for the disk, so the cores do not limit them.
MIN_READ_THREADS = 2  # of a remote tier
MAX_READ_THREADS = 8

HALF_LIFE_SECONDS = 2.0  # of a measurement of speed, once a newer one has come
PROBE_SECONDS = 5.0  # between the loads that measure a tier which is being passed over
# A close call between loading and prefill goes to the load, which leaves the engine free for other work.
MARGIN_FACTOR = 1.25
MARGIN_SECONDS = 0.25
MAX_MEASURED_MODELS = 64


class TierReader:
    """The read side of one lower tier, for the event loop. No method raises for a fault of the tier.

    A remote tier that has failed is left alone until a health check reaches it, so no request has to find out.
    """

    def __init__(
        self,
        tier: Tier,
        index: Index,
        views_of: Callable[[Entry], list[memoryview]],
        counters: Counter[str],
        tier_bit: int,
        num_directories: int,
    ) -> None:
        """`num_directories` is 0 for a tier that is not the disk."""
        self.tier = tier
        self.tier_bit = tier_bit  # in `Entry.backed_by` and `Entry.pending_tiers`
        self.is_local = tier.kind == DISK
        self.speed = LoadSpeed()
        self.on_recovery: Callable[[], object] = lambda: None
        # This is unset while the tier may contain entries that were cleared in this daemon's absence.
        self.ready = asyncio.Event()
        self.ready.set()
        self._ready_deadline = time.monotonic() + OPENING_SECONDS
        self._index = index
        self._views_of = views_of
        self._counters = counters
        # Queries have threads of their own, so that a lookup never queues behind a long load.
        query_threads = DISK_QUERY_THREADS if self.is_local else REMOTE_QUERY_THREADS
        read_threads = min(max(host.available_cores(), MIN_READ_THREADS), MAX_READ_THREADS)
        if self.is_local:
            query_threads *= num_directories
            read_threads = READS_PER_DIRECTORY * num_directories
        self.turns = FairTurns(read_threads)  # a load needs one
        self._queries = CircuitBreaker(f"{tier.name}_probe", query_threads, counters)
        self._reads = CircuitBreaker(f"{tier.name}_read", read_threads, counters)
        self._health_checks = None if self.is_local else threads.critical_task(self._check_health_forever())

    @property
    def last_error(self) -> str | None:
        """What is wrong with the tier, if anything."""
        return self._queries.last_error or self._reads.last_error or self.tier.last_error

    @property
    def progress_at(self) -> float:
        """The monotonic time at which any read last got on."""
        return self._reads.progress_at

    @property
    def is_down(self) -> bool:
        """Whether this is a remote tier that has failed, and has passed no health check since."""
        return not self.is_local and self._queries.last_error is not None

    @property
    def is_unavailable(self) -> bool:
        """Whether the tier is down, has just failed, or hangs."""
        return self.is_down or self._queries.is_open or self._reads.is_open

    async def contains(self, keys: Sequence[bytes], deadline: float) -> list[bool]:
        """Return whether the tier contains each key. A tier that fails or is late contains none."""
        (found,) = await self.run_queries([partial(self.tier.contains, keys)], deadline)
        return found or [False] * len(keys)

    async def describe(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header]:
        """Return the headers of those keys that the tier is known to have good records of."""
        answers = await self.query_headers(keys, deadline)
        return {key: header for key, header in answers.items() if header}

    async def query_headers(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header | None]:
        """Return each key's header, or None if it has no good record. A key is left out if the tier did not say."""
        groups: Sequence[Sequence[bytes]] = list(batches(keys, DISK_QUERY_KEYS)) if self.is_local else [keys]
        answers = await self.run_queries([partial(self.tier.describe_all, batch) for batch in groups], deadline)
        headers: dict[bytes, Header | None] = {}
        for batch, answer in zip(groups, answers, strict=True):
            if answer is None:
                continue
            for key, described in zip(batch, answer, strict=False):
                if isinstance(described, BadRecord):
                    self._queries.count_bad_record(described)
                    headers[key] = None
                else:
                    headers[key] = described
        return headers

    async def run_queries(self, calls: Sequence[Callable[[], T]], deadline: float) -> list[T | None]:
        """Run blocking calls in parallel, and return their results, with None for each that failed or is late."""
        if not self.ready.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ready.wait(), min(deadline, self._ready_deadline) - time.monotonic())
        if self.is_unavailable or not self.ready.is_set():
            self._counters[f"{self.tier.name}_skips"] += 1
            return [None] * len(calls)
        tasks = [asyncio.create_task(self._queries.run(call)) for call in calls]
        await self._wait_for_tasks(tasks, deadline)
        # Only a late task can be cancelled. That also takes its call out of the queue, if it has not started.
        results = [None if task.cancel() else task.result() for task in tasks]
        if any(result is not None for result in results):
            self._queries.record_success()
        return results

    async def load(self, entry: Entry) -> bool:
        """Fill and publish an entry from `Index.allocate`. The caller must keep its lease until this returns."""
        with self.speed.measuring():
            header = await self._reads.run(partial(self._read_record, entry.header, self._views_of(entry)))
            if isinstance(header, AbandonedRead):  # it may yet write into the entry
                entry.lease_count += 1
                asyncio.wrap_future(header.ended).add_done_callback(lambda _: self._index.release(entry))
                return False
            if header is None:
                return False
            self.speed.record_load(header.model, header.tokens)
        self._reads.record_success()
        self._counters[f"{self.tier.name}_reads"] += 1
        self._counters[f"{self.tier.name}_read_bytes"] += header.record_bytes
        if entry.is_cleared or header.is_expired:
            return False
        if header.token_bytes:  # a remote tier gives the token ids only with the whole record
            entry.header = header
        entry.backed_by = self.tier_bit
        self._index.publish(entry)
        return True

    def gives_up(self, since: float, seconds: float, deadline: float) -> bool:
        """Return True, and count a timeout, at `deadline`, if a read has stalled, or if none has got on for so long."""
        deadline = min(max(since, self.progress_at) + seconds, deadline)
        is_late = time.monotonic() >= deadline or self._reads.is_stalled
        self._counters[f"{self.tier.name}_timeouts"] += is_late
        return is_late

    async def _wait_for_tasks(self, tasks: Collection[asyncio.Task[Any]], deadline: float) -> None:
        """Wait until the tasks are done, the deadline has passed, or the tier has stalled."""
        while True:
            tasks = [task for task in tasks if not task.done()]
            if not tasks:
                return
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0 or self._queries.is_stalled or self._reads.is_stalled:
                self._counters[f"{self.tier.name}_timeouts"] += 1
                return
            await asyncio.wait(tasks, timeout=min(seconds_left, POLL_SECONDS))

    def close(self) -> None:
        """Stop the health checks and the threads, and close the tier."""
        if self._health_checks:
            self._health_checks.cancel()
        self._queries.close()
        self._reads.close()
        self.tier.close()

    def _read_record(self, header: Header, into: list[memoryview]) -> Header | AbandonedRead | None:
        """Read and decode a record, on a worker thread. Return its header, or None if it is gone."""
        if not self.is_local and self.is_unavailable:  # or each load in the queue would wait for its own timeout
            return None
        try:
            if not header.encoded_bytes:  # it has no codec
                return self.tier.read(header, into)
            encoded = np.empty(header.encoded_bytes, np.uint8).data
            full_header = self.tier.read(header, [encoded])
        except AbandonedRead as error:
            return error.with_traceback(None)
        if full_header is not None:
            codecs.decode(header, encoded, into)
        return full_header

    async def _check_health_forever(self) -> None:
        def check() -> bool:
            self.tier.check()
            return True

        while True:
            was_failing = self.is_down or self._reads.last_error
            if await self._queries.run(check):
                self._queries.record_success()
                self._reads.record_success()
                if was_failing:
                    self.on_recovery()
            # A tier that is down is checked again sooner.
            for _ in range(round(CHECK_SECONDS / RETRY_SECONDS)):
                await asyncio.sleep(RETRY_SECONDS)
                if self.is_down:
                    break


class FairTurns:
    """A semaphore that goes round the waiting tenants, so that each gets an equal share however many reads it has."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._num_free = count
        self._waiting: OrderedDict[str, deque[asyncio.Future[None]]] = OrderedDict()  # the next tenant first

    async def acquire(self, tenant: str) -> None:
        """Wait for a turn. `release` must follow."""
        if self._num_free:
            self._num_free -= 1
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # it had just been given
                self.release()
            raise

    def release(self) -> None:
        """Give a turn to the next tenant that waits for one."""
        while self._waiting:
            tenant, turns = self._waiting.popitem(last=False)
            turn = turns.popleft()
            if turns:
                self._waiting[tenant] = turns
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._num_free += 1


def max_useful_wait(num_entries: int, prefill: PrefillSpeed) -> float:
    """Return the seconds after which the engine would have computed these entries itself."""
    return MARGIN_FACTOR * num_entries * prefill.seconds + 2 * MARGIN_SECONDS


class _LoadTotals(NamedTuple):
    """Decaying sums over one model's loads."""

    tokens: float
    seconds: float
    updated_at: float


class LoadSpeed:
    """How fast a tier has been loading lately, and so whether an engine would compute the same KV sooner.

    It is measured in tokens of entries, for each model, so that codecs and layouts need no arithmetic.
    """

    def __init__(self) -> None:
        self.was_too_slow = False  # at the last lookup that found something on the tier
        self._totals: FIFOCache[str, _LoadTotals] = FIFOCache(MAX_MEASURED_MODELS)
        self._running_loads = 0
        self._busy_since = 0.0
        self._measured_at = 0.0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Time one load. Loads that overlap share their time."""
        if not self._running_loads:
            self._busy_since = time.monotonic()
        self._running_loads += 1
        try:
            yield
        finally:
            self._running_loads -= 1

    def record_load(self, model: str, tokens: int) -> None:
        """Count an entry that has been loaded. Call this inside `measuring`."""
        now = time.monotonic()
        old = self._totals.get(model) or _LoadTotals(tokens=0, seconds=0, updated_at=now)
        weight = 0.5 ** ((now - old.updated_at) / HALF_LIFE_SECONDS)
        self._totals[model] = _LoadTotals(
            tokens=weight * old.tokens + tokens,
            seconds=weight * old.seconds + now - self._busy_since,
            updated_at=now,
        )
        self._busy_since = now
        self._measured_at = now

    def is_too_slow(self, num_entries: int, prefill: PrefillSpeed) -> bool:
        """Return whether prefill clearly beats loading these entries, and remember that in `was_too_slow`."""
        if not num_entries:
            return False
        totals = self._totals.get(prefill.model)
        load_seconds = 0.0
        if totals and totals.tokens:
            load_seconds = num_entries * prefill.tokens * totals.seconds / totals.tokens
        self.was_too_slow = load_seconds > MARGIN_FACTOR * num_entries * prefill.seconds + MARGIN_SECONDS
        return self.was_too_slow

    def should_measure_again(self) -> bool:
        """Return True, at most once in `PROBE_SECONDS`, if the tier is idle and its last measurement is old."""
        now = time.monotonic()
        if self._running_loads or now <= self._measured_at + PROBE_SECONDS:
            return False
        self._measured_at = now
        return True
