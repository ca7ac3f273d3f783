"""The hits that kvloom adds to real vLLM's own cache, beside those that one LRU cache of both sizes would add.

Chats grow turn by turn, and come in random order. The model is tiny, with 1 KiB of KV a token. One seed's ratio is
noisy, so each size has several. It prints JSON, and exits with status 1 if a size misses the target over all of them.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

from vllm_engine import ENVIRONMENT, Driver, connector

os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR", OMP_NUM_THREADS="1")

from transformers import AutoModelForCausalLM, LlamaConfig

import kvloom

from support import Daemon, wait_until

TARGET = 0.9
TOKEN_BYTES = 1024
CHUNK_SIZE = 256
FIRST_TOKENS, TURN_TOKENS, NUM_TURNS = 1024, 384, 8  # of a chat
MEAN_TOKENS = FIRST_TOKENS + TURN_TOKENS * (NUM_TURNS - 1) / 2
OVERSUBSCRIPTION = 1.17  # the chats' tokens, over those that fit in the pool and the cache together
WARM_UP_ROUNDS = 3


class OneLru:
    """A cache of chunks that evicts the least recently used, and of one prompt the tail first."""

    def __init__(self, num_tokens):
        self._capacity = num_tokens // CHUNK_SIZE
        self._keys = OrderedDict()

    def request(self, tokens):
        """Return the tokens that hit."""
        keys = [hash(tuple(tokens[:end])) for end in range(CHUNK_SIZE, len(tokens) + 1, CHUNK_SIZE)]
        num_hits = next((index for index, key in enumerate(keys) if key not in self._keys), len(keys))
        for key in reversed(keys):
            self._keys[key] = self._keys.pop(key, None)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)
        return num_hits * CHUNK_SIZE


def replay(driver, total_tokens, rounds, seed):
    """Return the tokens of all prompts after the warm-up, and those that each cache supplied."""
    draw = random.Random(seed)

    def text(length):
        return draw.choices(range(10, 250), k=length)

    num_chats = round(OVERSUBSCRIPTION * total_tokens / MEAN_TOKENS)
    chats = [text(FIRST_TOKENS + TURN_TOKENS * (index % NUM_TURNS)) for index in range(num_chats)]
    one_lru = OneLru(total_tokens)
    counts = Counter()
    for turn in range((WARM_UP_ROUNDS + rounds) * num_chats):
        index = turn if turn < num_chats else draw.randrange(num_chats)
        prompt = chats[index]
        (answer,) = driver.generate({"tokens": prompt, "sampling": {"max_tokens": 1}}, forget=False)
        loaded = answer["kvloom"]["exact_tokens"]
        ideal = one_lru.request(prompt)
        if turn >= WARM_UP_ROUNDS * num_chats:
            counts.update(tokens=len(prompt), engine=answer["cached"] - loaded, kvloom=loaded, one_lru=ideal)
        is_over = len(prompt) >= FIRST_TOKENS + TURN_TOKENS * (NUM_TURNS - 1)
        chats[index] = text(FIRST_TOKENS) if is_over else prompt + text(TURN_TOKENS)
    return counts


def ratio(counts):
    """Return the hits that kvloom added, over those that one LRU cache would add."""
    return round(counts["kvloom"] / (counts["one_lru"] - counts["engine"]), 3)


def summarize(runs):
    """Return the figures of one size, from the counts of each seed."""
    counts = sum(runs, Counter())
    shares = {name: counts[name] / counts["tokens"] for name in ("engine", "kvloom")}
    shares["one LRU would add"] = (counts["one_lru"] - counts["engine"]) / counts["tokens"]
    rounded = {name: round(share, 3) for name, share in shares.items()}
    return rounded | {"ratio": ratio(counts), "ratio of each seed": [ratio(run) for run in runs]}


def save_model(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, **sizes)).save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.3, 1, 2], help="of the cache, over the pool's")
    parser.add_argument("--pool-tokens", type=int, default=56 << 10)
    parser.add_argument("--rounds", type=int, default=12, help="turns measured for each chat")
    parser.add_argument("--eviction", default="adaptive")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    options = parser.parse_args()

    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        address = f"{folder}/socket"
        driver = None
        for size, seed in itertools.product(options.sizes, options.seeds):
            cache_tokens = round(size * options.pool_tokens / CHUNK_SIZE) * CHUNK_SIZE
            flags = ["--memory", cache_tokens * TOKEN_BYTES, "--chunk-size", CHUNK_SIZE, "--eviction", options.eviction]
            daemon = Daemon(address, *flags, "--state", f"{folder}/state.json")
            try:
                if driver is None:
                    driver = Driver()
                    pool_bytes = options.pool_tokens * TOKEN_BYTES
                    driver.start(f"{folder}/model", connector(address=address), kv_cache_memory_bytes=pool_bytes)
                admin = kvloom.Admin(address)
                wait_until(lambda admin=admin: admin.status()["clients"] > 2)  # the scheduler, the worker and this
                assert driver.llm.reset_prefix_cache()
                counts = replay(driver, options.pool_tokens + cache_tokens, options.rounds, seed)
                driver.settle()
                runs[size].append(counts)
                late_saves = admin.status()["late_saves"]
                print(f"size {size}, seed {seed}: ratio {ratio(counts)}, {late_saves} late saves", file=sys.stderr)
            finally:
                daemon.stop()
    results = {size: summarize(counts) for size, counts in runs.items()}
    is_met = all(result["ratio"] >= TARGET for result in results.values())
    print(json.dumps({"by the cache's size": results, "target": TARGET, "met": is_met}, indent=2))
    return is_met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
