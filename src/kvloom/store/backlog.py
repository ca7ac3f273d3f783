"""What a lower tier's writer has put off: the uses of records that it has yet to pass on, and its late writes."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Container, Sequence

MAX_KEYS = 1 << 17  # further uses are forgotten
BATCH_KEYS = 1024  # in one call of the tier
FEW_KEYS = 64  # are always worth passing on
KEYS_PER_WRITE = 4  # each written record pays for so many more

LATE_BATCH_KEYS = 64  # of the late writes, which are done between two jobs
FIRST_RETRY_SECONDS = 1.0  # after a failed write; it doubles while the tier keeps failing
MAX_RETRY_SECONDS = 30.0
MAX_FAILURES = 3  # of one entry's write, on a tier that takes others


class Touches:
    """The keys that have been used since the tier was last told.

    Each step of a long prefill uses its whole chain. To pass every use on would cost hundreds of calls for each record.
    """

    def __init__(self, max_delay_seconds: float) -> None:
        self._max_delay_seconds = max_delay_seconds
        self.num_writes = 0  # since then; the writer counts them
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # the least recently used first
        self._first_at = 0.0

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def are_due(self) -> bool:
        """Whether there are keys that are cheap enough, or old enough, to pass on."""
        if not self._keys:
            return False
        is_paid_for = len(self._keys) <= FEW_KEYS + KEYS_PER_WRITE * self.num_writes
        return is_paid_for or time.monotonic() > self._first_at + self._max_delay_seconds

    def add(self, chain: Sequence[bytes]) -> None:
        """Note a use of a chain. Its head counts as the latest, so that its tail is evicted first."""
        keys = self._keys
        if not keys:
            self._first_at = time.monotonic()
        if len(keys) < MAX_KEYS:
            for key in reversed(chain):
                keys[key] = None
                keys.move_to_end(key)

    def take_batch(self) -> list[bytes]:
        """Remove the least recently used keys, and return them in the order that `Tier.touch` takes."""
        batch = list(itertools.islice(self._keys, BATCH_KEYS))
        for key in batch:
            del self._keys[key]
        self.num_writes = 0
        self._first_at = time.monotonic()
        return batch[::-1]


class LateWrites:
    """The writes that have failed or been skipped, oldest first. All of their entries are in RAM."""

    def __init__(self) -> None:
        self.failed: dict[bytes, int] = {}  # with how often each has failed on a working tier
        self.skipped: dict[bytes, None] = {}
        self._retry_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS

    def __contains__(self, key: object) -> bool:
        return key in self.failed or key in self.skipped

    def __len__(self) -> int:
        return len(self.failed) + len(self.skipped)

    def includes_any(self, chain: Sequence[bytes]) -> bool:
        """Return whether any of a chain's writes is among them."""
        return any(keys and not keys.keys().isdisjoint(chain) for keys in (self.failed, self.skipped))

    def add_failed(self, key: bytes, *, is_own_failure: bool) -> bool:
        """Plan to try a write again after a pause. Return False if it has failed so often that it must be the cause."""
        if time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
        num_failures = self.failed.get(key, 0) + is_own_failure
        if num_failures >= MAX_FAILURES:
            return False
        self.skipped.pop(key, None)
        self.failed[key] = num_failures
        return True

    def move_to_end(self, key: bytes) -> None:
        """Have a failed write tried after the others, as its next failure would stop them again."""
        if key in self.failed:
            self.failed[key] = self.failed.pop(key)

    def note_success(self) -> None:
        """Note that the tier has taken a write, so that a long pause ends soon."""
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._retry_at = min(self._retry_at, time.monotonic() + FIRST_RETRY_SECONDS)

    def discard(self, key: bytes) -> None:
        """Forget a write, if it is among them."""
        self.failed.pop(key, None)
        self.skipped.pop(key, None)

    def due_batch(self, running: Container[bytes], *, is_idle: bool) -> list[bytes]:
        """Return some failed writes if it is time to try again, and some skipped ones if the writer is idle."""
        if time.monotonic() < self._retry_at:
            return []
        keys = itertools.chain(self.failed, self.skipped if is_idle else ())
        return list(itertools.islice((key for key in keys if key not in running), LATE_BATCH_KEYS))
