"""Shares the daemon's event loop, so that a burst of long requests does not keep short ones waiting."""

import asyncio
import time

TURN_SECONDS = 0.005  # of paced work in one turn of the loop
SHORT_KEYS = 64  # a request with no more keys is never made to wait


class Pacer:
    """Lets long work take turns. Between two turns, the loop reads its sockets and answers short requests."""

    def __init__(self) -> None:
        self._turn_ends_at: float | None = None
        self._queue = asyncio.Lock()

    @property
    def is_turn_over(self) -> bool:
        """Whether this turn of the loop has had its share of long work. The turn's first call starts its clock."""
        now = time.monotonic()
        if self._turn_ends_at is None:
            self._turn_ends_at = now + TURN_SECONDS
            asyncio.get_running_loop().call_soon(self._reset)
        return now > self._turn_ends_at

    async def pause(self, num_keys: int | None = None) -> None:
        """Wait for a later turn, in order of arrival, if this one is over. Work on few keys need not."""
        if num_keys is not None and num_keys <= SHORT_KEYS:
            return
        if self.is_turn_over:
            async with self._queue:
                await asyncio.sleep(0)

    def _reset(self) -> None:
        self._turn_ends_at = None
