"""Each codec on a real model's KV in bfloat16: its size on disk, its speed, and what it does to the next tokens."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from kvloom.cli.bench import squad
from kvloom.cli.bench.demo import load, load_model
from kvloom.cli.bench.harness import expect, timed
from kvloom.client.cache import Cache
from kvloom.core.keys import LOSSLESS, LOSSY
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt
from kvloom.engines.transformers.buffers import Buffers
from kvloom.engines.transformers.probe import CACHE_ARGUMENT

CACHED, FOLLOWING = 768, 64  # tokens


@torch.no_grad()
def measure(name: str, paragraphs: list[squad.Paragraph], prompts: int, say: Callable[[str], object]) -> dict[str, Any]:
    say(f"loading {name}")
    model, tokenizer = load_model(name), load(transformers.AutoTokenizer, name)
    config, length = model.config.get_text_config(), CACHED + FOLLOWING
    ids = tokenizer.encode("\n\n".join(one.context for one in paragraphs[: 200 * prompts]), verbose=False)
    if len(ids) < prompts * length:
        raise ValueError(f"{prompts} prompts need {prompts * length} tokens of text, but the file has {len(ids)}")
    shape = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    wide, narrow = Model("codecs", *shape, torch.float32), Model("codecs", *shape, torch.bfloat16)
    rows = {codec: defaultdict[str, list[float]](list) for codec in ("none", LOSSLESS, *LOSSY)}
    for number, tokens in enumerate(torch.tensor(ids[: len(ids) // prompts * prompts]).view(prompts, -1)[:, :length]):
        say(f"prompt {number + 1} of {prompts}")
        computed, kv = Buffers.empty(wide, [0], length), Buffers.empty(narrow, [0], length)
        model(tokens[None, :CACHED], logits_to_keep=1, **{CACHE_ARGUMENT: computed.as_cache(0)})
        _copy(computed, kv)
        seen = {}
        for codec, row in rows.items():
            _copy(_through_disk(kv, narrow, Prompt(tokens[:CACHED]), codec, row), computed)
            logits = model(tokens[None, CACHED:], **{CACHE_ARGUMENT: computed.as_cache(CACHED)}).logits[0]
            seen[codec] = logits.double().log_softmax(-1)
            row["kl"].append(float((seen["none"].exp() * (seen["none"] - seen[codec])).sum(-1).mean()))
            row["smaller"].append(rows["none"]["bytes"][-1] / row["bytes"][-1])
    return {
        codec: {"smaller": statistics.mean(row["smaller"]), "kl": statistics.mean(row["kl"]), "most_kl": max(row["kl"])}
        | {f"{way}_gb_per_s": rows["none"]["bytes"][0] / min(row[way]) / 1e9 for way in ("write", "read")}
        for codec, row in rows.items()
    }


def _through_disk(kv: Buffers, model: Model, prompt: Prompt, codec: str, row: dict[str, list[float]]) -> Buffers:
    loaded = Buffers.empty(model, [0], CACHED)
    memory = 2 * sum(side.nbytes for pair in kv.pairs for side in pair)
    with (
        tempfile.TemporaryDirectory() as disk,
        Cache(model, memory=memory, disk=disk, codec=codec, timeout=60) as cache,
    ):
        row["write"].append(timed(lambda: (cache.store(prompt, kv.pages(), [0], tiers=["disk"]), cache.flush())))
        row["bytes"].append(sum(path.stat().st_size for path in Path(disk).rglob("*.safetensors")))
        expect("lookup", cache.lookup(prompt).tiers, {"disk": CACHED})
        row["read"].append(timed(lambda: expect("load", bool(cache.retrieve(prompt, loaded.pages(), [0]).all()), True)))
    return loaded


def _copy(source: Buffers, target: Buffers) -> None:
    for ours, theirs in zip(source.pairs, target.pairs, strict=True):
        for side, other in zip(ours, theirs, strict=True):
            other[:, :, :CACHED] = side[:, :, :CACHED]
