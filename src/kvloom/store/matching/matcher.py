"""Keeps the text index in step with what this machine stores, and answers queries from it.

The index lives on a thread of its own, and is updated asynchronously. Nothing runs until a client stores or asks for
token ids.

Invariant: RAM and the disk report a key after it has arrived or left, and the matcher checks whether the key is stored
only when it handles that report. So however an eviction and a store race, the last update of the index is right.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from kvloom.core.containers import PackedQueue
from kvloom.core.protocol import Gap, Match, MatchedSegment
from kvloom.core.record import Header
from kvloom.core.threads import ThreadPool
from kvloom.store.breaker import RETRY_SECONDS
from kvloom.store.index import Index
from kvloom.store.matching import MIN_MATCH_TOKENS
from kvloom.store.reader import TierReader
from kvloom.store.tiers.tier import LocalTier

if TYPE_CHECKING:
    from kvloom.store.matching.index import TextIndex

log = logging.getLogger("kvloom")
T = TypeVar("T")

BATCH_KEYS = 128  # in one update of the index; a query waits behind at most one such batch
STARTUP_SECONDS = 2.0  # for this long after the start, a query waits for the disk's records to be indexed
READ_SECONDS = 5.0  # for the disk to give one batch of headers
MAX_BACKOFF_SECONDS = 60.0  # between attempts to read the headers that the disk failed to give


class TextMatcher:
    """The event loop's side of the text index. A failure here costs matches, and never a store."""

    def __init__(
        self, index: Index, disk: LocalTier | None, readers: Sequence[TierReader], counters: Counter[str]
    ) -> None:
        """`readers` has the reader of `disk`, if there is one."""
        self.is_started = False  # until then, `tick` and `flush` have nothing to do
        self.progress = 0  # grows with each update or query
        self.last_error: str | None = None  # why the index could not be created
        self.on_text: Callable[[Header], object] = lambda _: None  # gets each new chunk, on the index's thread
        self._index = index
        self._disk = disk
        self._readers = readers
        self._counters = counters
        self._started_at = 0.0

        self._thread = ThreadPool("matcher", 1).start()
        self._text_index: TextIndex | None = None  # created on that thread, at its first use
        self._stats = {"matcher_chunks": 0, "matcher_bytes": 0}

        # Arrivals in RAM are queued as headers, as RAM may evict an entry to the disk before it is indexed.
        self._arrived_in_memory: deque[Header] = deque()
        # The disk appends to these two queues from its threads, and may report a million keys at once.
        self._departed = PackedQueue(list[bytes], BATCH_KEYS)  # from RAM or from the disk
        self._arrived_on_disk = PackedQueue(list[bytes], BATCH_KEYS)  # records whose token ids are still to be read
        self._disk_watched: asyncio.Future[None] | None = None  # done once the records so far are in that queue
        self._changes_task: asyncio.Task[None] | None = None
        self._disk_task: asyncio.Task[None] | None = None

        self._failed_reads = PackedQueue(list[bytes], BATCH_KEYS)
        self._num_reads_to_retry = 0  # of those, whose time has come
        self._retry_at = 0.0
        self._backoff_seconds = RETRY_SECONDS

    def start(self) -> None:
        """Queue all that is stored for indexing, and follow later changes. A second call does nothing."""
        if self.is_started:
            return
        self.is_started = True
        self._started_at = time.monotonic()
        self._index.watchers.append(self._on_memory_change)
        self._arrived_in_memory += (entry.header for entry in self._index.entries.values() if entry.header.token_bytes)
        if self._disk:
            # It starts by reporting every record, which is too much for the event loop.
            self._disk_watched = asyncio.wrap_future(self._thread.submit(self._disk.watch, self._on_disk_change))

    def tick(self) -> None:
        """Start a task for each queue that has work and no task."""
        if self._failed_reads and time.monotonic() >= self._retry_at:
            self._num_reads_to_retry = len(self._failed_reads)
            self._retry_at = time.monotonic() + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)
        if self._longest_backlog() and not _is_running(self._changes_task):
            self._changes_task = asyncio.create_task(self._apply_changes())
        if (self._arrived_on_disk or self._num_reads_to_retry) and not _is_running(self._disk_task):
            self._disk_task = asyncio.create_task(self._index_disk_records())

    async def match(
        self, request: Match, wait_for_first_scan: Callable[[float], Awaitable[object]]
    ) -> list[MatchedSegment]:
        """Return the segments of a prompt that this machine stores, or none if the index fails or is late."""
        self.start()
        deadline = time.monotonic() + request.wait
        startup_deadline = min(deadline, self._started_at + STARTUP_SECONDS)
        if startup_deadline > time.monotonic():
            await wait_for_first_scan(startup_deadline)
            await _wait_until(self._disk_watched, startup_deadline)
            self.tick()
            await _wait_until(self._disk_task, startup_deadline)

        update = self._take_changes()

        def update_and_match(text_index: "TextIndex") -> list[MatchedSegment]:
            update(text_index)
            if time.monotonic() >= deadline:
                return []
            return text_index.match(request.scopes, request.text, request.gaps)

        return await self._call_on_thread(update_and_match, deadline) or []

    async def flush(self, deadline: float) -> bool:
        """Wait until the index shows what was committed before now. Return False if that is late."""
        # Even with no changes there is one call, which waits behind a batch that the thread is working on.
        num_batches = self._longest_backlog() // BATCH_KEYS + 1
        for _ in range(num_batches):
            if await self._call_on_thread(self._take_changes(), deadline) is None:
                return time.monotonic() < deadline  # a failure is counted, and waiting will not mend it
        return True

    def stats(self) -> dict[str, int]:
        """Return the size of the index."""
        return self._stats

    def close(self) -> None:
        """Stop the tasks and the thread, and free the index."""
        for task in (self._changes_task, self._disk_task):
            if task:
                task.cancel()
        self._thread.shutdown()
        self._text_index = None

    def _on_memory_change(self, key: bytes) -> None:
        entry = self._index.entries.get(key)
        if entry is None:
            self._departed.append(key)
        elif entry.header.token_bytes:
            self._arrived_in_memory.append(entry.header)

    def _on_disk_change(self, key: bytes, has_arrived: bool) -> None:
        if has_arrived:
            self._arrived_on_disk.append(key)
        else:
            self._departed.append(key)

    def _longest_backlog(self) -> int:
        """Return the length of the longer of the queues that `_take_changes` takes from."""
        return max(len(self._arrived_in_memory), len(self._departed))

    def _is_stored(self, key: bytes) -> bool:
        return key in self._index.entries or bool(self._disk and self._disk.is_indexed(key))

    async def _apply_changes(self) -> None:
        """Apply the queued changes to the index, a batch at a time."""
        while self._longest_backlog():
            await self._call_on_thread(self._take_changes())

    def _take_changes(self) -> Callable[["TextIndex"], bool]:
        """Take a batch of changes from each queue, and return the call that applies it.

        Submit that call before any `await`, or a later batch could overtake it.
        """
        arrived = [self._arrived_in_memory.popleft() for _ in range(min(BATCH_KEYS, len(self._arrived_in_memory)))]
        added = [header for header in arrived if self._is_stored(header.key)]
        removed = [key for key in self._departed.take_batch() if not self._is_stored(key)]
        return partial(self._update_index, added=added, removed=removed)

    async def _index_disk_records(self) -> None:
        """Index the queued records that only the disk contains, by reading their token ids."""
        while batch := self._take_unread_keys():
            for reader in self._readers:
                disk_only = [key for key in batch if key not in self._index.entries and self._is_stored(key)]
                if disk_only:
                    await self._read_and_index(reader, disk_only)
            await asyncio.sleep(0)

    def _take_unread_keys(self) -> list[bytes]:
        """Take a batch of the records that have arrived, or else of those that are due for another attempt."""
        if self._arrived_on_disk or not self._num_reads_to_retry:
            return self._arrived_on_disk.take_batch()
        batch = self._failed_reads.take_batch()
        self._num_reads_to_retry = max(self._num_reads_to_retry - len(batch), 0)
        return batch

    async def _read_and_index(self, reader: TierReader, keys: list[bytes]) -> None:
        while reader.is_unavailable:
            await asyncio.sleep(RETRY_SECONDS)
        headers = await reader.query_headers(keys, time.monotonic() + READ_SECONDS)
        for key in set(keys) - headers.keys():
            self._failed_reads.append(key)
        added = [header for key, header in headers.items() if header and self._is_stored(key)]
        await self._call_on_thread(partial(self._update_index, added=added, removed=()))

    async def _call_on_thread(self, work: Callable[["TextIndex"], T], deadline: float | None = None) -> T | None:
        """Return the result of `work` on the index, or None if it failed or is late. Late work still runs."""
        result = asyncio.wrap_future(self._thread.submit(self._run_on_index, work))
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        try:
            return await asyncio.wait_for(asyncio.shield(result), timeout)
        except TimeoutError:
            self._counters["matcher_timeouts"] += 1
            return None

    # The remaining methods run on the index's thread.

    def _run_on_index(self, work: Callable[["TextIndex"], T]) -> T | None:
        """Return the result of `work` on the index, which is created if need be. Count a failure, and return None."""
        try:
            if self._text_index is None:
                from kvloom.store.matching.index import TextIndex  # numba is slow to import

                self._text_index = TextIndex()
                self.last_error = None
            text_index = self._text_index
            result = work(text_index)
            self._stats = {"matcher_chunks": len(text_index), "matcher_bytes": text_index.nbytes}
            self.progress += 1
            return result
        except Exception as error:  # such as no memory
            if not self.last_error:
                log.exception("the matcher failed")
                if self._text_index is None:  # an import that failed half-way may never succeed in this process
                    self.last_error = f"it did not start ({error!r}), so nothing blends; restart the daemon"
            self._counters["matcher_errors"] += 1
            return None

    def _update_index(self, text_index: "TextIndex", *, added: Sequence[Header], removed: Sequence[bytes]) -> bool:
        """Apply a batch of changes. Return True, which tells it from a call that failed."""
        for key in removed:
            text_index.remove(key)
        for header in added:
            if header.token_bytes:
                text_index.add(header)
                self.on_text(header)
        return True


def unmatched_gaps(gaps: Sequence[Gap], segments: Sequence[MatchedSegment]) -> list[Gap]:
    """Return the parts of `gaps` that the sorted `segments` leave unmatched, where they are long enough for a match."""
    remaining = []
    unseen_segments = deque(segments)
    for gap in gaps:
        start = gap.start
        while start < gap.end:
            if unseen_segments and unseen_segments[0].start < gap.end:
                segment = unseen_segments.popleft()
                end = segment.start
                next_start = segment.end
            else:
                end = gap.end
                next_start = gap.end
            if end - start >= MIN_MATCH_TOKENS:
                parent = gap.parent if start == gap.start else b""  # only the gap's own start goes on from its parent
                remaining.append(Gap(start, end, gap.base, parent))
            start = next_start
    return remaining


async def _wait_until(work: asyncio.Future[None] | None, deadline: float) -> None:
    """Wait for any work to be done, or for the deadline."""
    if work:
        await asyncio.wait([work], timeout=max(deadline - time.monotonic(), 0))


def _is_running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()
