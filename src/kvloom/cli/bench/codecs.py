"""`kvloom bench codecs`: each codec's size on disk, its speed, and its effect on a real model's next tokens.

The model runs in float32, and its KV is stored in bfloat16, as an engine would serve it.
"""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from kvloom.cli.bench import squad
from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS, expect, timed
from kvloom.cli.bench.real_model import load_model, load_tokenizer, mean_kl_divergence
from kvloom.cli.output import ReportProgress, Results
from kvloom.cli.tokenizing import Tokenizer
from kvloom.client.cache import Cache
from kvloom.core.keys import LOSSLESS_CODEC, LOSSY_CODECS
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt
from kvloom.engines.transformers.buffers import KVBuffers
from kvloom.engines.transformers.forward_pass import CACHE_ARGUMENT

NO_CODEC = "none"
CODECS = (NO_CODEC, LOSSLESS_CODEC, *LOSSY_CODECS)  # the first is the reference for the others
CACHED_TOKENS = 768
SCORED_TOKENS = 64  # they follow the cached ones
PROMPT_TOKENS = CACHED_TOKENS + SCORED_TOKENS
MAX_PARAGRAPHS_PER_PROMPT = 200


class _DiskRoundTrip(NamedTuple):
    """The cost of storing one prompt's KV with one codec, and of loading it."""

    disk_bytes: int
    write_seconds: float
    read_seconds: float


@torch.no_grad()
def measure(model_name: str, paragraphs: list[squad.Paragraph], num_prompts: int, progress: ReportProgress) -> Results:
    """Put each prompt's KV through each codec, and compare the model's next predictions with those for no codec."""
    progress(f"loading {model_name}")
    model = load_model(model_name)
    prompts = _cut_prompts(load_tokenizer(model_name), paragraphs, num_prompts)
    config = model.config.get_text_config()
    kv_shape = (config.num_hidden_layers, config.num_key_value_heads, config.head_dim)
    float32_model = Model("codecs", *kv_shape, torch.float32)
    bfloat16_model = Model("codecs", *kv_shape, torch.bfloat16)

    round_trips: dict[str, list[_DiskRoundTrip]] = defaultdict(list)
    divergences: dict[str, list[float]] = defaultdict(list)
    for number, tokens in enumerate(prompts, start=1):
        progress(f"prompt {number} of {num_prompts}")
        model_kv = KVBuffers.empty(float32_model, [0], PROMPT_TOKENS)
        original_kv = KVBuffers.empty(bfloat16_model, [0], PROMPT_TOKENS)
        model(tokens[None, :CACHED_TOKENS], logits_to_keep=1, **{CACHE_ARGUMENT: model_kv.as_cache(0)})
        _copy_cached_tokens(model_kv, original_kv)

        log_probs = {}
        for codec in CODECS:
            loaded_kv, round_trip = _store_and_load(original_kv, bfloat16_model, Prompt(tokens[:CACHED_TOKENS]), codec)
            round_trips[codec].append(round_trip)
            _copy_cached_tokens(loaded_kv, model_kv)
            output = model(tokens[None, CACHED_TOKENS:], **{CACHE_ARGUMENT: model_kv.as_cache(CACHED_TOKENS)})
            log_probs[codec] = output.logits[0].double().log_softmax(-1)
            divergences[codec].append(mean_kl_divergence(log_probs[NO_CODEC], log_probs[codec]))

    return {codec: _summarise(round_trips[codec], round_trips[NO_CODEC], divergences[codec]) for codec in CODECS}


def _cut_prompts(tokenizer: Tokenizer, paragraphs: list[squad.Paragraph], num_prompts: int) -> torch.Tensor:
    """Return token ids of the shape [prompt, token], from evenly spaced places in the text."""
    text = "\n\n".join(paragraph.context for paragraph in paragraphs[: num_prompts * MAX_PARAGRAPHS_PER_PROMPT])
    token_ids = tokenizer.encode(text, verbose=False)
    num_needed = num_prompts * PROMPT_TOKENS
    if len(token_ids) < num_needed:
        raise ValueError(f"{num_prompts} prompts need {num_needed} tokens of text, but the file has {len(token_ids)}")
    stride = len(token_ids) // num_prompts
    return torch.tensor(token_ids[: num_prompts * stride]).view(num_prompts, stride)[:, :PROMPT_TOKENS]


def _store_and_load(kv: KVBuffers, model: Model, prompt: Prompt, codec: str) -> tuple[KVBuffers, _DiskRoundTrip]:
    """Store the KV on disk with this codec, and return it as it loads from there."""
    loaded_kv = KVBuffers.empty(model, [0], CACHED_TOKENS)
    kv_bytes = sum(keys.nbytes + values.nbytes for keys, values in kv.layers)
    with (
        tempfile.TemporaryDirectory() as disk,
        Cache(model, memory=2 * kv_bytes, disk=disk, codec=codec, timeout=CALL_TIMEOUT_SECONDS) as cache,
    ):

        def write() -> None:
            cache.store(prompt, kv.pages(), [0], tiers=["disk"])
            cache.flush()

        def read() -> None:
            mask = cache.retrieve(prompt, loaded_kv.pages(), [0])
            expect("load", bool(mask.all()), True)

        write_seconds = timed(write)
        disk_bytes = sum(path.stat().st_size for path in Path(disk).rglob("*.safetensors"))
        expect("lookup", cache.lookup(prompt).tiers, {"disk": CACHED_TOKENS})
        read_seconds = timed(read)
    return loaded_kv, _DiskRoundTrip(disk_bytes, write_seconds, read_seconds)


def _copy_cached_tokens(source: KVBuffers, target: KVBuffers) -> None:
    for source_layer, target_layer in zip(source.layers, target.layers, strict=True):
        for source_tensor, target_tensor in zip(source_layer, target_layer, strict=True):
            target_tensor[:, :, :CACHED_TOKENS] = source_tensor[:, :, :CACHED_TOKENS]


def _summarise(
    round_trips: list[_DiskRoundTrip], raw_round_trips: list[_DiskRoundTrip], divergences: list[float]
) -> dict[str, float]:
    """Return one codec's figures. The bandwidths are of the uncompressed bytes, in the best run."""
    ratios = [raw.disk_bytes / encoded.disk_bytes for raw, encoded in zip(raw_round_trips, round_trips, strict=True)]
    raw_bytes = raw_round_trips[0].disk_bytes
    return {
        "smaller": statistics.mean(ratios),
        "kl": statistics.mean(divergences),
        "most_kl": max(divergences),
        "write_gb_per_s": raw_bytes / min(round_trip.write_seconds for round_trip in round_trips) / 1e9,
        "read_gb_per_s": raw_bytes / min(round_trip.read_seconds for round_trip in round_trips) / 1e9,
    }
