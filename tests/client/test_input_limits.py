"""Input past a limit is refused before memory is spent on it."""

import itertools
import resource
from collections.abc import Mapping

import numpy as np
import psutil
import pytest
import torch

import kvloom
from kvloom.core.prompt import MAX_MEDIA, MAX_TAGS, MAX_TOKENS

from support import MODEL, prompt

HUGE = 2**28
MAX_GROWTH_BYTES = 512 << 20
MEDIA_ITEM = kvloom.Media("a", 0, 1)
# Each makes a cheap object that would take gigabytes as a list.
LONG_SEQUENCES = {
    "range": lambda: range(HUGE),
    "range past len": lambda: range(2**70),
    "array": lambda: np.broadcast_to(np.int32(1), HUGE),
    "tensor": lambda: torch.ones(1, dtype=torch.int32).expand(HUGE),
}
NESTED_SEQUENCES = {
    "array": lambda: np.broadcast_to(np.int32(1), (2**14, 2**14)),
    "tensor": lambda: torch.ones(1, 1, dtype=torch.int32).expand(2**14, 2**14),
    "lists": lambda: [[1] * 2**14] * 2**14,
    "range first": lambda: [range(HUGE)],
    "range later": lambda: [1, range(HUGE)],
}


class EndlessTags(Mapping):
    def __len__(self):
        return HUGE

    def __iter__(self):
        return map(str, range(HUGE))

    def __getitem__(self, name):
        return name


def assert_refused(call, cause):
    """Check that a call raises ValueError while this process may grow by only MAX_GROWTH_BYTES."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_GROWTH_BYTES, hard_limit))
    try:
        with pytest.raises(ValueError, match=cause):
            call()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def test_the_cap_stops_a_call_that_builds_its_input():
    with pytest.raises(MemoryError):
        assert_refused(lambda: list(range(HUGE)), None)


@pytest.mark.parametrize(
    "tokens", [*LONG_SEQUENCES.values(), lambda: itertools.count(1000)], ids=[*LONG_SEQUENCES, "endless"]
)
def test_a_long_prompt_is_refused(tokens):
    assert_refused(lambda: kvloom.Prompt(tokens()), f"too many tokens in the prompt; the limit is {MAX_TOKENS}")


@pytest.mark.parametrize("kind", LONG_SEQUENCES)
def test_a_long_block_list_is_refused(cache, engine, kind):
    for copy in (cache.store, cache.retrieve):
        assert_refused(lambda copy=copy: copy(prompt(64), engine.pages, LONG_SEQUENCES[kind]()), "too many block ids")


@pytest.mark.parametrize("kind", NESTED_SEQUENCES)
def test_nested_ids_are_refused(cache, engine, kind):
    assert_refused(lambda: kvloom.Prompt(NESTED_SEQUENCES[kind]()), "one sequence of ids|must be a whole number")
    assert_refused(
        lambda: cache.store(prompt(64), engine.pages, NESTED_SEQUENCES[kind]()), "one sequence of whole block ids"
    )


def test_too_many_media_items_and_tags_are_refused():
    assert_refused(lambda: kvloom.Prompt([1], media=itertools.repeat(MEDIA_ITEM)), "too many media items")
    assert_refused(lambda: kvloom.Prompt([1], media=[kvloom.Media("a", 0, MAX_TOKENS)] * 2**16), "lengths add up")
    assert_refused(lambda: kvloom.Prompt([1], tags=EndlessTags()), "too many tags")
    assert_refused(lambda: kvloom.mm_hash_to_token_values("a", HUGE), "length must be at most")
    assert_refused(lambda: kvloom.apply_mm_hashes_to_token_ids([1], range(HUGE), range(HUGE)), "too many media hashes")
    assert_refused(
        lambda: kvloom.apply_mm_hashes_to_token_ids(LONG_SEQUENCES["tensor"](), ["a"], [MEDIA_ITEM]), "too many tokens"
    )


def test_too_many_layers_and_groups_are_refused(cache, engine):
    keys = engine.pages.keys
    assert_refused(lambda: kvloom.Pages(itertools.repeat(keys[0])), "too many layers of keys")
    assert_refused(lambda: kvloom.Pages(keys, layers=range(HUGE)), "too many layers")
    assert_refused(lambda: kvloom.Pages(keys, groups=itertools.count()), "too many groups")
    assert_refused(lambda: kvloom.Pages(keys, groups=[0, 0, HUGE]), "group must be at most")
    assert_refused(lambda: kvloom.Model("a", 1, 1, 1, "float32", windows=range(2**70)), "too many windows")
    assert_refused(lambda: cache.for_layers(itertools.count(MODEL.layers)), "too many layers")


def test_every_other_list_that_a_cache_takes_has_a_limit(cache, engine):
    assert_refused(lambda: cache.lookup(prompt(64), tiers=itertools.repeat("disk")), "too many tiers")
    assert_refused(lambda: cache.holds(itertools.repeat(b"key")), "too many keys")
    assert_refused(lambda: cache.find(prompt(64), breaks=itertools.repeat(range(1))), "too many breaks")
    assert_refused(lambda: cache.hold_pieces(prompt(64), range(HUGE), engine.pages), "too many pieces")


def test_input_at_the_limit_is_taken_whole():
    ids = np.arange(MAX_TOKENS, dtype="<u4")
    tags = dict.fromkeys(map(str, range(MAX_TAGS)), "")
    longest = kvloom.Prompt(ids, media=[MEDIA_ITEM] * MAX_MEDIA, tags=tags)
    assert np.array_equal(np.frombuffer(longest.token_bytes, "<u4"), ids)
    assert (len(longest.media), len(longest.tags)) == (MAX_MEDIA, MAX_TAGS)


def test_a_bad_id_far_into_an_iterator_is_named_by_its_position():
    with pytest.raises(ValueError, match="position 300000 must be at least 0"):
        kvloom.Prompt(itertools.chain(range(300_000), [-1]))
