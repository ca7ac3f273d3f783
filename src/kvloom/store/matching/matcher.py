"""Keeps the text index in step with what the store holds, behind the stores that change it.

Invariant: whoever changes a key's presence says so afterwards, and a key is judged by its presence at that later time.
So whichever way an eviction and a registration race, the last word is the true one.

It costs nothing until a client stores or asks for text.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from kvloom.core import protocol
from kvloom.core.record import Header
from kvloom.core.threads import ThreadPool
from kvloom.store.breaker import RETRY_SECONDS
from kvloom.store.index import Index
from kvloom.store.matching import SHORTEST
from kvloom.store.reader import TierReader
from kvloom.store.tiers.base import LocalTier

if TYPE_CHECKING:
    from kvloom.store.matching.index import TextIndex

log = logging.getLogger("kvloom")
T = TypeVar("T")

BATCH = 128  # keys; a query waits behind at most one batch
START_SECONDS = 2.0  # for this long after the start, a query waits for the records on disk to be read
READ_SECONDS = 5.0
LONGEST_PAUSE = 60.0  # seconds between tries to read records that the disk failed to give


class Matcher:
    def __init__(
        self, index: Index, disk: LocalTier | None, readers: Sequence[TierReader], counters: Counter[str]
    ) -> None:
        """`readers` has the reader of `disk`, if there is one."""
        self._index = index
        self._disk = disk
        self._readers = readers
        self._counters = counters
        self.is_started = False  # until then, `tick` and `flush` have nothing to do
        self.progress = 0
        self.last_error: str | None = None  # it could not start
        self.on_text: Callable[[Header], object] = lambda _: None  # on its thread, for each chunk that it registers
        self._thread = ThreadPool("matcher", 1).start()
        self._texts: TextIndex | None = None
        self._started = 0.0
        # Tiers add to these two from their threads. A change keeps the header, as RAM may lose it before its turn.
        self._changed: deque[tuple[bytes, Header | None]] = deque()
        self._arrived: deque[bytes] = deque()
        self._unread: set[bytes] = set()
        self._retry_at, self._pause = 0.0, RETRY_SECONDS
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._size = {"matcher_chunks": 0, "matcher_bytes": 0}

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            self._started = time.monotonic()
            self._index.watchers.append(self._note_memory)
            self._changed.extend((key, entry.header) for key, entry in self._index.entries.items() if entry.header.text)
            if self._disk:
                self._disk.watch(self._note_disk)

    def tick(self) -> None:
        if self._unread and time.monotonic() >= self._retry_at:
            self._arrived.extend(self._unread)
            self._unread.clear()
            self._retry_at, self._pause = time.monotonic() + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        for keys, work in ((self._changed, self._follow), (self._arrived, self._restore)):
            if keys and ((task := self._tasks.get(work.__name__)) is None or task.done()):
                self._tasks[work.__name__] = asyncio.create_task(work())

    async def flush(self, deadline: float) -> bool:
        """Wait until the index shows what was committed before now."""
        for _ in range(0, len(self._changed) + 1, BATCH):
            if await self._on_thread(self._next_batch(), deadline) is None:
                return time.monotonic() < deadline  # a failure is counted, and waiting will not mend it
        return True

    async def match(
        self, request: protocol.Match, scanned: Callable[[float], Awaitable[object]]
    ) -> list[protocol.MatchedSegment]:
        self.start()
        deadline = time.monotonic() + request.wait
        if (patience := min(deadline, self._started + START_SECONDS)) > time.monotonic():
            await scanned(patience)
            self.tick()
            if restoring := self._tasks.get("_restore"):
                await asyncio.wait([restoring], timeout=max(patience - time.monotonic(), 0))
        changes = self._next_batch()

        def ask(texts: "TextIndex") -> list[protocol.MatchedSegment]:
            changes(texts)
            return texts.match(request.scopes, request.text, request.gaps) if time.monotonic() < deadline else []

        return await self._on_thread(ask, deadline) or []

    def stats(self) -> dict[str, int]:
        return self._size

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._thread.shutdown()
        self._texts = None

    def _note_memory(self, key: bytes) -> None:
        self._changed.append((key, entry.header if (entry := self._index.entries.get(key)) else None))

    def _note_disk(self, key: bytes, held: bool) -> None:
        if held:
            self._arrived.append(key)
        else:
            self._changed.append((key, None))

    async def _follow(self) -> None:
        while self._changed:
            await self._on_thread(self._next_batch())

    def _next_batch(self) -> Callable[["TextIndex"], bool]:
        """It must be given to the thread before anything else runs on the loop."""
        added, gone = [], []
        for _ in range(min(BATCH, len(self._changed))):
            key, header = self._changed.popleft()
            if not self._held(key):
                gone.append(key)
            elif header:
                added.append(header)
        return partial(self._apply, added, gone)

    async def _restore(self) -> None:
        while self._arrived:
            keys = [self._arrived.popleft() for _ in range(min(BATCH, len(self._arrived)))]
            for reader in self._readers:
                if wanted := [key for key in keys if key not in self._index.entries and self._held(key)]:
                    await self._read(reader, wanted)
            await asyncio.sleep(0)

    async def _read(self, reader: TierReader, keys: list[bytes]) -> None:
        while reader.is_unavailable:
            await asyncio.sleep(RETRY_SECONDS)
        answers = await reader.query_headers(keys, time.monotonic() + READ_SECONDS)
        self._unread.update(key for key in keys if key not in answers)
        added = [header for key, header in answers.items() if header and self._held(key)]
        await self._on_thread(partial(self._apply, added, ()))

    def _held(self, key: bytes) -> bool:
        return key in self._index.entries or bool(self._disk and self._disk.is_indexed(key))

    async def _on_thread(self, work: Callable[["TextIndex"], T], deadline: float | None = None) -> T | None:
        """None if it failed or is late. Late work still runs."""
        done = asyncio.wrap_future(self._thread.submit(self._run, work))
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(done), deadline and max(deadline - time.monotonic(), 0))
        self._counters["matcher_timeouts"] += 1
        return None

    def _run(self, work: Callable[["TextIndex"], T]) -> T | None:
        try:
            if self._texts is None:
                from kvloom.store.matching.index import TextIndex  # numba is slow to import

                self._texts, self.last_error = TextIndex(), None
            result = work(texts := self._texts)
            self._size = {"matcher_chunks": len(texts), "matcher_bytes": texts.nbytes}
            self.progress += 1
            return result
        except Exception as error:  # such as no memory. It costs matches, and never a store.
            if not self.last_error:
                log.exception("the matcher failed")
            if self._texts is None:  # an import that failed half-way may never succeed in this process
                self.last_error = (
                    self.last_error or f"it did not start ({error!r}), so nothing blends; restart the daemon"
                )
            self._counters["matcher_errors"] += 1
            return None

    def _apply(self, added: Sequence[Header], gone: Sequence[bytes], texts: "TextIndex") -> bool:
        for key in gone:
            texts.remove(key)
        for header in added:
            if header.text:
                texts.add(header)
                self.on_text(header)
        return True


def gaps_left(gaps: Sequence[protocol.Gap], pieces: Sequence[protocol.MatchedSegment]) -> list[protocol.Gap]:
    """What sorted pieces leave of the gaps. Only a gap that starts where it did can still go on from its parent."""
    left, rest = [], deque(pieces)
    for gap in gaps:
        start = gap.start
        while start < gap.end:
            piece = rest.popleft() if rest and rest[0].start < gap.end else None
            if (end := piece.start if piece else gap.end) - start >= SHORTEST:
                left.append(protocol.Gap(start, end, gap.base, gap.parent if start == gap.start else b""))
            start = piece.end if piece else gap.end
    return left
