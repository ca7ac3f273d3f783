"""Which keys are past their time."""

import heapq
import time


def outlasts(expires: int, other: int) -> bool:
    """Whether one expiry is later than another. 0 is never."""
    return bool(other) and (not expires or expires > other)


class Expiries:
    def __init__(self) -> None:
        self._times: dict[bytes, int] = {}
        self._heap: list[tuple[int, bytes]] = []  # it also has keys that have left or changed since

    def __len__(self) -> int:
        return len(self._times)

    def set(self, key: bytes, expires: int) -> None:
        """0 is never."""
        if not expires:
            self._times.pop(key, None)
        elif self._times.get(key) != expires:
            self._times[key] = expires
            heapq.heappush(self._heap, (expires, key))
            if len(self._heap) > 2 * len(self._times) + 1024:
                self._heap = sorted((when, one) for one, when in self._times.items())

    @property
    def any_due(self) -> bool:
        """Whether some key may be past its time."""
        return bool(self._heap) and self._heap[0][0] <= time.time()

    def take_due(self, most: int = 1024) -> list[bytes]:
        due, now = list[bytes](), time.time()
        while self._heap and self._heap[0][0] <= now and len(due) < most:
            expires, key = heapq.heappop(self._heap)
            if self._times.get(key) == expires:
                del self._times[key]
                due.append(key)
        return due
