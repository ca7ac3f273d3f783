"""What a request sees, on random weights of Llama-3.1-8B's shape."""

import functools
import gc
import itertools
import statistics
import time

import torch

import kvloom
from kvloom.cli.bench.harness import expect, random_tokens, timed
from kvloom.client.copy import streams

from gpu_check.paged_llama import BLOCK_SIZE, PagedLlama, capture
from gpu_check.rig import repeating

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
MAX_ERROR = 0.2  # of logits: bfloat16 kernels differ by shape, and wrong KV gives about 1


def shape_of(rig):
    return LLAMA_8B if rig.full_size else SMALL


def random_ids(rig, *size):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, shape_of(rig)["vocab_size"], size, generator=generator).to(rig.device)


def logit_error(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def median_run(work, repeats):
    """Return the median seconds of `work` after one warm-up, and its last result."""
    results = [work()]
    seconds = [timed(lambda: results.append(work())) for _ in range(repeats)]
    return statistics.median(seconds), results[-1]


def first_token(rig):
    """A prompt of 10,000 tokens whose whole chunks hit: the lookup, the load, the rest of the prompt and the logits."""
    tokens = 10_000 if rig.full_size else 144
    llama = PagedLlama(shape_of(rig), tokens, rig.device)
    cache = rig.cache.for_model(llama.model)
    ids = random_ids(rig, 1, tokens)
    token_list = ids[0].tolist()
    blocks = list(range(llama.pages.num_blocks))
    cold, wanted = median_run(lambda: llama.forward(ids).cpu(), rig.repeats)
    loaded = cache.store(kvloom.Prompt(token_list), llama.pages, blocks)
    hidden = llama.embed(ids[:, loaded:])
    layers = [capture(functools.partial(llama.run_layer, n, hidden, loaded), rig.device) for n in llama.pages.layers]

    def whole(prompt):
        cache.retrieve(prompt, llama.pages, blocks)
        return layers

    def by_layer(prompt):
        return (layers[step.layer] for step in cache.retrieve_layers(prompt, llama.pages, blocks))

    def answer(load):
        for pool in llama.pools:
            pool.zero_()
        hidden.copy_(llama.embed(ids[:, loaded:])).cpu()
        started = time.perf_counter()
        prompt = kvloom.Prompt(token_list)
        with cache.lookup(prompt):
            for run_layer in load(prompt):
                run_layer()
        logits = llama.logits(hidden).cpu()
        return time.perf_counter() - started, logit_error(logits, wanted)

    results = {}
    for name, load in (("default", whole), ("layerwise", by_layer)):
        runs = [answer(load) for _ in range(1 + rig.repeats)][1:]
        seconds = statistics.median(seconds for seconds, _ in runs)
        results[name] = {"hit_s": seconds, "times_sooner": cold / seconds, "logit_error": max(e for _, e in runs)}
    unloaded_error = answer(lambda prompt: layers)[1]
    right = all(result["logit_error"] < MAX_ERROR < unloaded_error for result in results.values())
    ok = right and rig.meets(results["default"]["times_sooner"] >= 10)
    return {"ok": ok, "target": "10 times sooner", "cold_s": cold, "logit_error_unloaded": unloaded_error, **results}


def decode(rig):
    """Steps of 16 sequences of 2,048 tokens, alone and while another thread stores 8,192 tokens at a time."""
    sequences = 16 if rig.full_size else 2
    context = 2048 if rig.full_size else 64
    stored = 8192 if rig.full_size else 64
    steps = 100 if rig.full_size else 2
    llama = PagedLlama(shape_of(rig), sequences * context, rig.device)
    cache = rig.cache.for_model(llama.model)
    ids = random_ids(rig, sequences, 1)
    step = capture(lambda: llama.forward(ids, context - 1), rig.device)
    prefill_seconds, _ = median_run(lambda: llama.forward(random_ids(rig, 1, stored)).cpu(), 1)
    seeds = itertools.count(1 << 20)
    side_stream = rig.runtime.Stream()  # so that the stores do not wait for the steps
    sampled_ids = torch.empty(ids.shape, dtype=ids.dtype, pin_memory=ids.is_cuda)

    def run_steps():
        # As in vLLM, a step is queued before the host waits for the last one's tokens, which go to page-locked memory.
        # A copy to other memory would wait inside the driver, and so hold up the stores.
        last_step = streams.record_event(rig.device)
        for _ in range(steps):
            step()
            sampled_ids.copy_(ids, non_blocking=True)
            this_step = streams.record_event(rig.device)
            last_step.synchronize()
            last_step = this_step
        last_step.synchronize()

    def store(period):
        due = time.perf_counter() + period
        prompt = kvloom.Prompt(random_tokens(stored, next(seeds)))
        with rig.runtime.stream(side_stream):
            expect("store", cache.store(prompt, llama.pages, range(stored // BLOCK_SIZE)), stored)
        time.sleep(max(due - time.perf_counter(), 0))

    results = {}
    for name, period in (("without a pause", 0), ("as fast as a prefill", prefill_seconds)):
        ratios = []
        periods = []
        for _ in range(min(rig.repeats, 3)):
            alone = timed(run_steps)
            with repeating(functools.partial(store, period)) as seconds:
                ratios.append(timed(run_steps) / alone)
            periods += seconds
        size = stored * len(llama.layers) * llama.pages.num_heads * llama.pages.token_bytes
        results[name] = {"slower": statistics.median(ratios) - 1, "gb_per_s": size / statistics.mean(periods) / 1e9}
    ok = rig.meets(all(result["slower"] < 0.02 for result in results.values()))
    return {"ok": ok, "target": "under 0.02 slower", "step_ms": 1e3 * alone / steps, **results}


@functools.lru_cache(1)
def transformers_model(rig):
    import transformers

    gc.collect()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape_of(rig), max_position_embeddings=65_536)
    with rig.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def first_logits(model, ids, **options):
    output = model.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, **options)
    return output.logits[0].cpu()


def open_cached_model(rig, **settings):
    from kvloom.engines.transformers import CachedModel

    kvloom.Admin(rig.daemon.address).clear(all=True)  # or earlier checks' entries would compete for the arena
    cached = CachedModel(transformers_model(rig), address=rig.daemon.address, **settings)
    rig.wait_until_locked(cached)
    return cached


def transformers(rig):
    """`CachedModel`, with a hit of 32,768 tokens."""
    tokens = rig.tokens if rig.full_size else 256
    ids = random_ids(rig, 1, tokens + 12)
    cold, wanted = median_run(lambda: first_logits(transformers_model(rig), ids), 2)
    with open_cached_model(rig) as cached:
        first_logits(cached, ids)
        seconds, got = median_run(lambda: first_logits(cached, ids), rig.repeats)
        loaded = cached.last.exact_tokens
    error = logit_error(got, wanted)
    ok = loaded == tokens and error < MAX_ERROR and rig.meets(cold >= 10 * seconds)
    figures = {"cold_s": cold, "hit_s": seconds, "times_sooner": cold / seconds, "logit_error": error}
    return {"ok": ok, "target": "10 times sooner", **figures}


def time_blend(rig, tokens, ratio):
    """Blend passages of 1,024 tokens in the reverse of the order that they were seen in, and compare with a prefill."""
    ids = random_ids(rig, 1, tokens + 17)
    passages = ids[:, :-17].split(1024 if rig.full_size else tokens // 4, 1)
    prompt = torch.cat([ids[:, -17:-12], *reversed(passages), ids[:, -12:]], 1)
    repeats = min(rig.repeats, 3)
    cold, wanted = median_run(lambda: first_logits(transformers_model(rig), prompt), repeats)
    with open_cached_model(rig, blend=True, blend_ratio=ratio) as cached:
        for passage in passages:
            cached.warm(passage)
        seconds, got = median_run(functools.partial(first_logits, cached, prompt, skip_save=True), repeats)
        expect("blend", cached.last.blended_tokens, tokens)
    return {"cold_s": cold, "blend_s": seconds, "times_sooner": cold / seconds, "logit_error": logit_error(got, wanted)}


def blend(rig):
    """`CachedModel`, on reordered passages. Random weights say nothing of quality."""
    lengths = (8192, 32_768) if rig.full_size else (256,)
    control = time_blend(rig, lengths[0], ratio=1)
    results = {f"{tokens} tokens": time_blend(rig, tokens, ratio=0.15) for tokens in lengths}
    is_fast = all(result["times_sooner"] >= 3 for result in results.values())
    ok = control["logit_error"] < MAX_ERROR and rig.meets(is_fast)
    return {"ok": ok, "target": "a full prefill at ratio 1, and 3 times sooner at 0.15", "ratio 1": control, **results}


CHECKS = {"first_token": first_token, "decode": decode, "transformers": transformers, "blend": blend}
