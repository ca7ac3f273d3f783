"""Blend the same prompts in transformers and in vLLM, and print the largest differences in their logits, as JSON.

Run it in vLLM's environment: python tools/compare_blend.py SQUAD_FILE [PROMPTS]
"""

import contextlib
import json
import sys
from pathlib import Path

import transformers

from kvloom.cli.bench import blend, squad
from kvloom.cli.bench.blend_engines import TransformersBlendEngine, VllmBlendEngine
from kvloom.cli.options import DEMO_MODEL

SETTINGS = (("question", 0.15), ("deviation", 0.15))
MEMORY_BYTES = 1 << 30


def first_token_logits(engine_class, prompts):
    """Return the logits after each prompt under each setting in turn, from a new engine."""
    logits = []
    with contextlib.ExitStack() as stack:
        engine = engine_class(DEMO_MODEL, MEMORY_BYTES, stack)
        for prompt in prompts:
            blend.cache_passages(engine, prompt, inside_other_prompt=False)
            for setting in SETTINGS:
                answer = engine.answer_blended(prompt.tokens, setting, reference=None)
                if not answer.num_blended_tokens:
                    sys.exit(f"{engine_class.__name__} blended nothing, so there is nothing to compare")
                logits.append(answer.logits[0])
    return logits


def max_difference(logits, other_logits):
    return float((logits - other_logits).abs().max())


def main(squad_file: str, num_prompts: str = "2") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    paragraphs = squad.read_paragraphs(Path(squad_file))
    prompts = squad.sample_prompts(tokenizer, paragraphs, num_prompts=int(num_prompts), num_passages=5, seed=0)
    # vLLM comes second, because on a CPU it patches torch, after which `CachedModel` runs uncached.
    transformers_logits = first_token_logits(TransformersBlendEngine, prompts)
    vllm_logits = first_token_logits(VllmBlendEngine, prompts)
    between_engines = list(map(max_difference, transformers_logits, vllm_logits))
    # For scale: how much the logits differ when other tokens are recomputed.
    between_selectors = list(map(max_difference, transformers_logits[0::2], transformers_logits[1::2]))
    print(json.dumps({"between_engines": between_engines, "between_selectors": between_selectors}))


if __name__ == "__main__":
    main(*sys.argv[1:])
