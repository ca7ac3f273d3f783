"""What the connector costs vLLM's real scheduler, beside the same engine with no connector.

`make vllm-scheduler-cost` runs it. The worker runs no model, and a token's KV is 16 bytes. It prints JSON, and exits
with status 1 if a target is missed. docs/benchmarks.md has the method.
"""

import contextlib
import functools
import itertools
import json
import os
import pickle  # as vLLM's executor sends each step to its workers
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from vllm_engine import ENVIRONMENT, connector

os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput

import kvloom

import vllm_filled
from support import Daemon

BLOCK_SIZE = vllm_filled.BLOCK = 16
TOKEN_BYTES = 16
REQUESTS = 256
DECODE_STEPS = 512  # in which each request fills two chunks
TURN_STEPS = 32
DECODE_TARGET_MS = 0.5
PREFILL_TARGET_SECONDS = 0.5
SCHEDULER_HOOKS = [
    *("get_num_new_matched_tokens", "update_state_after_alloc", "build_connector_meta", "update_connector_output"),
    *("request_finished_all_groups", "take_events", "get_kv_connector_stats", "has_pending_push_work"),
]


class IdleExecutor(vllm_filled.FilledExecutor):
    """Its worker calls the connector, and samples a token for each request that is at its end."""

    def execute_model(self, scheduled, non_block=False):
        engine = self.engine
        names = list(scheduled.num_scheduled_tokens)
        requests = [engine.scheduler.requests[name] for name in names]
        sampled = [[7] if request.num_computed_tokens >= request.num_tokens else [] for request in requests]
        output = ModelRunnerOutput(names, sampled_token_ids=sampled)
        engine.timed("scheduler", pickle.dumps)(scheduled, pickle.HIGHEST_PROTOCOL)
        if engine.scheduler.connector:
            engine.timed("connector", pickle.dumps)(scheduled.kv_connector_metadata, pickle.HIGHEST_PROTOCOL)
            output.kv_connector_output = self.workers[0].step(scheduled, [])
            output = self.kv_output_aggregator.aggregate([output])
        done = Future()
        done.set_result(output)
        return done


class Engine(vllm_filled.Filled):
    """It adds up the CPU time of the scheduler's thread: in all of the scheduler, and in the connector alone."""

    executor = IdleExecutor

    def __init__(self, folder, address, pool_tokens, batch_tokens):
        self.seconds = Counter()
        self._names = map(str, itertools.count())
        pool_bytes = TOKEN_BYTES * pool_tokens
        with contextlib.ExitStack() as patches:
            patch = functools.partial(mock.patch.object, vllm_filled.Worker)
            patches.enter_context(patch("determine_available_memory", return_value=pool_bytes))
            if not address:
                patches.enter_context(patch("initialize_from_config"))
            super().__init__(
                folder,
                address and connector(address=address, always_load=True),
                [vllm_filled.Attention(spec={"head_size": 2})],
                kernel_block=BLOCK_SIZE,
                max_model_len=min(pool_tokens - 64, 1 << 21),
                max_num_batched_tokens=batch_tokens,
                max_num_seqs=REQUESTS,
                kv_cache_memory_bytes=pool_bytes,
            )
        for name in ("schedule", "update_from_output"):
            setattr(self.scheduler, name, self.timed("scheduler", getattr(self.scheduler, name)))
        for name in SCHEDULER_HOOKS if address else ():
            setattr(self.scheduler.connector, name, self.timed("connector", getattr(self.scheduler.connector, name)))

    def timed(self, part, call):
        def timed_call(*args):
            started = time.thread_time()
            wall_started = time.perf_counter()
            result = call(*args)
            self.seconds[part] += time.thread_time() - started
            self.seconds[f"{part} wall"] += time.perf_counter() - wall_started
            return result

        return timed_call

    def add(self, length, max_tokens, seed):
        tokens = np.random.default_rng([seed, length]).integers(300, 128_000, length).tolist()
        sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, detokenize=False)
        self.llm.llm_engine.add_request(next(self._names), {"prompt_token_ids": tokens}, sampling)

    def step(self):
        """Return the step's seconds. Its saves end before the next, untimed."""
        self.seconds = Counter()
        self.llm.llm_engine.step()
        if self.scheduler.connector:
            self.workers[0].connector._worker.drain()
        return self.seconds

    def close(self):
        if self.scheduler.connector:
            super().close()


def decode(engine, alone, length):
    """Return the mean milliseconds of a step in which every request decodes. The two engines take turns."""
    for runner in (engine, alone):
        for number in range(REQUESTS):
            runner.add(length + number, 100_000, seed=number)  # so each step ends one request's chunk
        while sum(request.num_output_tokens > 0 for request in runner.scheduler.running) < REQUESTS:
            runner.step()
    totals = {engine: Counter(), alone: Counter()}
    for _ in range(DECODE_STEPS // TURN_STEPS):
        for runner, total in totals.items():
            for _ in range(TURN_STEPS):
                total.update(runner.step())
    return compare(totals[engine], totals[alone], 1e3 / DECODE_STEPS)


def prefill(engine, alone, length):
    """Return the seconds of all steps of one chunked prefill."""
    return compare(run_prompt(engine, length), run_prompt(alone, length), 1)


def run_prompt(engine, length):
    engine.add(length, 1, seed=0)
    total = Counter()
    while engine.scheduler.has_requests():
        total.update(engine.step())
    return total


def compare(seconds, seconds_alone, scale):
    figures = {
        "connector": seconds["connector"],
        "scheduler": seconds["scheduler"],
        "alone": seconds_alone["scheduler"],
    }
    return {name: round(value * scale, 3) for name, value in figures.items()}


def prefetch(engine, daemon):
    """Return the milliseconds for which the connector sleeps in each step, while a hit comes from a disk."""
    length = 1 << 19
    run_prompt(engine, length)
    kvloom.Admin(daemon.address).clear(tier="memory")
    engine.llm.reset_prefix_cache()
    engine.add(100, 100_000, seed=1)
    for _ in range(20):
        engine.step()
    engine.add(length, 1, seed=0)
    waits = []
    while len(engine.scheduler.running) == 1 and not engine.scheduler.kv_cache_manager.usage > 0.1:
        seconds = engine.step()
        waits.append((seconds["connector wall"] - seconds["connector"]) * 1e3)
        time.sleep(0.002)  # a forward pass
    return {"steps": len(waits), "first": round(waits[0], 3), "median later": round(statistics.median(waits[1:]), 3)}


def save_model(folder):
    sizes = {"hidden_size": 8, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1 << 21}
    LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=128_256, **sizes).save_pretrained(folder)
    save_file({"nothing": torch.zeros(1)}, folder / "model.safetensors")


def measure(folder, work, pool_tokens, batch_tokens):
    """Return what `work` gives for an engine with the connector, and one without."""
    daemon = Daemon(f"{folder}/socket", "--memory", "128MiB", "--chunk-size", 256)
    try:
        with contextlib.closing(Engine(folder, daemon.address, pool_tokens, batch_tokens)) as engine:
            return work(engine, Engine(folder, None, pool_tokens, batch_tokens))
    finally:
        daemon.stop()


def main():
    decodes = {}
    prefills = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "model"
        save_model(folder)
        for length in (1 << 10, 1 << 14, 1 << 17):
            pool_tokens = REQUESTS * (length + 2048)
            decodes[length] = measure(folder, functools.partial(decode, length=length), pool_tokens, 1 << 17)
        for length in (1 << 18, 1 << 19, 1 << 20):
            prefills[length] = measure(folder, functools.partial(prefill, length=length), length + 4096, 8192)
        daemon = Daemon(f"{name}/socket", "--memory", "128MiB", "--chunk-size", 256, "--disk", f"{name}/kv")
        try:
            with contextlib.closing(Engine(folder, daemon.address, 1 << 20, 8192)) as engine:
                waits = prefetch(engine, daemon)
        finally:
            daemon.stop()
    met = {
        "decode": all(step["connector"] <= DECODE_TARGET_MS for step in decodes.values()),
        "prefill": prefills[1 << 20]["connector"] <= PREFILL_TARGET_SECONDS,
        "prefetch": waits["median later"] < 0.1,
    }
    figures = {"decode, ms a step": decodes, "prefill, s": prefills, "wait during a prefetch, ms": waits, "met": met}
    print(json.dumps(figures, indent=2))
    return all(met.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
