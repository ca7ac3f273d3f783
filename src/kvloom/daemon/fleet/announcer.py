"""Keeps the directory in step with what this node holds, on a thread of its own.

Invariant: a key is judged by its presence after the change that named it, so the last word on it is the true one.
"""

import contextlib
import itertools
import logging
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future

from kvloom.daemon.fleet.directory import HINT_SECONDS, FleetDirectory, FleetNode, Hint, anchor_set, entry_set
from kvloom.store.miss_history import MissHistory

log = logging.getLogger("kvloom")

ANCHOR_BYTES = 8
BATCH = 256  # keys
BEATS = 5  # in a node's lifetime
GATHER_SECONDS = 0.02
RETRY_SECONDS = 0.5
MAX_WITHDRAWALS = 1 << 18  # that wait for the directory; older ones are left to expire
SAMPLES = 4  # hints that each beat looks for, to notice a cluster that has lost one shard


class Announcer:
    def __init__(
        self,
        directory: FleetDirectory,
        describe: Callable[[], FleetNode],
        holds: Callable[[bytes], object],
        counters: Counter[str],
        history: MissHistory,
    ) -> None:
        self._history = history
        self.last_error: str | None = None
        self.kinds: list[FleetNode] = []
        self._directory, self._describe, self._holds, self._counters = directory, describe, holds, counters
        self._id = describe().id
        self._news: deque[tuple[bytes, bytes | None] | Future[None]] = deque()
        self._held: dict[bytes, bytes] = {}  # each key's anchors
        self._to_add: dict[bytes, None] = {}
        self._to_refill: list[bytes] = []
        self._to_withdraw: deque[tuple[bytes, bytes]] = deque(maxlen=MAX_WITHDRAWALS)
        self._samples: deque[bytes] = deque(maxlen=64)
        self._next_beat = self._next_refill = self._refilled = 0.0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvloom-announcer", daemon=True)

    def __len__(self) -> int:
        return len(self._held)

    def start(self) -> None:
        self._thread.start()

    def announce(self, key: bytes, anchors: bytes | None = None) -> None:
        """From any thread, after the key came or went."""
        self._news.append((key, anchors))

    def heartbeat_soon(self) -> None:
        self._next_beat = 0.0

    def flush(self) -> Future[None]:
        """It is done when all that was noted before has been told, or has failed to be."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        if self.last_error:
            done.set_result(None)
        else:
            self._news.append(done)
        return done

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1)

    def _run(self) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            waiting = self._take_news()
            try:
                self._tell()
                if self.last_error:
                    log.info("the fleet's directory works again")
                self.last_error, pause = None, 0 if self._to_refill else GATHER_SECONDS
            except (OSError, MemoryError) as error:
                cause = str(error).rpartition("caused error: ")[2] or repr(error)  # before that stands a binary key
                if not self.last_error:
                    log.warning("cannot announce to the fleet's directory, and will retry: %s", cause)
                self._counters["fleet_errors"] += 1
                self.last_error, pause, self._next_beat = f"{self._directory.url}: {cause}", RETRY_SECONDS, 0
            for done in waiting:
                done.set_result(None)
        with contextlib.suppress(OSError):
            self._directory.leave(self._id)
        self._directory.close()

    def _take_news(self) -> list[Future[None]]:
        waiting = []
        for news in [self._news.popleft() for _ in range(len(self._news))]:
            if isinstance(news, Future):
                waiting.append(news)
                continue
            key, anchors = news
            if not self._holds(key):
                self._to_add.pop(key, None)
                if key in self._held:
                    self._to_withdraw.append((key, self._held.pop(key)))
            elif key not in self._held or (anchors and not self._held[key]):
                self._held[key], self._to_add[key] = anchors or b"", None
        return waiting

    def _tell(self) -> None:
        """All that is new, and one batch of a refill. Withdrawals go first, as a key may have come back."""
        self._beat_if_due()
        while gone := list(itertools.islice(self._to_withdraw, BATCH)):
            self._directory.change([hint for pair in gone for hint in self._hints(*pair)], ())
            deleted = [pair for pair in gone if self._history.removal_reason(pair[0]) in ("cleared", "expired")]
            if deleted:  # asking removes the hints of dead nodes, such as this one before a restart
                self._directory.find_holders([name for pair in deleted for name, _ in self._hints(*pair)])
            for _ in gone:
                self._to_withdraw.popleft()
            self._beat_if_due()
        while keys := list(itertools.islice(self._to_add, BATCH)):
            self._add(keys)
            for key in keys:
                del self._to_add[key]
            self._beat_if_due()
        if self._to_refill:
            self._add([key for key in self._to_refill[-BATCH:] if key in self._held])
            del self._to_refill[-BATCH:]

    def _add(self, keys: list[bytes]) -> None:
        self._directory.change((), [hint for key in keys for hint in self._hints(key, self._held[key])])
        self._samples.extend(random.sample(keys, min(len(keys), 16)))
        self._counters["fleet_announced"] += len(keys)

    def _beat_if_due(self) -> None:
        if (now := time.monotonic()) < self._next_beat:
            return
        self._next_beat = now + self._directory.ttl / BEATS
        told = [key for key in self._samples if key in self._held and key not in self._to_add]
        hints = [(entry_set(key), self._id) for key in random.sample(told, min(len(told), SAMPLES))]
        listed, whole = self._directory.heartbeat(self._describe(), hints)
        # A directory that is short of memory evicts hints all the time, so it gets a pause between refills.
        leaks = not whole and not self._to_refill and now > self._refilled + self._directory.ttl
        if not listed or leaks or now > self._next_refill:
            self._counters["fleet_refills"] += bool(self._refilled)
            self._to_refill = [key for key in self._held if key not in self._to_add]
            self._refilled, self._next_refill = now, now + HINT_SECONDS / 3
        self.kinds = self._directory.one_node_per_format()

    def _hints(self, key: bytes, anchors: bytes) -> list[Hint]:
        # An anchor's member names the chunk too, as other chunks of this node may have the same anchor.
        each = (anchors[at : at + ANCHOR_BYTES] for at in range(0, len(anchors), ANCHOR_BYTES))
        return [(entry_set(key), self._id), *((anchor_set(anchor), self._id + key[:4]) for anchor in each)]
