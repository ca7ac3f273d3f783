"""Cache keys are stable, and differ whenever the KV could."""

import copy
import dataclasses
import itertools
import struct
import sys
import threading
from hashlib import sha256

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvloom import Media, Model, Prompt, chunk_keys
from kvloom.core.keys import encode_for_hash
from kvloom.core.prompt import GrowingPrompt

MODEL = Model("golden", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
TOKENS = [n * 251 % 150_000 for n in range(1000)]


def keys(tokens=TOKENS, model=MODEL, **prompt_fields):
    return chunk_keys(Prompt(tokens, **prompt_fields), model)


def test_keys_keep_their_golden_values():
    # Users' disks hold these. A change needs a new schema number, and a way to read the old one.
    assert [key.hex() for key in keys()] == [
        "d97c6d0b6d5375d74f5a7ea683d0783b7776d8e26d1fb271265e947ea0b517d7",
        "d2c48de1e7ce9888251e005d6c9e0f3781183450ddea94c6ba4036cffa6ac024",
        "dd558762ba14f0d8f244850fdba3b95b6f82abeb299db8d242ef1f98e444b472",
    ]
    full = Prompt(TOKENS, [Media("image", 250, 20)], adapter="lora", salt="tenant", tags={"a": "b"})
    assert (
        chunk_keys(full, MODEL, tail=True)[-1].hex()
        == "696f8fbbc09e6b9d7dd14578f0a30cb728d7621ceadafd0a1f5990e4644b1887"
    )


@given(st.lists(st.integers(0, 2**32 - 1), min_size=20, max_size=20))
def test_the_manuals_recipe_gives_the_same_keys(tokens):
    def encode(value):
        if value is None:
            return b"n"
        if isinstance(value, int):
            return b"i" + struct.pack("<q", value)
        if isinstance(value, str):
            return b"s" + struct.pack("<Q", len(value.encode())) + value.encode()
        return b"l" + struct.pack("<Q", len(value)) + b"".join(map(encode, value))

    def pack(ids):
        return struct.pack("<10I", *ids)

    root = encode(["kvloom", 1, 10, "golden", "bfloat16", [32, 8, 128, 128], [], None, "salt", [["a", "b"]]])
    first = sha256(sha256(root).digest() + encode(10) + encode([]) + pack(tokens[:10])).digest()
    second = sha256(first + encode(10) + encode([["cat", 12, 30]]) + pack(tokens[10:])).digest()
    prompt = Prompt(tokens, [Media("cat", 12, 30)], salt="salt", tags={"a": "b"})
    assert chunk_keys(prompt, MODEL, 10) == [first, second]


def turns_of_another_thread(work):
    """Count how often a thread that wants the GIL gets it during `work`."""
    turns = []
    stop = threading.Event()

    def take_turns():
        while not stop.wait(0.0001):
            turns.append(1)

    thread = threading.Thread(target=take_turns)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    thread.start()
    try:
        before = len(turns)
        work()
        return len(turns) - before
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_keys_of_long_chunks_are_right_and_never_give_up_the_gil():
    prompt = Prompt(range(500_000))
    assert turns_of_another_thread(lambda: chunk_keys(prompt, MODEL, 4096, tail=True)) == 0
    assert turns_of_another_thread(lambda: [sha256(prompt.token_bytes) for _ in range(100)]) > 0
    first, second = chunk_keys(prompt.head(8192), MODEL, 4096)
    assert (
        second == sha256(first + encode_for_hash(4096) + encode_for_hash([]) + prompt.token_bytes[16384:32768]).digest()
    )


@pytest.mark.parametrize(("num_tokens", "without_tail", "with_tail"), [(0, 0, 0), (271, 1, 1), (272, 1, 2)])
def test_only_whole_chunks_have_keys_unless_a_tail_is_asked_for(num_tokens, without_tail, with_tail):
    prompt = Prompt(TOKENS[:num_tokens])
    assert len(chunk_keys(prompt, MODEL)) == without_tail
    assert len(chunk_keys(prompt, MODEL, tail=True)) == with_tail


@pytest.mark.parametrize("bit", range(32))
def test_every_bit_of_a_token_changes_its_chunk_and_all_after(bit):
    changed = [*TOKENS[:511], TOKENS[511] ^ (1 << bit), *TOKENS[512:]]
    assert [old == new for old, new in zip(keys(), keys(changed), strict=True)] == [True, False, False]


def test_no_two_identities_share_a_key():
    model_changes = [
        {"fingerprint": "other"},
        {"dtype": torch.float16},
        {"layers": 16, "windows": None},
        {"kv_heads": 4},
        {"head_dim": 64},
        {"value_dim": 64},
        {"windows": [512] * 32},
        {"windows": [512] + [None] * 31},
    ]
    prompt_changes = [
        {},
        {"adapter": "a"},
        {"salt": "a"},
        {"adapter": ""},
        {"salt": ""},
        {"salt": "None"},
        {"adapter": "a", "salt": "bc"},
        {"adapter": "ab", "salt": "c"},
        {"salt": "\udc80"},
        {"tags": {"a": "bc"}},
        {"tags": {"ab": "c"}},
        {"tags": {"a": "b", "c": "d"}},
        {"tags": {"a": "b,c=d"}},
    ]
    chains = [keys(model=dataclasses.replace(MODEL, **change)) for change in model_changes]
    chains += [keys(**change) for change in prompt_changes]
    assert len({key for chain in chains for key in chain}) == 3 * len(chains)


def test_equal_prompts_share_keys_however_they_are_given():
    assert keys(tags={"a": "1", "b": "2"}) == keys(tags={"b": "2", "a": "1"})
    assert keys() == keys(torch.tensor(TOKENS)) == keys(np.array(TOKENS, np.int32)) == keys(tuple(TOKENS))
    media = [Media("a", 0, 4), Media("b", 300, 4)]
    assert keys(media=media) == keys(media=media[::-1])


def test_two_thousand_images_share_the_text_before_them_and_nothing_after():
    names = [*map(hex, range(2000)), 0x1234, 0x11234, 0, 2**255, "0x1234", "0x11234"]
    chains = [keys(media=[Media(name, 511, 81)]) for name in names]  # one token of it is in chunk 1
    assert {chain[0] for chain in chains} == {keys()[0]}
    assert len({key for chain in chains for key in chain[1:]}) == 2 * len(names)
    assert keys(media=[Media("0x1234", 511, 81)]) == chains[-2]


def test_an_image_counts_with_its_place_and_only_in_chunks_from_its_own_on():
    chains = [keys(media=[Media("a", *place)]) for place in ((256, 10), (257, 10), (256, 11))]
    assert [len(set(chunk)) for chunk in zip(keys(), *chains, strict=True)] == [1, 4, 4]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tokens": [1, -1]}, "position 1 must be at least 0"),
        ({"tokens": [2**32]}, "position 0 must be at most"),
        ({"tokens": [1.5]}, "whole number"),
        ({"tokens": "text"}, "sequence of token ids"),
        ({"tokens": torch.zeros(1, 4, dtype=torch.long)}, "one sequence"),
        ({"tokens": [1], "salt": 7}, "salt must be a string"),
        ({"tokens": [1], "tags": {"a": 1}}, "tag 'a'"),
        ({"tokens": [1], "media": [("a", 0, 1)]}, "kvloom.Media"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Prompt(**arguments)


@pytest.mark.parametrize("change", [{"fingerprint": ""}, {"layers": 0}, {"dtype": None}, {"windows": [4]}])
def test_a_bad_model_is_refused_with_its_cause(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        dataclasses.replace(MODEL, **change)


def test_a_prompt_keeps_its_own_copy_of_the_tokens():
    tokens = list(TOKENS)
    prompt = Prompt(tokens)
    tokens[0] += 1
    assert chunk_keys(prompt, MODEL) == chunk_keys(copy.deepcopy(prompt), MODEL) == keys()


@pytest.mark.parametrize("chunk_size", [1, 7, 32])
def test_a_growing_prompts_prefixes_have_the_keys_of_plain_prompts(chunk_size):
    extras = {"media": [Media("cat", 20, 30), Media("dog", 90, 5)], "salt": "a"}
    tokens = list(range(200))
    growing = GrowingPrompt(Prompt([], **extras))
    prefixes = []
    for end in (0, 10, 40, 41, 95, 200):
        growing.append(Prompt(tokens[len(growing) : end]).token_bytes)
        prefixes += [growing.head(end), growing.head(end // 2)]
        chunk_keys(prefixes[-2], MODEL, chunk_size, tail=True).clear()  # This must not clear the memo.
    other_model = dataclasses.replace(MODEL, fingerprint="other")
    for prefix, model in itertools.product(prefixes, (MODEL, other_model)):
        plain = Prompt(tokens[: len(prefix)], **extras)
        assert chunk_keys(prefix, model, chunk_size, tail=True) == chunk_keys(plain, model, chunk_size, tail=True)
    with pytest.raises(ValueError, match="201 of 200"):
        growing.head(201)
