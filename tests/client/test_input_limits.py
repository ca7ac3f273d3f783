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
ITEM = kvloom.Media("a", 0, 1)
LONG = {
    "range": lambda: range(HUGE),
    "range past len": lambda: range(2**70),
    "array": lambda: np.broadcast_to(np.int32(1), HUGE),
    "tensor": lambda: torch.ones(1, dtype=torch.int32).expand(HUGE),
}
NESTED = {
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


@pytest.fixture
def refused():
    """Check that a call raises ValueError while this process may grow by only 512 MiB."""

    def refused(call, cause):
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20), before[1]))
        try:
            with pytest.raises(ValueError, match=cause):
                call()
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    return refused


def test_the_cap_stops_a_call_that_builds_its_input(refused):
    with pytest.raises(MemoryError):
        refused(lambda: list(range(HUGE)), None)


@pytest.mark.parametrize("tokens", [*LONG.values(), lambda: itertools.count(1000)], ids=[*LONG, "endless"])
def test_a_long_prompt(refused, tokens):
    refused(lambda: kvloom.Prompt(tokens()), f"too many tokens in the prompt; the limit is {MAX_TOKENS}")


@pytest.mark.parametrize("kind", LONG)
def test_a_long_block_list(refused, cache, engine, kind):
    for copy in (cache.store, cache.retrieve):
        refused(lambda copy=copy: copy(prompt(64), engine.pages, LONG[kind]()), "too many block ids")


@pytest.mark.parametrize("kind", NESTED)
def test_nested_ids(refused, cache, engine, kind):
    refused(lambda: kvloom.Prompt(NESTED[kind]()), "one sequence of ids|must be a whole number")
    refused(lambda: cache.store(prompt(64), engine.pages, NESTED[kind]()), "one sequence of whole block ids")


def test_a_prompts_media_and_tags(refused):
    refused(lambda: kvloom.Prompt([1], media=itertools.repeat(ITEM)), "too many media items")
    refused(lambda: kvloom.Prompt([1], media=[kvloom.Media("a", 0, MAX_TOKENS)] * 2**16), "lengths add up")
    refused(lambda: kvloom.Prompt([1], tags=EndlessTags()), "too many tags")
    refused(lambda: kvloom.mm_hash_to_token_values("a", HUGE), "length must be at most")
    refused(lambda: kvloom.apply_mm_hashes_to_token_ids([1], range(HUGE), range(HUGE)), "too many media hashes")
    refused(lambda: kvloom.apply_mm_hashes_to_token_ids(LONG["tensor"](), ["a"], [ITEM]), "too many tokens")


def test_layers_and_groups(refused, cache, engine):
    keys = engine.pages.keys
    refused(lambda: kvloom.Pages(itertools.repeat(keys[0])), "too many layers of keys")
    refused(lambda: kvloom.Pages(keys, layers=range(HUGE)), "too many layers")
    refused(lambda: kvloom.Pages(keys, groups=itertools.count()), "too many groups")
    refused(lambda: kvloom.Pages(keys, groups=[0, 0, HUGE]), "group must be at most")
    refused(lambda: kvloom.Model("a", 1, 1, 1, "float32", windows=range(2**70)), "too many windows")
    refused(lambda: cache.for_layers(itertools.count(MODEL.layers)), "too many layers")


def test_the_other_lists_that_a_cache_takes(refused, cache, engine):
    refused(lambda: cache.lookup(prompt(64), tiers=itertools.repeat("disk")), "too many tiers")
    refused(lambda: cache.holds(itertools.repeat(b"key")), "too many keys")
    refused(lambda: cache.find(prompt(64), breaks=itertools.repeat(range(1))), "too many breaks")
    refused(lambda: cache.hold_pieces(prompt(64), range(HUGE), engine.pages), "too many pieces")


def test_input_at_the_limit_is_taken_whole():
    ids = np.arange(MAX_TOKENS, dtype="<u4")
    tags = dict.fromkeys(map(str, range(MAX_TAGS)), "")
    longest = kvloom.Prompt(ids, media=[ITEM] * MAX_MEDIA, tags=tags)
    assert np.array_equal(np.frombuffer(longest.packed, "<u4"), ids)
    assert (len(longest.media), len(longest.tags)) == (MAX_MEDIA, MAX_TAGS)


def test_a_bad_id_far_into_an_iterator_is_named_by_its_position():
    with pytest.raises(ValueError, match="position 300000 must be at least 0"):
        kvloom.Prompt(itertools.chain(range(300_000), [-1]))
