"""The text index at scale: a long query of shuffled passages against many chunks, in one process."""

import statistics
import time
from collections.abc import Callable
from hashlib import sha256

import numpy as np
import psutil
from numpy.typing import NDArray

from kvloom.cli.bench.harness import VOCABULARY, timed
from kvloom.core import host
from kvloom.core.keys import DEFAULT_CHUNK_SIZE as CHUNK
from kvloom.core.protocol import Gap
from kvloom.core.record import Header
from kvloom.store.matching.index import TextIndex

QUERY_TOKENS, QUERIES = 32_768, 30
CHAIN = 16  # chunks of one stored prompt
SCOPES = [bytes([1]) * 32, bytes([2]) * 32]  # as in a real query, the second is asked about what the first leaves


def measure(chunks: int, say: Callable[[str], object]) -> dict[str, float]:
    if 4096 * chunks > host.available_memory():
        raise ValueError(f"{chunks} chunks need more memory than this machine has left")
    index, process, prompts = TextIndex(), psutil.Process(), -(-chunks // CHAIN)
    before, seconds = process.memory_info().rss, 0.0
    for number in range(prompts):
        if not number % 1000:
            say(f"registered {len(index):,} chunks")
        seconds += timed(_register, index, _prompt(number).tobytes())
    resident, dice, times, found = process.memory_info().rss - before, np.random.default_rng(0), [], 0
    for _ in range(QUERIES):  # each is new, so none finds its chunks in the CPU's caches
        query = _query(dice, prompts)
        start = time.perf_counter()
        pieces = index.match(SCOPES, query, [Gap(0, QUERY_TOKENS)])
        times.append(1e3 * (time.perf_counter() - start))
        found += sum(piece.end - piece.start for piece in pieces)
    return {
        "chunks": len(index),
        "query_ms": statistics.median(times),
        "slowest_query_ms": max(times),
        "recall": found / (QUERIES * QUERY_TOKENS),
        "resident_bytes_a_chunk": resident / len(index),
        "register_us_a_chunk": 1e6 * seconds / len(index),
    }


def _prompt(number: int) -> NDArray[np.uint32]:
    return np.random.default_rng(number).integers(0, VOCABULARY, CHAIN * CHUNK, np.uint32)


def _register(index: TextIndex, tokens: bytes) -> None:
    key = SCOPES[0]
    for at in range(0, CHAIN * CHUNK, CHUNK):
        text = tokens[4 * at : 4 * (at + CHUNK)]
        parent, key = key, sha256(key + text).digest()
        index.add(Header(key, parent, at, CHUNK, "", "", 1, 1, 1, SCOPES[0], text))


def _query(dice: np.random.Generator, prompts: int) -> bytes:
    """Passages of 100 to 500 tokens, from anywhere in the stored prompts."""
    parts, left = [], QUERY_TOKENS
    while left:
        length = left if left < 500 else int(dice.integers(100, 400))
        parts.append(_prompt(int(dice.integers(prompts)))[dice.integers(CHAIN * CHUNK - length) :][:length])
        left -= length
    return np.concatenate(parts).tobytes()
