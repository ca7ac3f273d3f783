import random
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvloom.core.protocol import Gap
from kvloom.core.record import Header
from kvloom.store.matching.index import TextIndex
from kvloom.store.matching.kernels import SURE

SCOPE, OTHER = b"a" * 32, b"b" * 32


def packed(tokens):
    return np.array(tokens, "<u4").tobytes()


class Texts:
    """An index, and a plain record of what it was given."""

    def __init__(self):
        self.index, self.chunks = TextIndex(), {}

    def add(self, tokens, scope=SCOPE, size=256):
        keys = [scope]
        for at in range(0, len(tokens), size):
            keys.append(sha256(keys[-1] + packed(chunk := tokens[at : at + size])).digest())
            self.index.add(Header(keys[-1], keys[-2], at, len(chunk), "", "", 1, 1, 1, scope, packed(chunk)))
            self.chunks[keys[-1]] = scope, at, list(chunk)
        return keys[1:]

    def remove(self, keys):
        for key in keys:
            self.index.remove(key), self.chunks.pop(key, None)

    def covered(self, query, scopes=(SCOPE,)):
        """The count of tokens matched. It checks each piece."""
        self.pieces, end = self.index.match(scopes, packed(query), [Gap(0, len(query))]), 0
        for piece in self.pieces:
            scope, position, tokens = self.chunks[piece.key]
            assert end <= piece.start < (end := piece.end) and scope in scopes and piece.position == position
            assert tokens[piece.offset : piece.offset + end - piece.start] == list(query[piece.start : end])
        return sum(piece.end - piece.start for piece in self.pieces)


@pytest.fixture
def texts():
    return Texts()


def words(dice, count, vocabulary=50_000):
    return dice.choices(range(vocabulary), k=count)


BOILERPLATE = [words(random.Random(n), 90) for n in range(4)]
KINDS = {
    "plain": words,
    "two letters": lambda dice, n: words(dice, n, 2),
    "one phrase each": lambda dice, n: (words(dice, dice.randint(1, 40)) * n)[:n],
    "the same phrase": lambda dice, n: (BOILERPLATE[0][:7] * n)[:n],
    "a shared head": lambda dice, n: BOILERPLATE[0] + words(dice, n - 90),
    "a shared end": lambda dice, n: words(dice, n - 90) + BOILERPLATE[0],
    "a few phrases": lambda dice, n: [t for _ in range(n) for t in dice.choice(BOILERPLATE)[:20]][:n],
    "log lines": lambda dice, n: [t for _ in range(n) for t in (*BOILERPLATE[1][:30], *words(dice, 2))][:n],
}


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside other prompts"])
@pytest.mark.parametrize("kind", KINDS)
def test_shuffled_passages_are_found_with_no_separator(texts, kind, inside):
    dice = random.Random(0)
    passages = [KINDS[kind](dice, dice.choice([100, 110, 130, 200, 300, 700])) for _ in range(300)]
    for passage in passages:
        texts.add(words(dice, inside * dice.randrange(300)) + passage + words(dice, inside * dice.randrange(300)))
    dice.shuffle(passages)
    query = [token for passage in passages for token in (*words(dice, dice.randrange(3)), *passage)]
    assert texts.covered(query) >= 0.99 * sum(map(len, passages))


@settings(max_examples=60)
@given(st.integers(0, 256 - SURE), st.integers(0, 80), st.integers(0, 80), st.randoms())
def test_any_47_tokens_of_a_chunk_are_found(start, before, after, dice):
    dice, texts = random.Random(dice.random()), Texts()
    texts.add(chunk := words(dice, 256))
    assert texts.covered(words(dice, before) + chunk[start : start + SURE] + words(dice, after)) >= SURE


@settings(max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.integers(1, 200)), max_size=30), st.integers(1, 70))
def test_whatever_comes_and_goes_every_piece_is_true_and_nothing_is_left(steps, size):
    texts, sources = Texts(), [words(random.Random(seed % 5), 200, 1 + seed % 5) for seed in range(10)]
    for adding, source, length in steps:
        if adding:
            texts.add(sources[source][:length], SCOPE if source < 7 else OTHER, size)
        else:
            texts.remove(list(texts.chunks)[source :: 1 + length % 5])
        texts.covered(sources[source][length // 2 :] + sources[source - 1])
    assert len(texts.index) == len(texts.chunks)
    texts.remove(list(texts.chunks))
    assert not texts.index._t.heads.any() and not texts.covered(sources[0])


def test_scopes_never_meet_and_the_first_is_preferred(texts):
    texts.add(text := words(random.Random(0), 400), OTHER)
    assert (texts.covered(text), texts.covered(text, [OTHER])) == (0, 400)
    (key,) = texts.add(text[100:200])
    assert texts.covered(text, [SCOPE, OTHER]) == 400
    assert [(piece.start, piece.end) for piece in texts.pieces if piece.key == key] == [(100, 200)]


def test_the_same_text_under_many_prefixes_is_indexed_once_and_found_until_the_last_goes(texts):
    dice = random.Random(0)
    text, chains = words(dice, 256), []
    for _ in range(50):
        chains.append(texts.add(words(dice, 256) + text))
        texts.remove(chains[-1][:1])
    assert texts.index.nbytes < 50 * 512 + 8192  # the tokens alone would take 1 KiB each
    for _, key in chains:
        assert texts.covered(text) == 256
        texts.remove([key])
    assert not texts.covered(text)


def test_a_phrase_repeated_500_times_is_covered_by_a_few_pieces(texts):
    texts.add(text := words(random.Random(0), 60) * 500)
    assert texts.covered(text[7:]) == len(text) - 7 and len(texts.pieces) < 4 * len(text) / 256


def test_after_a_million_chunks_have_come_and_gone_recall_and_memory_are_as_at_the_start():
    index, live, marks = TextIndex(), 1024, []
    pool = np.random.default_rng(0).integers(0, 150_000, (1 << 20) + 2 * live + 64).astype("<u4").tobytes()

    def chunk(number):
        return pool[4 * number : 4 * number + 192][:: 1 if number % 2 else -1]

    for number in range((1 << 20) + 2 * live):
        index.add(Header(number.to_bytes(32), SCOPE, 0, 48, "", "", 1, 1, 1, SCOPE, chunk(number)))
        if number >= live:
            index.remove((number - live).to_bytes(32))
        if number % (1 << 20) == 2 * live - 1:
            query = b"".join(map(chunk, range(number - live + 1, number, 49)))
            pieces = index.match([SCOPE], query, [Gap(0, len(query) // 4)])
            marks.append((sum(piece.end - piece.start for piece in pieces) / (len(query) // 4), index.nbytes))
    (recall, size), (later_recall, later_size) = marks
    assert recall == later_recall == 1 and later_size < 1.1 * size and len(index) == live
