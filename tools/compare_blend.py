"""Blend the same prompts in transformers and in vLLM, and print the largest difference in their logits, as JSON.

Run it in vLLM's environment: python tools/compare_blend.py SQUAD_FILE [PROMPTS]
"""

import contextlib
import json
import sys
from pathlib import Path

import transformers

from kvloom.cli.bench import blend, squad
from kvloom.cli.bench.blend_engines import ENGINES
from kvloom.cli.options import DEMO_MODEL

SETTINGS = (("question", 0.15), ("deviation", 0.15))


def main(data: str, prompts: str = "2") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    cases = squad.make_cases(tokenizer, squad.read_paragraphs(Path(data)), int(prompts), 5, 0)
    between, apart = [], []
    with contextlib.ExitStack() as stack:
        engines = [make(DEMO_MODEL, 1 << 30, stack) for make in ENGINES.values()]
        for case in cases:
            for engine in engines:
                blend.warm(engine, case, inside=False)
            logits = [[engine.ask(case.tokens, one, None).logits[0] for engine in engines] for one in SETTINGS]
            between += [float((ours - theirs).abs().max()) for ours, theirs in logits]
            apart.append(float((logits[0][0] - logits[1][0]).abs().max()))
    print(json.dumps({"between_engines": between, "between_selectors": apart}))


if __name__ == "__main__":
    main(*sys.argv[1:])
