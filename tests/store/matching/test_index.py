"""The text index: it finds repeated text at any offset, every match is true, and removal leaves nothing."""

import random
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvloom.core.protocol import Gap
from kvloom.core.record import Header
from kvloom.store.matching.index import TextIndex
from kvloom.store.matching.kernels import SURE_MATCH_TOKENS

SCOPE = b"a" * 32
OTHER_SCOPE = b"b" * 32


def packed(tokens):
    return np.array(tokens, "<u4").tobytes()


class CheckedIndex:
    """A `TextIndex`, with a plain copy of its chunks to check matches against."""

    def __init__(self):
        self.index = TextIndex()
        self.chunks = {}

    def add(self, tokens, scope=SCOPE, size=256):
        """Add a prompt in chunks of `size`, and return their keys."""
        keys = [scope]
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            keys.append(sha256(keys[-1] + packed(chunk)).digest())
            self.index.add(Header(keys[-1], keys[-2], start, len(chunk), "", "", 1, 1, 1, scope, packed(chunk)))
            self.chunks[keys[-1]] = scope, start, list(chunk)
        return keys[1:]

    def remove(self, keys):
        for key in keys:
            self.index.remove(key)
            self.chunks.pop(key, None)

    def count_matched(self, query, scopes=(SCOPE,)):
        """Return how many tokens match, and check that the segments are true, in order and disjoint."""
        self.segments = self.index.match(scopes, packed(query), [Gap(0, len(query))])
        previous_end = 0
        for segment in self.segments:
            scope, position, tokens = self.chunks[segment.key]
            assert previous_end <= segment.start < segment.end
            assert scope in scopes
            assert segment.position == position
            length = segment.end - segment.start
            assert tokens[segment.offset : segment.offset + length] == list(query[segment.start : segment.end])
            previous_end = segment.end
        return sum(segment.end - segment.start for segment in self.segments)


@pytest.fixture
def texts():
    return CheckedIndex()


def random_tokens(rng, count, vocabulary=50_000):
    return rng.choices(range(vocabulary), k=count)


BOILERPLATE = [random_tokens(random.Random(n), 90) for n in range(4)]
KINDS = {
    "plain": random_tokens,
    "two letters": lambda rng, n: random_tokens(rng, n, 2),
    "one phrase each": lambda rng, n: (random_tokens(rng, rng.randint(1, 40)) * n)[:n],
    "the same phrase": lambda rng, n: (BOILERPLATE[0][:7] * n)[:n],
    "a shared head": lambda rng, n: BOILERPLATE[0] + random_tokens(rng, n - 90),
    "a shared end": lambda rng, n: random_tokens(rng, n - 90) + BOILERPLATE[0],
    "a few phrases": lambda rng, n: [t for _ in range(n) for t in rng.choice(BOILERPLATE)[:20]][:n],
    "log lines": lambda rng, n: [t for _ in range(n) for t in (*BOILERPLATE[1][:30], *random_tokens(rng, 2))][:n],
}


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside other prompts"])
@pytest.mark.parametrize("kind", KINDS)
def test_shuffled_passages_are_found_with_no_separator(texts, kind, inside):
    rng = random.Random(0)
    passages = [KINDS[kind](rng, rng.choice([100, 110, 130, 200, 300, 700])) for _ in range(300)]
    for passage in passages:
        before = random_tokens(rng, rng.randrange(300)) if inside else []
        after = random_tokens(rng, rng.randrange(300)) if inside else []
        texts.add(before + passage + after)
    rng.shuffle(passages)
    query = [token for passage in passages for token in (*random_tokens(rng, rng.randrange(3)), *passage)]
    assert texts.count_matched(query) >= 0.99 * sum(map(len, passages))


@settings(max_examples=60)
@given(st.integers(0, 256 - SURE_MATCH_TOKENS), st.integers(0, 80), st.integers(0, 80), st.randoms())
def test_any_47_tokens_of_a_chunk_are_found(start, before, after, rng):
    rng = random.Random(rng.random())
    texts = CheckedIndex()
    chunk = random_tokens(rng, 256)
    texts.add(chunk)
    query = random_tokens(rng, before) + chunk[start : start + SURE_MATCH_TOKENS] + random_tokens(rng, after)
    assert texts.count_matched(query) >= SURE_MATCH_TOKENS


@settings(max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.integers(1, 200)), max_size=30), st.integers(1, 70))
def test_whatever_comes_and_goes_every_segment_is_true_and_nothing_is_left(steps, size):
    texts = CheckedIndex()
    sources = [random_tokens(random.Random(seed % 5), 200, 1 + seed % 5) for seed in range(10)]
    for adding, source, length in steps:
        if adding:
            texts.add(sources[source][:length], SCOPE if source < 7 else OTHER_SCOPE, size)
        else:
            texts.remove(list(texts.chunks)[source :: 1 + length % 5])
        texts.count_matched(sources[source][length // 2 :] + sources[source - 1])
    assert len(texts.index) == len(texts.chunks)
    texts.remove(list(texts.chunks))
    assert not texts.index._tables.buckets.any()
    assert not texts.count_matched(sources[0])


def test_scopes_never_meet_and_the_first_is_preferred(texts):
    text = random_tokens(random.Random(0), 400)
    texts.add(text, OTHER_SCOPE)
    assert (texts.count_matched(text), texts.count_matched(text, [OTHER_SCOPE])) == (0, 400)
    (key,) = texts.add(text[100:200])
    assert texts.count_matched(text, [SCOPE, OTHER_SCOPE]) == 400
    assert [(segment.start, segment.end) for segment in texts.segments if segment.key == key] == [(100, 200)]


def test_the_same_text_under_many_prefixes_is_indexed_once_and_found_until_the_last_goes(texts):
    rng = random.Random(0)
    text = random_tokens(rng, 256)
    chains = []
    for _ in range(50):
        chains.append(texts.add(random_tokens(rng, 256) + text))
        texts.remove(chains[-1][:1])
    assert texts.index.nbytes < 50 * 512 + 8192  # the tokens alone would take 1 KiB each
    for _, key in chains:
        assert texts.count_matched(text) == 256
        texts.remove([key])
    assert not texts.count_matched(text)


def test_a_phrase_repeated_500_times_is_covered_by_a_few_segments(texts):
    text = random_tokens(random.Random(0), 60) * 500
    texts.add(text)
    assert texts.count_matched(text[7:]) == len(text) - 7
    assert len(texts.segments) < 4 * len(text) / 256


def test_after_a_million_chunks_have_come_and_gone_recall_and_memory_are_as_at_the_start():
    index = TextIndex()
    live = 1024
    samples = []
    pool = np.random.default_rng(0).integers(0, 150_000, (1 << 20) + 2 * live + 64).astype("<u4").tobytes()

    def chunk(number):
        text = pool[4 * number : 4 * number + 192]
        return text if number % 2 else text[::-1]

    for number in range((1 << 20) + 2 * live):
        index.add(Header(number.to_bytes(32), SCOPE, 0, 48, "", "", 1, 1, 1, SCOPE, chunk(number)))
        if number >= live:
            index.remove((number - live).to_bytes(32))
        if number % (1 << 20) == 2 * live - 1:
            query = b"".join(map(chunk, range(number - live + 1, number, 49)))
            segments = index.match([SCOPE], query, [Gap(0, len(query) // 4)])
            samples.append((sum(segment.end - segment.start for segment in segments) / (len(query) // 4), index.nbytes))
    (recall, size), (later_recall, later_size) = samples
    assert recall == later_recall == 1
    assert later_size < 1.1 * size
    assert len(index) == live
