"""The reply to a request with `n` above 1.

vLLM replies with what the connector says of the sample that finishes last. But the first sample is the one that loads
the prompt, and the others find it in vLLM's own cache. So every sample reports the first one's counts.
"""

from typing import Any

from cachetools import FIFOCache

from kvloom.core.request_ids import split_sample_index

MAX_REMEMBERED_REQUESTS = 4096  # whose first sample has finished while others may be running


class SampleReplies:
    """The replies of recent first samples."""

    def __init__(self) -> None:
        self._first_replies: FIFOCache[str, dict[str, Any]] = FIFOCache(MAX_REMEMBERED_REQUESTS)

    def choose(self, request_id: str, own_reply: dict[str, Any]) -> dict[str, Any]:
        """Return the reply for a finished request: that of its first sample if it is known, or else its own."""
        sample_index, parent_id = split_sample_index(request_id)
        if sample_index is None:
            return own_reply
        if sample_index == 0:
            self._first_replies[parent_id] = own_reply
        return self._first_replies.get(parent_id, own_reply)
