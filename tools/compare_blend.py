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


def first_token_logits(engine, prompt, setting):
    return engine.answer_blended(prompt.tokens, setting, reference=None).logits[0]


def max_difference(logits, other_logits):
    return float((logits - other_logits).abs().max())


def main(squad_file: str, num_prompts: str = "2") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    paragraphs = squad.read_paragraphs(Path(squad_file))
    prompts = squad.sample_prompts(tokenizer, paragraphs, num_prompts=int(num_prompts), num_passages=5, seed=0)
    between_engines = []
    between_selectors = []  # for scale: how much the logits differ when other tokens are recomputed
    with contextlib.ExitStack() as stack:
        transformers_engine = TransformersBlendEngine(DEMO_MODEL, MEMORY_BYTES, stack)
        vllm_engine = VllmBlendEngine(DEMO_MODEL, MEMORY_BYTES, stack)
        for prompt in prompts:
            blend.cache_passages(transformers_engine, prompt, inside_other_prompt=False)
            blend.cache_passages(vllm_engine, prompt, inside_other_prompt=False)
            logits_by_setting = []
            for setting in SETTINGS:
                logits = first_token_logits(transformers_engine, prompt, setting)
                vllm_logits = first_token_logits(vllm_engine, prompt, setting)
                between_engines.append(max_difference(logits, vllm_logits))
                logits_by_setting.append(logits)
            between_selectors.append(max_difference(*logits_by_setting))
    print(json.dumps({"between_engines": between_engines, "between_selectors": between_selectors}))


if __name__ == "__main__":
    main(*sys.argv[1:])
