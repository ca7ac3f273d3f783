"""Writing a multimodal item's hash over its placeholder tokens."""

from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvloom import apply_mm_hashes_to_token_ids, mm_hash_to_token_values


def placeholder(offset, length):
    return SimpleNamespace(offset=offset, length=length)


def test_values_follow_the_recipe():
    seed = sha256("ünï".encode()).digest()
    stream = sha256(seed + bytes(8)).digest() + sha256(seed + bytes(7) + b"\1").digest()
    assert mm_hash_to_token_values("ünï", 11) == [int.from_bytes(stream[n : n + 4]) % 2**31 for n in range(0, 44, 4)]
    assert mm_hash_to_token_values(1234, 3) == mm_hash_to_token_values("1234", 3)
    assert mm_hash_to_token_values("a", 0) == []


def test_ids_that_differ_only_in_high_digits_differ_at_every_token():
    pairs = zip(mm_hash_to_token_values("0x1234", 64), mm_hash_to_token_values("0x11234", 64), strict=True)
    assert all(a != b for a, b in pairs)


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="length"):
        mm_hash_to_token_values("a", -1)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_spans_are_written_in_place_cut_at_the_end_and_skipped_past_it(container):
    ids = container([7] * 10)
    assert (
        apply_mm_hashes_to_token_ids(ids, ["a", "b", "c"], [placeholder(1, 3), placeholder(8, 5), placeholder(10, 2)])
        is ids
    )
    assert list(map(int, ids)) == [7, *mm_hash_to_token_values("a", 3), 7, 7, 7, 7, *mm_hash_to_token_values("b", 2)]


def test_a_bad_span_changes_nothing():
    ids = [7] * 10
    with pytest.raises(ValueError, match="offset"):
        apply_mm_hashes_to_token_ids(ids, ["a", "b"], [placeholder(0, 2), placeholder(-1, 2)])
    assert ids == [7] * 10
