"""What blending costs in quality and gains in time: each prompt cold, and then with each selector and ratio."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers

from kvloom.cli.bench import squad
from kvloom.cli.bench.blend_engines import ENGINES, Engine, Reply, Setting
from kvloom.cli.bench.demo import kv_bytes, load
from kvloom.core import host

RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Workload:
    prompts: int
    passages: int
    inside: bool  # passages are first seen within another prompt, and not on their own
    seed: int


def measure(
    engine_name: str,
    model: str,
    paragraphs: list[squad.Paragraph],
    workload: Workload,
    settings: Sequence[Setting],
    say: Callable[[str], object],
) -> dict[str, Any]:
    say(f"loading {model}")
    tokenizer, config = load(transformers.AutoTokenizer, model), load(transformers.AutoConfig, model).get_text_config()
    cases = squad.make_cases(tokenizer, paragraphs, workload.prompts, workload.passages, workload.seed)
    longest = max(len(case.tokens) for case in cases)
    if longest + 16 > config.max_position_embeddings:
        raise ValueError(f"a prompt has {longest} tokens, too many for {model}; use fewer passages")
    memory = min(kv_bytes(config, sum(len(case.tokens) for case in cases)), host.available_memory() // 8)
    rows: dict[Setting | None, list[dict[str, float]]] = {setting: [] for setting in (None, *settings)}
    with contextlib.ExitStack() as stack:
        engine = ENGINES[engine_name](model, memory, stack)
        for number, case in enumerate(cases):
            say(f"prompt {number + 1} of {len(cases)}")
            warm(engine, case, workload.inside)
            cold = engine.ask(case.tokens, None, None)
            for setting in [None, *random.Random(number).sample(list(settings), len(settings))]:
                reply = engine.ask(case.tokens, setting, cold.tokens) if setting else cold
                said = tokenizer.decode(reply.tokens, skip_special_tokens=True)
                rows[setting].append(_compare(reply, cold, len(case.tokens)) | {"f1": squad.f1(said, case.answers)})
    results = [
        {"selector": selector, "ratio": ratio, **_summary(rows[None if ratio is None else (selector, ratio)])}
        for selector, ratio in (("full prefill", None), *settings)
    ]
    tokens = float(np.mean([len(case.tokens) for case in cases]))
    return {"engine": engine_name, "model": model, "prompts": len(cases), "prompt_tokens": tokens, "results": results}


def warm(engine: Engine, case: squad.Case, inside: bool) -> None:
    if inside:  # in reverse, so that each passage has other text before it
        engine.warm(
            [token for part in (case.head, case.question[:8], *case.passages[::-1], case.question) for token in part]
        )
    else:
        for part in (case.head + case.question, *case.passages):
            engine.warm(part)


def _compare(reply: Reply, cold: Reply, tokens: int) -> dict[str, float]:
    """Token by token along the cold answer."""
    wanted, got = cold.logits.double().log_softmax(-1), reply.logits.double().log_softmax(-1)
    return {
        "kl": float((wanted.exp() * (wanted - got)).sum(-1).mean()),
        "top1": float((wanted.argmax(-1) == got.argmax(-1)).double().mean()),
        "first_token_ms": 1e3 * reply.first_token_s,
        "sooner": cold.first_token_s / reply.first_token_s,
        "blended": reply.blended / tokens,
        "recomputed": reply.recomputed / tokens,
    }


def _summary(rows: list[dict[str, float]]) -> dict[str, Any]:
    """Means over prompts, or medians of times. Intervals are the middle 95% of a bootstrap."""
    picks, summary = np.random.default_rng(0).integers(len(rows), size=(RESAMPLES, len(rows))), {}
    for name in rows[0]:
        values = np.array([row[name] for row in rows])
        middle: Any = np.median if name in ("first_token_ms", "sooner") else np.mean
        low, high = np.percentile(middle(values[picks], axis=1), [2.5, 97.5])
        summary[name] = {
            "value": float(middle(values)),
            "low": float(low),
            "high": float(high),
            "each": values.tolist(),
        }
    return summary
