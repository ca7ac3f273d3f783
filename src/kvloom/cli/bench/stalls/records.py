"""A disk directory of tiny records with real keys and headers, as a node that serves agents has them.

Every prompt has 128k tokens. Half of the prompts have a salt of their own. The others share their first chunk, as a
system prompt.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvloom.cli.output import ReportProgress
from kvloom.core import protocol, record
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, KeyChain, tenant_digest
from kvloom.core.lineage import PromptDigests
from kvloom.core.model import Model
from kvloom.core.prompt import TOKEN_ID_BYTES, Prompt
from kvloom.core.record import Header
from kvloom.store.tiers.folder import VERSION_FOLDER, record_path

MODEL = Model("5" * 64, layers=1, kv_heads=1, head_dim=1, dtype="float16")
ENTRY_BYTES = 4 * DEFAULT_CHUNK_SIZE  # a K and a V of two bytes for each token
PROMPT_CHUNKS = 512
VOCAB_SIZE = 100_000
SYSTEM_PROMPT = Prompt(range(DEFAULT_CHUNK_SIZE))
BLENDED_EVERY = 10  # one prompt in so many has its token ids in its records
_SHARDS = [f"{VERSION_FOLDER}/{number:02x}" for number in range(256)]


def count_prompts(num_records: int) -> int:
    """Return how many prompts it takes to have at least so many records."""
    return math.ceil(num_records / (PROMPT_CHUNKS - 1))


def make_prompt(number: int) -> Prompt:
    """Return the prompt with this number. An odd one has a salt."""
    tokens = np.random.default_rng(number).integers(0, VOCAB_SIZE, PROMPT_CHUNKS * DEFAULT_CHUNK_SIZE)
    tokens[: len(SYSTEM_PROMPT)] = SYSTEM_PROMPT.tokens
    return Prompt(tokens.tolist(), salt=f"tenant {number}" if number % 2 else None)


def make_chain(prompt: Prompt) -> KeyChain:
    """Return the keys of a prompt's records."""
    return KeyChain.from_prompt(prompt, MODEL, DEFAULT_CHUNK_SIZE, window_only=False)


def write_records(directory: Path, num_prompts: int, progress: ReportProgress) -> None:
    """Write the records of the first prompts, apart from those that an earlier run has written."""
    for shard in _SHARDS:
        (directory / shard).mkdir(parents=True, exist_ok=True)
    payload = [memoryview(bytes(ENTRY_BYTES))]
    for number in range(num_prompts):
        progress(f"writing prompt {number + 1} of {num_prompts}")
        chain = make_chain(make_prompt(number))
        if (directory / record_path(chain.keys[-1])).exists():
            continue
        for header in _make_headers(chain, with_tokens=number % BLENDED_EVERY == 1):
            with open(f"{directory}/{record_path(header.key)}", "wb") as file:
                file.write(b"".join(record.build_record(header, payload)))


def link_records(source: Path, target: Path, num_prompts: int, progress: ReportProgress) -> None:
    """Give `target` hard links to the first prompts' records, so that a daemon can delete them and spare `source`."""
    for shard in _SHARDS:
        (target / shard).mkdir(parents=True)
    paths: set[str] = set()
    for number in range(num_prompts):
        paths.update(map(record_path, make_chain(make_prompt(number)).keys))
    progress(f"linking {len(paths):,} records")
    for path in sorted(paths):  # a folder at a time is several times faster
        os.link(f"{source}/{path}", f"{target}/{path}")


def _make_headers(chain: KeyChain, *, with_tokens: bool) -> Iterator[Header]:
    """Yield the headers that a client would store for a chain."""
    prompt = chain.prompt
    digests = PromptDigests(prompt, chain.chunk_size)
    signature, salted_signature = protocol.signatures_of(chain)
    tenant = tenant_digest(prompt.salt)
    for chunk, key in enumerate(chain.keys):
        start, end = chain.token_range(chunk)
        token_bytes = prompt.token_bytes[TOKEN_ID_BYTES * start : TOKEN_ID_BYTES * end]
        yield Header(
            key=key,
            parent=chain.parent_key(chunk),
            position=start,
            tokens=end - start,
            model=MODEL.fingerprint,
            tenant=tenant,
            heads=1,
            layers=1,
            part_bytes=ENTRY_BYTES,
            scope=chain.parent_key(0) if with_tokens else b"",
            token_bytes=bytes(token_bytes) if with_tokens else b"",
            signature="" if chunk else signature,
            salted_signature="" if chunk else salted_signature,
            lineage=digests.lineage(chunk, end - start).pack(),
        )
