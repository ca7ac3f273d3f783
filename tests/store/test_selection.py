"""A selection finds the same entries in a listing as one by one, and keeps no object for each of them."""

import gc
import random
import sys

import msgspec
import numpy as np
import pytest

from kvloom.core.lineage import Lineage
from kvloom.store.eviction import EntryInfo
from kvloom.store.listing import DigestSet, Listing
from kvloom.store.selection import PromptTrace, Selection

CHUNK_SIZE = 32
START = b"startdig"


def grow_tree(rng, size):
    """Return entries by key, each of which follows an earlier one. Some are tails, and some have no lineage."""
    root = rng.randbytes(32)
    ends = [(root, START, 0)]  # of whole chunks: the key, the digest of the tokens so far, and their number
    entries = {}
    for _ in range(size):
        parent, before, position = rng.choice(ends[-8:])
        key = rng.randbytes(32)
        after = rng.randbytes(8)
        tokens = rng.choice([CHUNK_SIZE, CHUNK_SIZE, CHUNK_SIZE, 16])
        lineage = Lineage(CHUNK_SIZE, START, before, after).pack() if rng.random() < 0.8 else b""
        entries[key] = EntryInfo("model", "", tokens, 100, 0, position, parent, lineage)
        if tokens == CHUNK_SIZE:
            ends.append((key, after, position + tokens))
    return entries


def ancestors_of(key, entries):
    """Return a key and those before it, the last first."""
    keys = []
    while key in entries:
        keys.append(key)
        key = entries[key].parent
    return keys


def trace_of(key, entries):
    """Return the trace of the prompt that ends with a whole chunk."""

    def digests_of(keys):
        lineages = filter(None, (Lineage.unpack(entries[key].lineage) for key in keys))
        return frozenset({key[:8] for key in keys} | {lineage.digest_after for lineage in lineages})

    return PromptTrace(
        tokens=entries[key].position + CHUNK_SIZE,
        chunks=digests_of(ancestors_of(key, entries)),
        starts=frozenset([START]),
        tips=digests_of([key]),
        chunk_sizes=frozenset([CHUNK_SIZE]),
        keyed_models=frozenset(["model"]),
        possible_models=None,
    )


def choose_whole_chunk(rng, entries):
    return rng.choice([key for key, info in entries.items() if info.tokens == CHUNK_SIZE])


def matching_keys(trace, entries):
    """Return the keys that match, after checking that both ways to ask agree."""
    listing = Listing(entries.items())
    keys = set(listing.keys(np.flatnonzero(trace.matching_rows(listing))))
    assert keys == {key for key, info in entries.items() if trace.matches(key, info)}
    return keys


@pytest.mark.parametrize("seed", range(20))
def test_a_trace_finds_every_descendant_and_no_chunk_of_another_branch(seed):
    rng = random.Random(seed)
    entries = grow_tree(rng, 200)
    last = choose_whole_chunk(rng, entries)
    own = set(ancestors_of(last, entries))
    descendants = {key for key in entries if last in ancestors_of(key, entries)}
    half = dict(rng.sample(sorted(entries.items()), 100))
    listings = [Listing(half.items()), Listing((key, info) for key, info in entries.items() if key not in half)]

    trace = trace_of(last, entries).with_descendants(listings)
    passed_on = msgspec.msgpack.decode(msgspec.msgpack.encode(trace), type=PromptTrace)
    found = matching_keys(passed_on, entries)
    assert found >= own | descendants
    assert all(entries[key].tokens < CHUNK_SIZE for key in found - own - descendants)


def test_an_orphan_goes_with_the_prompt_unless_another_tier_has_shown_its_chain():
    entries = grow_tree(random.Random(0), 200)
    chain = ancestors_of(max(entries, key=lambda key: entries[key].position), entries)
    trace = trace_of(chain[-2], entries)
    orphans = {key: entries[key] for key in chain[:5]}
    listing = Listing(orphans.items())
    assert not matching_keys(trace.with_descendants([listing]), orphans)
    assert matching_keys(trace.with_orphans(listing, DigestSet()), orphans) == set(orphans)
    assert not matching_keys(trace.with_orphans(listing, DigestSet.of([chain[5][:8]])), orphans)


def test_a_damaged_trace_is_refused():
    entries = grow_tree(random.Random(0), 10)
    fields = msgspec.to_builtins(
        trace_of(choose_whole_chunk(random.Random(0), entries), entries), builtin_types=[bytes]
    )
    with pytest.raises(msgspec.ValidationError, match="descendants"):
        msgspec.convert(fields | {"descendants": b"short"}, PromptTrace)
    del fields["descendants"]  # as an earlier release wrote it
    assert msgspec.convert(fields, PromptTrace).descendants == b""


def test_a_listing_and_its_descendants_take_no_object_for_each_entry():
    rng = random.Random(0)
    entries = grow_tree(rng, 20_000)
    selection = Selection(prompt=trace_of(ancestors_of(list(entries)[-1], entries)[-1], entries))

    def count_kept_objects(work):
        work()  # for its imports and caches
        gc.collect()
        before = sys.getallocatedblocks()
        result = work()
        gc.collect()
        return sys.getallocatedblocks() - before, result

    def select():
        listing = selection.list_candidates(entries.items())
        return listing, selection.with_descendants([listing])

    num_objects, (listing, grown) = count_kept_objects(select)
    assert grown.matching_rows(listing).sum() > len(entries) // 2
    assert num_objects < len(entries) // 10
    assert count_kept_objects(lambda: {key[:8] for key in entries})[0] > len(entries) // 2  # the control
