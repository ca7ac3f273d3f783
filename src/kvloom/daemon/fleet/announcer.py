"""Keeps the directory's hints in step with what this node contains, and sends its heartbeats, on a thread of its own.

The store only says which keys have changed. The announcer then looks whether the node contains each, and adds or
withdraws its hints. When the directory may have lost hints, it announces every key again: a refill.

A disk has a million records. So a key is remembered only by the name of its set in the directory, in a packed set.

Invariant: a key is looked at after each change to it, so its last announcement is true, in whatever order the threads
reported the changes.
"""

import contextlib
import logging
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import msgspec

from kvloom.core.containers import PackedQueue, PackedSet, ShardedDict
from kvloom.daemon.fleet.directory import (
    HINT_TTL_SECONDS,
    FleetDirectory,
    FleetNode,
    Hint,
    anchor_set_name,
    entry_set_name,
    key_start_in,
)
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.tier import batches

log = logging.getLogger("kvloom")

ANCHOR_BYTES = 8
CHUNK_TAG_BYTES = 4  # of a chunk's key, in the hint of an anchor
BATCH_KEYS = 256  # in one round trip
HEARTBEATS_PER_TTL = 5
GATHER_SECONDS = 0.02  # between updates, so that changes go in batches
RETRY_SECONDS = 0.5
CLOSE_SECONDS = 1.0  # the longest wait for the thread to unlist the node
REFILL_SECONDS = HINT_TTL_SECONDS / 3  # between the refills that keep hints from expiring
MAX_WITHDRAWALS = 1 << 18  # that wait for a failing directory; older ones are left to expire
# Each heartbeat looks for the hints of a few recent keys, to notice a cluster that has lost one shard.
MAX_SAMPLE_KEYS = 64
SAMPLES_KEPT_PER_BATCH = 16
SAMPLES_CHECKED_PER_HEARTBEAT = 4

_KeyAndAnchors = tuple[bytes, bytes]  # the anchors of the key's chunk are joined, and may be none


class Announcer:
    """One node's writer of the directory. Any thread may call its public methods."""

    def __init__(
        self,
        directory: FleetDirectory,
        describe_node: Callable[[], FleetNode],
        contains: Callable[[bytes], object],
        counters: Counter[str],
        history: MissHistory,
    ) -> None:
        """`contains` says whether the node has a key now, and `history` says why one has left."""
        self.last_error: str | None = None
        self.node_per_format: list[FleetNode] = []  # in the whole fleet, as of the last heartbeat
        self._directory = directory
        self._describe_node = describe_node
        self._contains = contains
        self._counters = counters
        self._history = history
        self._node_id = describe_node().id
        self._inbox = PackedQueue(list[_KeyAndAnchors], BATCH_KEYS)
        self._flushes: deque[Future[None]] = deque()
        self._next_heartbeat_at = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvloom-announcer", daemon=True)

        # Only the announcer's thread uses the rest.
        self._names = PackedSet()  # the `entry_set_name` of every key that the node contains
        self._anchors_by_name = ShardedDict[bytes, bytes]()  # for those that have any
        self._to_add = PackedSet()  # names
        self._to_withdraw = PackedQueue(list[_KeyAndAnchors], BATCH_KEYS)
        self._withdrawing: list[_KeyAndAnchors] = []  # the batch that has left that queue, until it is sent
        self._refill_batches: Iterator[list[bytes]] = iter(())
        self._to_refill: list[bytes] = []  # the next batch, which is empty unless a refill is under way
        self._sample_names: deque[bytes] = deque(maxlen=MAX_SAMPLE_KEYS)
        self._last_refill_at = 0.0
        self._next_refill_at = 0.0

    def start(self) -> None:
        """Start the thread, which lists the node at once."""
        self._thread.start()

    def announce(self, key: bytes, anchors: bytes = b"") -> None:
        """Report that a key has arrived or left, or report the joined anchors of its chunk."""
        self._inbox.append((key, anchors))

    def heartbeat_soon(self) -> None:
        """Bring the next heartbeat forward, as the node's description has changed."""
        self._next_heartbeat_at = 0.0

    def flush(self) -> Future[None]:
        """Return a future that is done once every earlier change has reached the directory, or has failed to."""
        flushed: Future[None] = Future()
        flushed.set_running_or_notify_cancel()  # so that no waiter can cancel it
        if self.last_error:
            flushed.set_result(None)
        else:
            self._flushes.append(flushed)
        return flushed

    def close(self) -> None:
        """Stop the thread, which unlists the node and closes the directory."""
        self._stopping.set()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            flushes = self._read_inbox()
            try:
                self._update_directory()
            except (OSError, MemoryError) as error:
                self._record_failure(error)
                pause = RETRY_SECONDS
            else:
                if self.last_error:
                    log.info("the fleet's directory works again")
                self.last_error = None
                pause = 0 if self._to_refill else GATHER_SECONDS
            for flushed in flushes:
                flushed.set_result(None)
        with contextlib.suppress(OSError):
            self._directory.remove_node(self._node_id)
        self._directory.close()

    def _record_failure(self, error: BaseException) -> None:
        # Before these words, redis-py quotes the failed command, which has a binary key.
        _, _, cause = str(error).rpartition("caused error: ")
        cause = cause or repr(error)
        if not self.last_error:
            log.warning("cannot announce to the fleet's directory, and will retry: %s", cause)
        self._counters["fleet_errors"] += 1
        self.last_error = f"{self._directory.url}: {cause}"
        while len(self._to_withdraw) > MAX_WITHDRAWALS:
            self._to_withdraw.take_batch()
        self.heartbeat_soon()  # it will show whether the directory has lost anything

    # From changes to queued hints

    def _read_inbox(self) -> list[Future[None]]:
        """Queue the hints of the changes that have been reported. Return the flushes that wait for them."""
        flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]  # first: their changes came before them
        num_unread = len(self._inbox)
        while num_unread > 0:
            changes = self._inbox.take_batch()
            num_unread -= len(changes)
            for key, anchors in changes:
                self._queue_change(key, anchors)
        return flushes

    def _queue_change(self, key: bytes, anchors: bytes) -> None:
        name = entry_set_name(key)
        is_known = name in self._names
        if not self._contains(key):
            if is_known:
                self._names.discard(name)
                self._to_add.discard(name)
                self._to_withdraw.append((key, self._anchors_by_name.pop(name, b"")))
        elif not is_known or (anchors and name not in self._anchors_by_name):
            self._names.add(name)
            self._to_add.add(name)
            if anchors:
                self._anchors_by_name[name] = anchors

    # From queued hints to the directory

    def _update_directory(self) -> None:
        """Send every queued change, and one batch of any refill. A batch is forgotten only once it is sent."""
        self._heartbeat_if_due()
        while self._withdrawing or self._to_withdraw:  # first, as a key may have come back since
            self._withdrawing = self._withdrawing or self._to_withdraw.take_batch()
            self._withdraw_hints(self._withdrawing)
            self._withdrawing = []
            self._heartbeat_if_due()
        for names in batches(self._to_add, BATCH_KEYS):
            self._add_hints(names)
            for name in names:
                self._to_add.discard(name)
            self._heartbeat_if_due()
        if self._to_refill:
            self._add_hints([name for name in self._to_refill if name in self._names])
            self._to_refill = next(self._refill_batches, [])

    def _withdraw_hints(self, batch: list[_KeyAndAnchors]) -> None:
        hints_by_key = [(key, self._hints_of(entry_set_name(key), anchors)) for key, anchors in batch]
        self._directory.remove_hints([hint for _, hints in hints_by_key for hint in hints])

        # What was cleared or has expired should leave no trace. Looking its sets up removes the hints of dead nodes,
        # such as those of this daemon before a restart.
        sets_to_purge = []
        for key, hints in hints_by_key:
            if self._history.removal_reason(key) in ("cleared", "expired"):
                sets_to_purge += [set_name for set_name, _ in hints]
        if sets_to_purge:
            self._directory.find_holders(sets_to_purge)

    def _add_hints(self, names: list[bytes]) -> None:
        hints = [hint for name in names for hint in self._hints_of(name, self._anchors_by_name.get(name, b""))]
        self._directory.add_hints(hints)
        self._sample_names.extend(_sample_up_to(names, SAMPLES_KEPT_PER_BATCH))
        self._counters["fleet_announced"] += len(names)

    def _hints_of(self, name: bytes, anchors: bytes) -> list[Hint]:
        """Return the hint in an entry's set, and one for each anchor of its chunk."""
        hints = [(name, self._node_id)]
        # The member names the chunk too, as other chunks of this node may have the same anchor.
        member = self._node_id + key_start_in(name)[:CHUNK_TAG_BYTES]
        for start in range(0, len(anchors), ANCHOR_BYTES):
            hints.append((anchor_set_name(anchors[start : start + ANCHOR_BYTES]), member))
        return hints

    # Heartbeats and refills

    def _heartbeat_if_due(self) -> None:
        """Keep the node listed, and start a refill if the directory has lost hints or they are getting old."""
        now = time.monotonic()
        if now < self._next_heartbeat_at:
            return
        node_ttl = self._directory.node_ttl
        self._next_heartbeat_at = now + node_ttl / HEARTBEATS_PER_TTL
        node = msgspec.structs.replace(self._describe_node(), entries=len(self._names))
        result = self._directory.heartbeat(node, self._choose_sample_hints())

        # A directory that is short of memory evicts hints all the time, so it gets a pause between refills.
        has_paused = not self._to_refill and now > self._last_refill_at + node_ttl
        if not result.had_node or (not result.had_all_hints and has_paused) or now > self._next_refill_at:
            self._start_refill(now)
        self.node_per_format = self._directory.one_node_per_format()

    def _choose_sample_hints(self) -> list[Hint]:
        """Return a few hints that the directory should have."""
        announced = [name for name in self._sample_names if name in self._names and name not in self._to_add]
        return [(name, self._node_id) for name in _sample_up_to(announced, SAMPLES_CHECKED_PER_HEARTBEAT)]

    def _start_refill(self, now: float) -> None:
        if self._last_refill_at:  # at the first heartbeat, nothing has been announced yet
            self._counters["fleet_refills"] += 1
            self._refill_batches = batches(self._names, BATCH_KEYS)
            self._to_refill = next(self._refill_batches, [])
        self._last_refill_at = now
        self._next_refill_at = now + REFILL_SECONDS


def _sample_up_to(names: list[bytes], count: int) -> list[bytes]:
    return random.sample(names, min(len(names), count))
