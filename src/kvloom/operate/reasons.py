"""Why a request's hit ended where it did."""

from typing import NamedTuple

from kvloom.opening import Opening
from kvloom.store.past import Opened, Past
from kvloom.store.store import Store
from kvloom.wire import TOO_SLOW, Served

MEANINGS = {
    "never_stored": "no prompt with these tokens was stored, as far back as the daemon remembers",
    "diverged": "a stored prompt differs from this one, in tokens or media, in the chunk at token {at}",
    "partial_chunk": "the rest is shorter than a chunk; 'tail' caches that too, in steps of 16 tokens",
    "evicted": "it was stored, and then evicted; give the cache more room, or pin the prompt",
    "expired": "it was stored with a 'ttl', which has passed",
    "cleared": "it was stored, and then cleared",
    "quota": "its tenant was at its quota",
    "no_room": "there was no room to store it, as all of 'memory' was in use or pinned",
    "incomplete": "some ranks never stored their part of it",
    "damaged": "its record was damaged, and has been removed",
    "other_weights": "these tokens were stored for other weights or engine settings, or with another lossy codec",
    "other_dtype": "these tokens were stored with another dtype of KV",
    "other_adapter": "these tokens were stored with another adapter, or none",
    "other_salt": "these tokens were stored with another salt, or none",
    "other_tags": "these tokens were stored with other tags",
    "other_chunk_size": "a prompt that opens like this one was stored with another 'chunk_size'",
    "tier_down": "it may be on a tier that is failing",
    "too_slow": TOO_SLOW,
    "not_loaded": "it is cached, but the engine did not load it",
}


class Reason(NamedTuple):
    name: str
    detail: str


def judge(store: Store, request: Served) -> Reason | None:
    """None if all of it hit. It goes by what the store has now, so it must run before the request's own store."""
    end, size, width = request.held + sum(request.exact.values()), request.chunk_size, request.width
    if end >= request.tokens - 1 and (end or not request.reason):  # an engine computes the last token, for its logits
        return None
    if request.reason:
        name, _, detail = request.reason.partition(":")
        return Reason(name[:64], detail.strip() or MEANINGS.get(name, ""))

    def lacking(chunk: int) -> list[bytes]:
        return [key for key in request.keys[chunk * width : (chunk + 1) * width] if not store.holds(key)]

    chunk = end // size
    chunk += bool(end % size and not lacking(chunk))  # the engine has rounded the hit down
    if chunk * width >= len(request.keys):
        return _reason("partial_chunk")
    if not (keys := lacking(chunk)):
        return _reason("not_loaded")
    past = store.index.past
    fate = next(filter(None, map(past.fates.get, keys)), None)
    failing = [reader for reader in store.readers if reader.resting]
    if failing and fate in (None, "evicted", "quota"):
        return _reason("tier_down", "; ".join(f"{one.tier.name}: {one.trouble or 'it hangs'}" for one in failing))
    if fate:
        return _reason(fate)
    if chunk == 0:
        return _of_opening(past, request)
    follows = past.next_tokens.get(request.keys[(chunk - 1) * width], 0) >= size
    return _reason("diverged", at=chunk * size) if follows else _reason("never_stored")


def _of_opening(past: Past, request: Served) -> Reason:
    """Explain a miss at the first chunk by the stored prompts that open in the same way."""
    twins = []  # how each prompt with the same first chunk differs
    relatives = []  # and each with the same start, or the same second chunk
    for opening in filter(None, map(Opening.parse, (request.opening, request.salted_opening))):
        own = Opened(opening, request.model, request.tenant)
        twins += [_differences(own, one) for one in past.alike(opening.first) if one.opening.first == opening.first]
        relatives += [_differences(own, one) for one in (*past.alike(opening.start), *past.alike(opening.second))]
    if nearest := min(twins, key=len, default=None):
        return _reason(nearest[0], " and ".join(f"also {name}" for name in nearest[1:]))
    for differences in relatives:
        if not differences:
            return _reason("diverged")
        if differences == ["other_chunk_size"]:
            return _reason("other_chunk_size")
    return _reason("never_stored")


def _differences(own: Opened, other: Opened) -> list[str]:
    differs = {
        "other_dtype": own.opening.dtype != other.opening.dtype,  # first, as it changes some fingerprints too
        "other_weights": own.model != other.model,
        "other_adapter": own.opening.adapter != other.opening.adapter,
        "other_salt": own.tenant != other.tenant,
        "other_tags": own.opening.tags != other.opening.tags,
        "other_chunk_size": own.opening.chunk_size != other.opening.chunk_size,
    }
    return [name for name, does in differs.items() if does]


def _reason(name: str, more: str = "", at: int = 0) -> Reason:
    return Reason(name, MEANINGS[name].format(at=at) + (more and f" ({more})"))
