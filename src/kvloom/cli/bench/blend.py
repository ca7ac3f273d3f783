"""`kvloom bench blend`: what blending costs in answer quality, and what it gains in TTFT.

Each prompt is answered after a full prefill, and then with each selector and ratio, in a random order.
"""

import contextlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kvloom.cli.bench import squad
from kvloom.cli.bench.blend_engines import ANSWER_TOKENS, ENGINES, BlendEngine, BlendSetting, EngineAnswer
from kvloom.cli.bench.real_model import load_text_config, load_tokenizer, max_kv_bytes, mean_kl_divergence
from kvloom.cli.output import ReportProgress, Results
from kvloom.cli.tokenizing import Tokenizer
from kvloom.core import host

BOOTSTRAP_RESAMPLES = 2000
TIMING_METRICS = ("first_token_ms", "sooner")  # these are summarised by their median, and the others by their mean

Metrics = dict[str, float]  # of one answer


@dataclass(frozen=True, slots=True)
class BlendWorkload:
    """The prompts to answer."""

    num_prompts: int
    num_passages: int
    inside_other_prompt: bool  # the passages are cached as parts of another prompt, and not alone
    seed: int


def measure(
    engine_name: str,
    model_name: str,
    paragraphs: list[squad.Paragraph],
    workload: BlendWorkload,
    settings: Sequence[BlendSetting],
    progress: ReportProgress,
) -> Results:
    """Run the benchmark. The results have a row for the full prefill, and then one for each setting."""
    progress(f"loading {model_name}")
    tokenizer = load_tokenizer(model_name)
    config = load_text_config(model_name)
    prompts = squad.sample_prompts(
        tokenizer, paragraphs, num_prompts=workload.num_prompts, num_passages=workload.num_passages, seed=workload.seed
    )
    lengths = [len(prompt.tokens) for prompt in prompts]
    if max(lengths) + ANSWER_TOKENS > config.max_position_embeddings:
        raise ValueError(f"a prompt has {max(lengths)} tokens, too many for {model_name}; use fewer passages")
    memory_bytes = min(max_kv_bytes(config, sum(lengths)), host.available_memory() // 8)

    full_prefill_metrics: list[Metrics] = []
    metrics_by_setting: dict[BlendSetting, list[Metrics]] = {setting: [] for setting in settings}
    with contextlib.ExitStack() as stack:
        engine = ENGINES[engine_name](model_name, memory_bytes, stack)
        for index, prompt in enumerate(prompts):
            progress(f"prompt {index + 1} of {len(prompts)}")
            cache_passages(engine, prompt, inside_other_prompt=workload.inside_other_prompt)
            reference = engine.answer_cold(prompt.tokens)
            full_prefill_metrics.append(_score(reference, reference, prompt, tokenizer))
            for setting in random.Random(index).sample(settings, len(settings)):
                answer = engine.answer_blended(prompt.tokens, setting, reference.tokens)
                metrics_by_setting[setting].append(_score(answer, reference, prompt, tokenizer))

    rows = [{"selector": "full prefill", "ratio": None, **_summarise(full_prefill_metrics)}]
    for (selector, ratio), metrics in metrics_by_setting.items():
        rows.append({"selector": selector, "ratio": ratio, **_summarise(metrics)})
    return {
        "engine": engine_name,
        "model": model_name,
        "prompts": len(prompts),
        "prompt_tokens": float(np.mean(lengths)),
        "results": rows,
    }


def cache_passages(engine: BlendEngine, prompt: squad.RagPrompt, *, inside_other_prompt: bool) -> None:
    """Have the engine cache the prompt's preamble and passages, without seeing the prompt itself."""
    if inside_other_prompt:
        # Each passage gets other text before it: the start of the question, or its neighbour from the other side.
        engine.warm(list(chain(prompt.preamble, prompt.question[:8], *reversed(prompt.passages), prompt.question)))
        return
    engine.warm(prompt.preamble + prompt.question)
    for passage in prompt.passages:
        engine.warm(passage)


def _score(answer: EngineAnswer, reference: EngineAnswer, prompt: squad.RagPrompt, tokenizer: Tokenizer) -> Metrics:
    """Compare an answer with that of the full prefill. KL and top-1 are means over the reference's tokens."""
    reference_log_probs = reference.logits.double().log_softmax(-1)
    log_probs = answer.logits.double().log_softmax(-1)
    is_same_top_token = reference_log_probs.argmax(-1) == log_probs.argmax(-1)
    num_prompt_tokens = len(prompt.tokens)
    return {
        "kl": mean_kl_divergence(reference_log_probs, log_probs),
        "top1": float(is_same_top_token.double().mean()),
        "first_token_ms": 1e3 * answer.ttft_seconds,
        "sooner": reference.ttft_seconds / answer.ttft_seconds,
        "blended": answer.num_blended_tokens / num_prompt_tokens,
        "recomputed": answer.num_recomputed_tokens / num_prompt_tokens,
        "f1": squad.f1_score(tokenizer.decode(answer.tokens, skip_special_tokens=True), prompt.gold_answers),
    }


def _summarise(metrics_by_prompt: list[Metrics]) -> Results:
    """Return each metric's average over the prompts, with a 95% bootstrap interval and the single values."""
    num_prompts = len(metrics_by_prompt)
    resamples = np.random.default_rng(0).integers(num_prompts, size=(BOOTSTRAP_RESAMPLES, num_prompts))
    summary = {}
    for name in metrics_by_prompt[0]:
        values = np.array([metrics[name] for metrics in metrics_by_prompt])
        average = np.median if name in TIMING_METRICS else np.mean
        low, high = np.percentile(average(values[resamples], axis=1), [2.5, 97.5])
        summary[name] = {
            "value": float(average(values)),
            "low": float(low),
            "high": float(high),
            "each": values.tolist(),
        }
    return summary
