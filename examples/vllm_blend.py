#!/usr/bin/env python3
"""Ask vLLM about the same passages in two orders. The second request blends their cached KV, as CacheBlend does.

With --disk, run it twice: in the second run, even the first request reuses the passages.
"""

import argparse
import time
from pydoc_data.topics import topics

from vllm import LLM, SamplingParams

PASSAGES = [topics[name][:900] for name in ("assert", "while", "lambda", "truth")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--disk", help="a directory in which to keep KV between runs")
    parser.add_argument("--separator", help="text to put between passages, such as ' # # '")
    args = parser.parse_args()
    settings = {"blend": True, "memory": "1GiB", "disk": args.disk, "blend_separator": args.separator}
    llm = LLM(
        args.model,
        kv_transfer_config={
            "kv_connector": "KVLoomConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": settings,
        },
        # The arguments below suit a small machine without a GPU.
        dtype="float32",
        enforce_eager=True,
        kv_cache_memory_bytes=512 << 20,
        gpu_memory_utilization=0.1,
    )
    tokenizer = llm.get_tokenizer()
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "\0"}], add_generation_prompt=True, tokenize=False
    )
    head, end = chat.split("\0")
    for passages, question in ((PASSAGES, "What does assert do?"), (PASSAGES[::-1], "What is a lambda?")):
        parts = [head, *(part for passage in passages for part in (passage, args.separator or "\n\n")), question, end]
        # Each part is tokenised on its own, so that a passage has the same tokens in any order.
        tokens = [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]
        start = time.perf_counter()
        (reply,) = llm.generate(
            {"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False
        )
        print(f"{question} {reply.outputs[0].text!r} in {time.perf_counter() - start:.1f} s")
        print("kvloom:", reply.kv_transfer_params["kvloom"])


if __name__ == "__main__":
    main()
