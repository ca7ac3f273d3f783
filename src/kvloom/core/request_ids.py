"""How vLLM names the engine requests that one API request becomes.

The engine's id is `[SAMPLE_]ID[-PART]-RANDOM`. `ID` is the one in the reply. A part is one of several prompts, a turn
of a `/v1/responses` request, or a beam. Each sample of a request with `n` above 1 is an engine request of its own.
"""

import re
from collections.abc import Sequence

_SAMPLE = re.compile(r"(\d{1,9})_(.+)", re.DOTALL)
_RANDOM = r"(-[0-9a-f]{8})?"
_PART = r"([-_]\d+|-[0-9a-f]+-beam-\d+)"


def split_sample(engine_id: str) -> tuple[int | None, str]:
    """Return the sample's number, if the request has several, and the id that they share."""
    if found := _SAMPLE.fullmatch(engine_id):
        return int(found[1]), found[2]
    return None, engine_id


def find_parts(asked: str, engine_ids: Sequence[str]) -> list[int]:
    """Return the positions in `engine_ids` of each part of the request `asked`, in order.

    A part is its first sample, as the others reuse that one's prompt. Of a repeated id, the latest counts.
    """
    if asked in engine_ids:
        return [max(at for at, engine_id in enumerate(engine_ids) if engine_id == asked)]
    # A whole request comes first, as the id `job-1` also looks like a part of `job`.
    for part in ("()", _PART):
        pattern = re.compile(re.escape(asked) + part + _RANDOM)
        parts: dict[str, tuple[str, int, int]] = {}  # the shared id, the sample and the position
        for at, engine_id in enumerate(engine_ids):
            sample, shared_id = split_sample(engine_id)
            found = pattern.fullmatch(shared_id) or pattern.fullmatch(engine_id)
            if not found:
                continue
            known = parts.get(found[1])
            if known is None or known[0] != shared_id or (sample or 0) <= known[1]:
                parts[found[1]] = shared_id, sample or 0, at
        if parts:
            return [parts[name][2] for name in sorted(parts, key=lambda name: (len(name), name))]
    return []
