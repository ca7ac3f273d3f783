"""Fills the permanent daemon's largest histories of keys, so that their growth is not taken for a leak."""

import kvloom
from kvloom.store import miss_history

from soak.board import CLIENT_TIMEOUT_SECONDS
from support import CHUNK, MODEL, Engine, prompt

KEYS_TO_FILL = 3 * miss_history.MAX_ITEMS // 2  # the eviction policies remember fewer
PROMPT_CHUNKS = 128
SALT = "histories"


def fill_key_histories(daemon):
    """Request and store new prompts, until the daemon has begun to forget the first of them."""
    engine = Engine(tokens=PROMPT_CHUNKS * CHUNK)
    with kvloom.Cache(MODEL, address=daemon.address, timeout=CLIENT_TIMEOUT_SECONDS, threads=1) as cache:
        for number in range(KEYS_TO_FILL // PROMPT_CHUNKS):
            request = prompt(PROMPT_CHUNKS * CHUNK, seed=number, salt=SALT)
            cache.note_request(request, {})
            assert cache.store(request, engine.pages, engine.blocks, tiers=["memory"]) == len(request)
