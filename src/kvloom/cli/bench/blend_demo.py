"""The runs of `kvloom demo --blend`: TTFT when a text's passages come back in another order, cold and blended."""

import random

import msgspec

from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS
from kvloom.cli.bench.real_model import (
    MAX_CHARACTERS_PER_TOKEN,
    generate_answer,
    load_model,
    load_tokenizer,
    max_kv_bytes,
)
from kvloom.cli.bench.squad import make_prompt
from kvloom.cli.output import ReportProgress
from kvloom.engines.transformers import CachedModel

MAX_PASSAGES = 8
PASSAGE_TOKENS = 256
SPARE_CACHE_TOKENS = 1024


class BlendDemoRun(msgspec.Struct):
    """One answer to one question. `kvloom demo --blend --json` prints a list of these."""

    question: str
    run: str  # "cold" or "blended"
    first_token_ms: float
    answer: str
    prompt_tokens: int
    exact_tokens: int = 0
    blended_tokens: int = 0
    recomputed_tokens: int = 0


def measure(model_name: str, text: str, questions: list[str], progress: ReportProgress) -> list[BlendDemoRun]:
    """Cache each passage of the text alone. Return a cold run and then a blended run for each question."""
    progress(f"loading {model_name}; the first run downloads it")
    tokenizer = load_tokenizer(model_name)
    model = load_model(model_name)
    config = model.config.get_text_config()

    max_tokens = min(MAX_PASSAGES * PASSAGE_TOKENS, config.max_position_embeddings // 2)
    text_ids = tokenizer.encode(text[: max_tokens * MAX_CHARACTERS_PER_TOKEN], add_special_tokens=False)[:max_tokens]
    passages = [
        tokenizer.decode(text_ids[start : start + PASSAGE_TOKENS]) for start in range(0, len(text_ids), PASSAGE_TOKENS)
    ]

    runs = []
    memory_bytes = max_kv_bytes(config, len(text_ids) + SPARE_CACHE_TOKENS)
    with CachedModel(model, blend=True, memory=memory_bytes, timeout=CALL_TIMEOUT_SECONDS) as cached_model:
        progress(f"reading each of {len(passages)} passages once, into the cache")
        for passage_ids in make_prompt(tokenizer, passages, question="").passages:
            cached_model.warm(passage_ids)

        for index, question in enumerate(questions):
            progress(f"question {index + 1}, with the passages shuffled")
            shuffled = random.Random(index).sample(passages, len(passages))
            prompt = make_prompt(tokenizer, shuffled, question).tokens
            cold = generate_answer(model, prompt)
            blended = generate_answer(cached_model, prompt, skip_save=True)
            reuse = cached_model.last
            if reason := reuse.reason or reuse.not_blended:
                raise ValueError(f"this text cannot be blended with {model_name} ({reason})")

            cold_run = BlendDemoRun(
                question=question,
                run="cold",
                first_token_ms=cold.first_token_ms,
                answer=tokenizer.decode(cold.tokens, skip_special_tokens=True),
                prompt_tokens=len(prompt),
            )
            blended_run = BlendDemoRun(
                question=question,
                run="blended",
                first_token_ms=blended.first_token_ms,
                answer=tokenizer.decode(blended.tokens, skip_special_tokens=True),
                prompt_tokens=len(prompt),
                exact_tokens=reuse.exact_tokens,
                blended_tokens=reuse.blended_tokens,
                recomputed_tokens=reuse.recomputed_tokens,
            )
            runs += [cold_run, blended_run]
    return runs
