"""Reads from one lower tier into the arena.

Invariant: a load holds its entry until its thread is done, however long after the request gave up. So a late
read writes only into space that is still its own, and an entry becomes visible only once it is verified.

How fast a tier has been loading of late, and so whether an engine would compute the same KV sooner.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kvloom.core import host, threads
from kvloom.core.protocol import DISK, PrefillSpeed
from kvloom.core.record import BadRecord, Header
from kvloom.store import codecs
from kvloom.store.breaker import RETRY_SECONDS, Guard
from kvloom.store.index import Entry, Index
from kvloom.store.tiers.base import Tier

T = TypeVar("T")
POLL_SECONDS = 0.1  # between checks, while a request waits, that the tier has not stalled
OPENING_SECONDS = 3.0  # after the start, for which a request waits for a tier that is not open
CHECK_SECONDS = 2.0  # between the round trips that show a remote tier's health


class Reader:
    """A remote tier that has failed is left alone until a check finds it back, so no request has to find out."""

    def __init__(
        self, tier: Tier, index: Index, views: Callable[[Entry], list[memoryview]], counters: Counter[str], bit: int
    ) -> None:
        self.tier = tier
        self.local, self.speed = tier.kind == DISK, Speed()
        self.on_recovery: Callable[[], object] = lambda: None
        self.opened = asyncio.Event()  # it is not, while the tier may hold what was cleared in this daemon's absence
        self.opened.set()
        self._opens_by = time.monotonic() + OPENING_SECONDS
        self.bit, self._index, self._views, self._counters = bit, index, views, counters
        # Lookups have threads of their own, so they never queue behind a long load.
        self._probes = Guard(f"{tier.name}_probe", 2 if self.local else 16, counters)
        self._reads = Guard(f"{tier.name}_read", min(max(host.cores(), 2), 8), counters)
        self._checks = None if self.local else threads.critical_task(self._check())

    @property
    def trouble(self) -> str | None:
        return self._probes.trouble or self._reads.trouble or self.tier.trouble

    @property
    def resting(self) -> bool:
        """It has just failed, or hangs."""
        return self.down or not (self._probes.available and self._reads.available)

    @property
    def down(self) -> bool:
        return not self.local and self._probes.trouble is not None

    async def contains(self, keys: Sequence[bytes], deadline: float) -> list[bool]:
        found = await self.ask([partial(self.tier.contains, keys)], deadline)
        return found[0] or [False] * len(keys)

    async def describe(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header]:
        return {key: header for key, header in (await self.examine(keys, deadline)).items() if header}

    async def examine(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header | None]:
        """None where there is no good record. A key is left out if the tier failed, or was late."""
        batches = [[key] for key in keys] if self.local else [keys]
        answers = await self.ask([partial(self.tier.describe_all, batch) for batch in batches], deadline)
        found: dict[bytes, Header | None] = {}
        for batch, answer in zip(batches, answers, strict=True):
            for key, one in zip(batch, answer or (), strict=False):
                if isinstance(one, BadRecord):
                    self._probes.count(one)
                found[key] = one if isinstance(one, Header) else None
        return found

    async def load(self, entry: Entry) -> bool:
        """Fill and publish an entry from `Index.allocate`. The caller holds it until this returns."""
        with self.speed.busy():
            if not (header := await self._reads.run(partial(self._read, entry.header, self._views(entry)))):
                return False
            self.speed.loaded(header.model, header.tokens)
        self._reads.succeeded()
        self._counters[f"{self.tier.name}_reads"] += 1
        self._counters[f"{self.tier.name}_read_bytes"] += header.record_bytes
        if entry.cleared or header.expired:
            return False
        if header.text:
            entry.header = header
        entry.backed = self.bit
        self._index.publish(entry)
        return True

    async def wait(self, tasks: Collection[asyncio.Task[Any]], deadline: float) -> None:
        """Until the tasks are done, the deadline has passed, or the tier has stalled."""
        while tasks := [task for task in tasks if not task.done()]:
            left = deadline - time.monotonic()
            if left <= 0 or self._probes.stalled or self._reads.stalled:
                self._counters[f"{self.tier.name}_timeouts"] += 1
                return
            await asyncio.wait(tasks, timeout=min(left, POLL_SECONDS))

    async def ask(self, calls: Sequence[Callable[[], T]], deadline: float) -> list[T | None]:
        """None for each that failed or is late."""
        if not self.opened.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.opened.wait(), min(deadline, self._opens_by) - time.monotonic())
        if self.resting or not self.opened.is_set():
            self._counters[f"{self.tier.name}_skips"] += 1
            return [None] * len(calls)
        tasks = [asyncio.create_task(self._probes.run(call)) for call in calls]
        await self.wait(tasks, deadline)
        # Cancelling takes a call that has not started out of the queue.
        results = [None if task.cancel() else task.result() for task in tasks]
        if any(result is not None for result in results):
            self._probes.succeeded()
        return results

    def close(self) -> None:
        if self._checks:
            self._checks.cancel()
        self._probes.close()
        self._reads.close()
        self.tier.close()

    def _read(self, header: Header, into: list[memoryview]) -> Header | None:
        if not self.local and self.resting:  # or each load in the queue would wait for its own timeout
            return None
        stored = [np.empty(header.stored, np.uint8).data] if header.stored else into
        if not (answer := self.tier.read(header, stored)):
            return None
        if header.stored:
            codecs.decode(header, stored[0], into)
        return answer if isinstance(answer, Header) else header

    def _answers(self) -> bool:
        self.tier.check()
        return True

    async def _check(self) -> None:
        while True:
            was_down = self.down or self._reads.trouble
            if await self._probes.run(self._answers):
                self._probes.succeeded()
                self._reads.succeeded()
                if was_down:
                    self.on_recovery()
            for _ in range(round(CHECK_SECONDS / RETRY_SECONDS)):
                await asyncio.sleep(RETRY_SECONDS)
                if self.down:
                    break


HALF_LIFE_SECONDS = 2.0  # of a measurement, once a newer one has come
PROBE_SECONDS = 5.0  # between the loads that measure a tier which is being passed over
MARGIN, MARGIN_SECONDS = 1.25, 0.25  # a close call goes to the load, which leaves the engine free for other work
MAX_MODELS = 64


def patience(entries: int, pace: PrefillSpeed) -> float:
    """Seconds after which it no longer matters whether a tier has these."""
    return MARGIN * entries * pace.seconds + 2 * MARGIN_SECONDS


class Speed:
    """In tokens of entries, for each model, so that codecs and layouts need no arithmetic."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, float, float]] = {}  # tokens, seconds, and when those were added to
        self.passed_over = False  # at the last lookup that found something here
        self._loads = 0
        self._busy_since = self._probed = 0.0

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around each load. Loads that overlap share their time."""
        if not self._loads:
            self._busy_since = time.monotonic()
        self._loads += 1
        try:
            yield
        finally:
            self._loads -= 1

    def loaded(self, model: str, tokens: int) -> None:
        now = time.monotonic()
        old_tokens, old_seconds, then = self._totals.pop(model, (0, 0, now))
        weight = 0.5 ** ((now - then) / HALF_LIFE_SECONDS)
        self._totals[model] = weight * old_tokens + tokens, weight * old_seconds + now - self._busy_since, now
        self._busy_since = self._probed = now
        if len(self._totals) > MAX_MODELS:
            del self._totals[next(iter(self._totals))]

    def loses(self, entries: int, pace: PrefillSpeed) -> bool:
        tokens, seconds, _ = self._totals.get(pace.model, (0, 0, 0))
        loading = entries * pace.tokens * seconds / tokens if tokens else 0
        if entries:
            self.passed_over = loading > MARGIN * entries * pace.seconds + MARGIN_SECONDS
        return bool(entries) and self.passed_over

    def take_probe(self) -> bool:
        """Whether it is time to measure again."""
        if due := not self._loads and time.monotonic() > self._probed + PROBE_SECONDS:
            self._probed = time.monotonic()
        return due
