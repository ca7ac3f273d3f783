"""Matching the id in an API reply to the engine requests that vLLM made for it.

An engine request's id is `[SAMPLE_]ID[-PART]-RANDOM`, where `ID` is the one in the reply. A part is one of several
prompts, a turn of a `/v1/responses` request, or a beam. Each sample of a request with `n` above 1 is an engine request
of its own.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SAMPLE_ID = re.compile(r"(?P<sample>\d{1,9})_(?P<parent_id>.+)", re.DOTALL)
_PART_SUFFIX = r"[-_]\d+|-[0-9a-f]+-beam-\d+"
_RANDOM_SUFFIX = r"(-[0-9a-f]{8})?"


class _EngineRequest(NamedTuple):
    position: int  # in the list that is searched
    parent_id: str
    sample: int


def split_sample_index(engine_id: str) -> tuple[int | None, str]:
    """Return the index of the sample, or None unless `n` is above 1, and the id that all of the samples share."""
    match = _SAMPLE_ID.fullmatch(engine_id)
    if not match:
        return None, engine_id
    return int(match["sample"]), match["parent_id"]


def find_engine_requests(request_id: str, engine_ids: Sequence[str]) -> list[int]:
    """Return the position in `engine_ids` of each part of a request, in the order of the parts.

    A part is represented by its first sample, as the others reuse that one's prompt. If an id is repeated, its last
    occurrence counts.
    """
    exact_matches = [position for position, engine_id in enumerate(engine_ids) if engine_id == request_id]
    if exact_matches:
        return exact_matches[-1:]
    # A request without parts is tried first, as the id `job-1` also looks like a part of `job`.
    return _match_parts(request_id, "", engine_ids) or _match_parts(request_id, _PART_SUFFIX, engine_ids)


def _match_parts(request_id: str, part_pattern: str, engine_ids: Sequence[str]) -> list[int]:
    """Return the positions of the parts whose ids are `request_id`, then `part_pattern`, then any random suffix."""
    pattern = re.compile(f"{re.escape(request_id)}(?P<part>{part_pattern}){_RANDOM_SUFFIX}")
    by_part: dict[str, _EngineRequest] = {}
    for position, engine_id in enumerate(engine_ids):
        sample, parent_id = split_sample_index(engine_id)
        # The caller's own id may look as if it began with a sample's index.
        match = pattern.fullmatch(parent_id) or pattern.fullmatch(engine_id)
        if not match:
            continue
        request = _EngineRequest(position, parent_id, sample or 0)
        earlier = by_part.get(match["part"])
        is_later_sample = earlier is not None and earlier.parent_id == parent_id and earlier.sample < request.sample
        if not is_later_sample:
            by_part[match["part"]] = request
    parts = sorted(by_part, key=lambda part: (len(part), part))  # so that "-2" comes before "-10"
    return [by_part[part].position for part in parts]
