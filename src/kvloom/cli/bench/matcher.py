"""`kvloom bench matcher`: a search for cached text in a long prompt of shuffled passages, against a large text index.

The index is in this process, so no daemon is involved.
"""

import math
import statistics
import time
from hashlib import sha256

import numpy as np
import psutil
from numpy.typing import NDArray

from kvloom.cli.bench.harness import VOCAB_SIZE, timed
from kvloom.cli.output import ReportProgress, Results
from kvloom.core import host
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.prompt import TOKEN_ID_BYTES
from kvloom.core.protocol import Gap
from kvloom.core.record import Header
from kvloom.store.matching.index import TextIndex

NUM_QUERIES = 30
QUERY_TOKENS = 32_768
PASSAGE_TOKENS = range(100, 400)
MAX_LAST_PASSAGE_TOKENS = 499
CHUNKS_PER_PROMPT = 16
PROMPT_TOKENS = CHUNKS_PER_PROMPT * DEFAULT_CHUNK_SIZE
PACKED_CHUNK_BYTES = TOKEN_ID_BYTES * DEFAULT_CHUNK_SIZE
MAX_INDEX_BYTES_PER_CHUNK = 4096
# As in a real query, the second scope is searched for what the first does not match.
SCOPES = [bytes([1]) * 32, bytes([2]) * 32]


def measure(num_chunks: int, progress: ReportProgress) -> Results:
    """Fill an index with at least `num_chunks`, and time queries that it should match in full."""
    if num_chunks * MAX_INDEX_BYTES_PER_CHUNK > host.available_memory():
        raise ValueError(f"{num_chunks} chunks need more memory than this machine has left")
    index = TextIndex()
    process = psutil.Process()
    num_prompts = math.ceil(num_chunks / CHUNKS_PER_PROMPT)

    rss_before = process.memory_info().rss
    indexing_seconds = 0.0
    for prompt_index in range(num_prompts):
        if prompt_index % 1000 == 0:
            progress(f"registered {len(index):,} chunks")
        indexing_seconds += timed(_add_prompt, index, _stored_prompt(prompt_index).tobytes())
    index_bytes = process.memory_info().rss - rss_before

    rng = np.random.default_rng(0)
    query_ms = []
    num_matched_tokens = 0
    for _ in range(NUM_QUERIES):
        query = _make_query(rng, num_prompts)  # a new one each time, so that its chunks are not in the CPU's caches
        started = time.perf_counter()
        segments = index.match(SCOPES, query, [Gap(0, QUERY_TOKENS)])
        query_ms.append(1e3 * (time.perf_counter() - started))
        num_matched_tokens += sum(segment.end - segment.start for segment in segments)

    return {
        "chunks": len(index),
        "query_ms": statistics.median(query_ms),
        "slowest_query_ms": max(query_ms),
        "recall": num_matched_tokens / (NUM_QUERIES * QUERY_TOKENS),
        "resident_bytes_a_chunk": index_bytes / len(index),
        "register_us_a_chunk": 1e6 * indexing_seconds / len(index),
    }


def _stored_prompt(prompt_index: int) -> NDArray[np.uint32]:
    return np.random.default_rng(prompt_index).integers(0, VOCAB_SIZE, PROMPT_TOKENS, np.uint32)


def _add_prompt(index: TextIndex, packed_tokens: bytes) -> None:
    """Add each chunk of a prompt to the index, in the first scope."""
    scope = SCOPES[0]
    parent = scope
    for chunk in range(CHUNKS_PER_PROMPT):
        packed_chunk = packed_tokens[chunk * PACKED_CHUNK_BYTES : (chunk + 1) * PACKED_CHUNK_BYTES]
        key = sha256(parent + packed_chunk).digest()
        header = Header(
            key=key,
            parent=parent,
            position=chunk * DEFAULT_CHUNK_SIZE,
            tokens=DEFAULT_CHUNK_SIZE,
            model="",
            tenant="",
            heads=1,
            layers=1,
            part_bytes=1,
            scope=scope,
            token_bytes=packed_chunk,
        )
        index.add(header)
        parent = key


def _make_query(rng: np.random.Generator, num_prompts: int) -> bytes:
    """Return the packed token ids of passages from anywhere in the stored prompts."""
    passages = []
    num_remaining = QUERY_TOKENS
    while num_remaining:
        if num_remaining <= MAX_LAST_PASSAGE_TOKENS:
            length = num_remaining
        else:
            length = int(rng.integers(PASSAGE_TOKENS.start, PASSAGE_TOKENS.stop))
        source = _stored_prompt(int(rng.integers(num_prompts)))
        start = rng.integers(PROMPT_TOKENS - length)
        passages.append(source[start : start + length])
        num_remaining -= length
    return np.concatenate(passages).tobytes()
