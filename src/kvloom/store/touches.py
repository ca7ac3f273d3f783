"""Collects the uses of a lower tier's records, and passes them on at a cost in proportion to the work that is done.

Each step of a long prefill uses its whole chain. To pass every use on would cost hundreds of calls for each new record.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence

MAX_KEYS = 1 << 17  # further uses are forgotten
BATCH_KEYS = 1024  # in one call of the tier
FEW_KEYS = 64  # are always worth passing on
KEYS_PER_WRITE = 4  # each written record pays for so many more
MAX_DELAY_SECONDS = 10.0


class Touches:
    """The keys that have been used since the tier was last told."""

    def __init__(self) -> None:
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
        return is_paid_for or time.monotonic() > self._first_at + MAX_DELAY_SECONDS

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
