"""Run one scenario in real vLLM with the connector, and print its result as a line of JSON. It uses no network.

    PYTHONPATH=src:tests python -m gpu_check.vllm_checks dense

The models have random weights. Small scenarios can share a GPU: each takes at most a fifth of it, or about 2 GiB
with --small-pool. `speed` and `blend_speed` need it for themselves.
"""

import argparse
import contextlib
import fcntl
import json
import math
import mmap
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvloom.client.rpc import read_hello
from kvloom.config import unset_settings_variables
from kvloom.core.users import connect_unix

ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}

SMALL = {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 8192}
SMALL |= {"initializer_range": 0.05}  # so that attention is far from uniform, and wrong KV shows
LLAMA = SMALL | {"model_type": "llama"}
GEMMA3 = SMALL | {"model_type": "gemma3_text", "sliding_window": 512, "query_pre_attn_scalar": 128}
GEMMA3 |= {"tie_word_embeddings": False}
QWEN35 = SMALL | {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LFM2 = SMALL | {"model_type": "lfm2", "num_attention_heads": 4, "layer_types": ["conv", "conv", "full_attention"] * 2}
LFM2 |= {"conv_dim": 512, "block_dim": 512, "block_ff_dim": 1024}
LLAMA_8B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 131_072}
LLAMA_8B |= {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 500_000.0}

CHUNK_SIZE = 256
SMALL_POOL_BYTES = 32 << 20
MAX_ERROR = 0.1  # of log-probabilities: bfloat16 kernels differ by about 0.01 with a batch's shape, wrong KV by 0.3
COLD = {"kvloom.skip_load": True, "kvloom.skip_save": True}
NO_SAVE = {"max_offload_tokens": 0}  # vLLM's own offloading knows this one too
EXACT = {"kvloom.exact": True}


class Engine:
    """vLLM's `LLM`, and what a scenario has found so far."""

    def __init__(self, folder, is_rehearsal):
        self.folder = folder
        self.is_rehearsal = is_rehearsal
        self.address = str(folder / "kvloom.sock")
        self.result = {"failed": []}
        self.llm = None
        self.daemon = None
        self._random = np.random.default_rng(0)

    def expect(self, claim, is_true):
        if not is_true:
            self.result["failed"].append(claim)

    def note(self, **findings):
        """Add to the result, and log it at once, in case the engine hangs later."""
        self.result |= findings
        print("found", json.dumps(findings), file=sys.stderr, flush=True)

    def new_tokens(self, length):
        return self._random.integers(10, SMALL["vocab_size"], length).tolist()

    def generate(self, prompts, params=None, max_tokens=8, logprobs=20):
        from vllm import SamplingParams

        options = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": logprobs}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params}, **options)
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def timed(self, prompts, params=None, max_tokens=1):
        """Return the milliseconds that `prompts` take with an empty prefix cache in vLLM, and the first's output."""
        self.forget()
        started = time.perf_counter()
        outputs = self.generate(prompts, params, max_tokens, logprobs=None)
        return round(1000 * (time.perf_counter() - started), 1), outputs[0]

    def forget(self):
        """Empty vLLM's own prefix cache. vLLM refuses while a save still has its blocks."""
        wait_until(self.llm.reset_prefix_cache, "vLLM's prefix cache could not be reset")

    def spoil(self):
        """Forget, and overwrite the blocks that were in use, so that a load that copies nothing cannot pass."""
        self.forget()
        self.generate([self.new_tokens(2000) for _ in range(4)], COLD, max_tokens=1)
        self.forget()

    def counts(self, name):
        """Return those of a metric's values that are not 0, by their own labels."""
        return {
            "/".join(v for k, v in metric.labels.items() if k not in ("model_name", "engine")): metric.value
            for metric in self.llm.get_metrics()
            if metric.name == name and metric.value
        }

    def start_daemon(self):
        command = [sys.executable, "-m", "kvloom", "server", "--listen", self.address]
        self.daemon = subprocess.Popen([*command, "--http", "off", "--memory", "1GiB"])
        wait_until(self._is_listening, "the daemon did not start")

    def kill_daemon(self):
        if self.daemon:
            self.daemon.kill()
            self.daemon.wait()

    def zero_arena(self):
        with (
            connect_unix(self.address, 5) as connection,
            read_hello(connection) as (_, arena_fd),
            mmap.mmap(arena_fd, 0) as arena,
        ):
            np.frombuffer(arena, np.uint8).fill(0)

    def _is_listening(self):
        with contextlib.suppress(OSError), connect_unix(self.address, 5):
            return True
        return False


def wait_until(condition, complaint, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(complaint)
        time.sleep(0.05)


def reply(output):
    return (output.kv_transfer_params or {}).get("kvloom") or {}


def steps(output):
    """Return the log-probabilities of the likeliest tokens, for each generated token."""
    return [{token: entry.logprob for token, entry in step.items()} for step in output.outputs[0].logprobs]


def error(got, wanted):
    """Return the mean difference of two steps. A token that one of them lacks counts as its least likely."""
    differences = [
        abs(got.get(token, min(got.values())) - wanted.get(token, min(wanted.values()))) for token in got | wanted
    ]
    return round(statistics.fmean(differences), 4)


def hit(engine):
    """A hit in kvloom gives the bits of a hit of the same length in vLLM's own prefix cache."""
    unit = math.lcm(CHUNK_SIZE, engine.llm.llm_engine.vllm_config.cache_config.block_size)
    length = 2048 // unit * unit or 2048
    prompt = engine.new_tokens(length + 10)
    (cold,) = engine.generate([prompt])
    (own,) = engine.generate([prompt], COLD)
    engine.spoil()
    (loaded,) = engine.generate([prompt])
    cached = {"cold": cold.num_cached_tokens, "own": own.num_cached_tokens, "kvloom": loaded.num_cached_tokens}
    is_bitwise = steps(loaded) == steps(own)
    hit_error = error(steps(loaded)[0], steps(cold)[0])
    engine.note(cached=cached, reply=reply(loaded), bitwise=is_bitwise, error_to_cold=hit_error)
    engine.expect("the hit is kvloom's", reply(loaded).get("exact_tokens") == cached["kvloom"] > 0 == cached["cold"])
    engine.expect("the hit is as long as vLLM's own", cached["kvloom"] == cached["own"])
    engine.expect("the hit gives the bits of vLLM's own", is_bitwise)
    engine.expect("the hit is close to a cold run", hit_error < MAX_ERROR)


def crowd(engine, name):
    """Serve many requests at once, twice, so that loads and saves overlap decoding. Check their last steps."""
    count, generated = (8, 100) if engine.is_rehearsal else (16, 200)
    old = [engine.new_tokens(520 + 37 * number) for number in range(count)]
    new = [engine.new_tokens(len(prompt)) for prompt in old]
    outputs = engine.generate(old, max_tokens=generated)
    engine.spoil()
    outputs += engine.generate([prompt for pair in zip(old, new, strict=True) for prompt in pair], max_tokens=generated)
    check_outputs(engine, name, outputs)
    engine.expect(f"{name}: requests hit", engine.result[name]["loaded_tokens"] > 0)


def check_outputs(engine, name, outputs):
    """Compare each output's last step with a cold prefill of all that came before it, and with a hit on that."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]] for output in outputs]
    engine.forget()
    wanted = engine.generate(texts, COLD, max_tokens=1)
    engine.spoil()
    again = engine.generate(texts, max_tokens=1)
    findings = {"requests": len(outputs)}
    for prefix, answers in (("", outputs), ("again_", again)):
        errors = [error(steps(got)[-1], steps(cold)[0]) for got, cold in zip(answers, wanted, strict=True)]
        findings[f"{prefix}loaded_tokens"] = sum(reply(answer).get("exact_tokens", 0) for answer in answers)
        findings[f"{prefix}worst_error"] = max(errors)
        engine.expect(f"{name}: {prefix}worst_error is small", all(value < MAX_ERROR for value in errors))
    engine.note(**{name: findings})


def wrong_kv(engine):
    """The negative control: with the daemon's RAM zeroed, a hit is far from a cold run."""
    prompt = engine.new_tokens(2058)
    (cold,) = engine.generate([prompt])
    engine.forget()
    engine.zero_arena()
    (wrong,) = engine.generate([prompt])
    engine.note(error_of_wrong_kv=error(steps(wrong)[0], steps(cold)[0]))
    engine.expect("wrong KV is noticed", wrong.num_cached_tokens and engine.result["error_of_wrong_kv"] > MAX_ERROR)


def exact(engine):
    hit(engine)
    crowd(engine, "crowd")
    wrong_kv(engine)


def kill(engine):
    """The daemon dies among loads and saves. No answer is wrong, and a new daemon is used."""
    hit(engine)
    count = 8 if engine.is_rehearsal else 48
    old = [engine.new_tokens(1100) for _ in range(count)]
    engine.generate(old, max_tokens=1)
    engine.spoil()

    from vllm import SamplingParams

    core = engine.llm.llm_engine
    sampling = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, detokenize=False, logprobs=20)
    for number, prompt in enumerate(old):
        core.add_request(f"old {number}", {"prompt_token_ids": prompt}, sampling)
        core.add_request(f"new {number}", {"prompt_token_ids": engine.new_tokens(1100)}, sampling)
        if number == count // 2:
            engine.kill_daemon()
    outputs = []
    while core.has_unfinished_requests():
        outputs += [output for output in core.step() if output.finished]
    engine.expect("every request finishes", len(outputs) == 2 * count)
    engine.expect("the death is counted", engine.counts("vllm:kvloom_faults"))
    engine.start_daemon()

    def hits():
        prompt = engine.new_tokens(300)
        return [engine.timed([prompt])[1].num_cached_tokens for _ in range(2)][-1]

    wait_until(hits, "the engine did not use the new daemon")
    check_outputs(engine, "killed", outputs)


def shuffled_passages(engine, count, length):
    """Store passages. Return a function that makes a prompt of them, in a new order and among new tokens."""
    passages = [engine.new_tokens(length) for _ in range(count)]
    engine.generate(passages, EXACT, max_tokens=1)
    engine.forget()
    orders = np.random.default_rng(1)

    def prompt():
        middle = [token for number in orders.permutation(count) for token in passages[number]]
        return engine.new_tokens(32) + middle + engine.new_tokens(32)

    return prompt


def blend(engine):
    """A ratio of 1 gives a full prefill's answer. The default ratio recomputes less, and its answer differs."""
    new_prompt = shuffled_passages(engine, 4, 512)
    for name, params in (("ratio_1", {"kvloom.blend_ratio": 1}), ("default_ratio", {})):
        prompt = new_prompt()
        engine.spoil()
        (blended,) = engine.generate([prompt], params | {"kvloom.skip_save": True})
        engine.forget()
        (cold,) = engine.generate([prompt], COLD)
        engine.note(**{name: reply(blended) | {"error": error(steps(blended)[0], steps(cold)[0])}})
        engine.expect(f"{name}: all passages are blended", reply(blended).get("blended_tokens") == 2048)
    whole, part = engine.result["ratio_1"], engine.result["default_ratio"]
    engine.expect("a ratio of 1 is a full prefill", whole["error"] < MAX_ERROR)
    engine.expect(
        "the default ratio reuses KV", 0 < part["recomputed_tokens"] < 1024 and part["error"] > whole["error"]
    )


def speed(engine):
    """TTFT in milliseconds: cold, cold while saving, and of a hit. Then whole batches, with and without saving."""
    scale = 16 if engine.is_rehearsal else 1
    for length in (10_000 // scale, 32_000 // scale + 10):
        times = {"cold": [], "saving": [], "hit": []}
        for _ in range(3):  # the first round warms up
            prompt = engine.new_tokens(length)
            times["cold"].append(engine.timed([prompt], NO_SAVE)[0])
            times["saving"].append(engine.timed([prompt])[0])
            for _ in range(2):
                milliseconds, output = engine.timed([prompt])
                times["hit"].append(milliseconds)
        sooner = round(statistics.median(times["cold"]) / statistics.median(times["hit"]), 2)
        engine.note(**{f"ttft_{length}": times | {"cached": output.num_cached_tokens, "sooner": sooner}})
        engine.expect(f"{length} tokens hit", output.num_cached_tokens >= length - CHUNK_SIZE)

    # In the first, each sequence completes a chunk while it decodes. In the second, the prompts are saved too.
    for name, length, generated in (("decode", 200, 128), ("prefill_and_decode", 2048, 64)):
        times = {"not_saving": [], "saving": []}
        for _ in range(3):
            for key, params in (("not_saving", NO_SAVE), ("saving", None)):
                prompts = [engine.new_tokens(length // scale) for _ in range(16)]
                times[key].append(engine.timed(prompts, params, generated // scale)[0])
        slowdown = round(statistics.median(times["saving"]) / statistics.median(times["not_saving"]) - 1, 4)
        engine.note(**{name: times | {"slowdown": slowdown}})


def blend_speed(engine):
    """TTFT in milliseconds, for reordered passages: cold, and blended at the default ratio."""
    length = 64 if engine.is_rehearsal else 1024
    for count in (8, 32):
        new_prompt = shuffled_passages(engine, count, length)
        times = {"cold": [], "blend": []}
        for _ in range(3):  # the first round warms up
            prompt = new_prompt()
            times["cold"].append(engine.timed([prompt], COLD)[0])
            milliseconds, output = engine.timed([prompt], {"kvloom.skip_save": True})
            times["blend"].append(milliseconds)
        sooner = round(statistics.median(times["cold"]) / statistics.median(times["blend"]), 2)
        engine.note(**{f"ttft_{count * length}": times | {"reply": reply(output), "sooner": sooner}})
        engine.expect(f"{count} passages are blended", reply(output).get("blended_tokens") == count * length)


@dataclass
class Scenario:
    run: Callable[[Engine], None]
    model: dict
    settings: dict = field(default_factory=dict)  # kvloom's
    arguments: dict = field(default_factory=dict)  # vLLM's


SCENARIOS = {
    "dense": Scenario(exact, LLAMA),
    "layerwise": Scenario(exact, LLAMA, {"layerwise": True}, {"async_scheduling": False}),
    "server": Scenario(exact, LLAMA, {"transfer": "server"}),
    "fp8": Scenario(exact, LLAMA, arguments={"kv_cache_dtype": "fp8"}),
    "window": Scenario(exact, GEMMA3),
    "hybrid": Scenario(exact, QWEN35, arguments={"gdn_prefill_backend": "triton"}),
    "conv": Scenario(exact, LFM2),  # a hybrid whose kernels need no tuning
    "kill": Scenario(kill, LLAMA),
    "blend": Scenario(blend, LLAMA, {"blend": True}),
    "speed": Scenario(speed, LLAMA_8B),
    "blend_speed": Scenario(blend_speed, LLAMA_8B, {"blend": True}, {"gpu_memory_utilization": 0.7}),
}


def save_model(folder, shape, with_weights):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**shape, dtype="bfloat16")
    if with_weights:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    else:
        config.save_pretrained(folder)


def engine_arguments(engine, scenario, args):
    """Write the model, and return the arguments of `LLM`."""
    is_large = scenario.model is LLAMA_8B and not args.rehearse
    shape = LLAMA if scenario.model is LLAMA_8B and args.rehearse else scenario.model
    # In a process of its own, because vLLM forks this one, which must not have started torch's threads or CUDA.
    writer = multiprocessing.get_context("fork").Process(
        target=save_model, args=(engine.folder / "model", shape, not is_large)
    )
    writer.start()
    writer.join()
    assert writer.exitcode == 0, "the model could not be written"

    memory = 16 << 30 if is_large else 1 << 30
    settings = {"memory": memory, "listen": engine.address}
    if scenario.run is kill:
        engine.start_daemon()
        settings = {"address": engine.address}
    connector, settings = "KVLoomConnector", settings | scenario.settings | args.settings
    if args.peer:
        connector, settings = "OffloadingConnector", {"cpu_bytes_to_use": memory} | args.settings
    arguments = {
        "model": str(engine.folder / "model"),
        "kv_transfer_config": {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": settings},
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "max_num_seqs": 32,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},  # torch.compile is slow to start
    }
    if is_large:
        arguments |= {"load_format": "dummy", "max_model_len": 33_000}
    else:
        arguments |= {"max_model_len": 2560, "max_num_batched_tokens": 4096, "gpu_memory_utilization": 0.2}
    arguments |= scenario.arguments
    if args.small_pool or args.rehearse:
        arguments |= {"kv_cache_memory_bytes": SMALL_POOL_BYTES, "gpu_memory_utilization": 0.02}
    if args.rehearse:
        arguments |= {"enforce_eager": True}
    return arguments | args.engine_args


@contextlib.contextmanager
def gpu_memory_at_rest():
    """vLLM sizes its KV cache by what the whole GPU has free. So no other scenario may do that, or end, meanwhile."""
    with open(Path(tempfile.gettempdir(), f"kvloom-vllm-checks-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough, because vLLM's forks have the file too


def run(engine, scenario, args):
    from vllm import LLM

    arguments = engine_arguments(engine, scenario, args)
    with contextlib.nullcontext() if "kv_cache_memory_bytes" in arguments else gpu_memory_at_rest():
        started = time.monotonic()
        engine.llm = LLM(**arguments)
    config = engine.llm.llm_engine.vllm_config
    engine.note(
        start_seconds=round(time.monotonic() - started, 1),
        extensible=config.cache_config.enable_extensible_kv_cache,
        blocks=config.cache_config.num_gpu_blocks,
        block_size=config.cache_config.block_size,
        async_scheduling=config.scheduler_config.async_scheduling,
    )
    scenario.run(engine)
    engine.note(
        preemptions=sum(engine.counts("vllm:num_preemptions").values()),
        faults=engine.counts("vllm:kvloom_faults"),
        bypasses=engine.counts("vllm:kvloom_bypasses"),
    )
    engine.expect("there are no faults", scenario.run is kill or not engine.result["faults"])
    engine.expect("the connector has no errors", not {"error", "disabled"} & engine.result["bypasses"].keys())
    if args.small_pool and scenario.run is exact and scenario.model is LLAMA:
        engine.expect("requests are preempted", engine.result["preemptions"])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--engine-args", type=json.loads, default={}, metavar="JSON", help="more for vLLM's LLM")
    parser.add_argument("--settings", type=json.loads, default={}, metavar="JSON", help="more for the connector")
    parser.add_argument("--small-pool", action="store_true", help="a plain KV cache so small that vLLM preempts")
    parser.add_argument("--peer", action="store_true", help="run `speed` with vLLM's OffloadingConnector")
    parser.add_argument("--rehearse", action="store_true", help="run at a small size, for vLLM's CPU build")
    args = parser.parse_args()
    if args.peer and args.scenario != "speed":
        parser.error("--peer is for `speed`")
    if args.small_pool and SCENARIOS[args.scenario].model is LLAMA_8B:
        parser.error("--small-pool is for the small models")
    return args


def main():
    args = parse_arguments()
    unset_settings_variables()
    os.environ.update(ENVIRONMENT)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(Path(folder), args.rehearse)
        try:
            run(engine, SCENARIOS[args.scenario], args)
        except Exception as exception:  # noqa: BLE001 (what was found before it is still reported)
            traceback.print_exc()
            engine.expect(repr(exception), False)
        is_ok = not engine.result["failed"]
        summary = {"scenario": args.scenario, "ok": is_ok, "seconds": round(time.monotonic() - started, 1)}
        print(json.dumps(summary | engine.result), file=results, flush=True)
        if engine.llm:
            with gpu_memory_at_rest():
                engine.llm.llm_engine.engine_core.shutdown()
        engine.kill_daemon()
    return 0 if is_ok else 1


if __name__ == "__main__":
    sys.exit(main())
