"""The reply to a request with `n` above 1.

vLLM replies with what the connector says of the sample that finishes last. But the first sample is the one that loads
the prompt, and the others find it in vLLM's own cache. So every sample reports the first one's counts.
"""

from typing import Any

from cachetools import FIFOCache

from kvloom.core.request_ids import split_sample

MAX_REQUESTS = 4096  # whose first sample has finished while others may be running


class SampleReplies:
    def __init__(self) -> None:
        self._first: FIFOCache[str, dict[str, Any]] = FIFOCache(MAX_REQUESTS)

    def choose(self, request_id: str, own: dict[str, Any]) -> dict[str, Any]:
        """Return the reply for a request that has finished: its first sample's if that is known, or else `own`."""
        sample, shared_id = split_sample(request_id)
        if sample is None:
            return own
        if sample == 0:
            self._first[shared_id] = own
        return self._first.get(shared_id, own)
