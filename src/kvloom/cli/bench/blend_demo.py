"""Time to first token when a text's passages come back in another order: cold, and blended."""

import random
from collections.abc import Callable

import msgspec
import transformers

from kvloom.cli.bench.demo import answer, kv_bytes, load, load_model
from kvloom.cli.bench.squad import make_case
from kvloom.engines.transformers import CachedModel

PASSAGES, PASSAGE_TOKENS = 8, 256


class Run(msgspec.Struct):
    question: str
    run: str  # "cold" or "blended"
    first_token_ms: float
    answer: str
    prompt_tokens: int
    exact_tokens: int = 0
    blended_tokens: int = 0
    recomputed_tokens: int = 0


def measure(name: str, text: str, questions: list[str], say: Callable[[str], object]) -> list[Run]:
    say(f"loading {name}; the first run downloads it")
    tokenizer, model = load(transformers.AutoTokenizer, name), load_model(name)
    config, runs = model.config.get_text_config(), []
    most = min(PASSAGES * PASSAGE_TOKENS, config.max_position_embeddings // 2)
    ids = tokenizer.encode(text[: 32 * most], add_special_tokens=False)[:most]
    texts = [tokenizer.decode(ids[at : at + PASSAGE_TOKENS]) for at in range(0, len(ids), PASSAGE_TOKENS)]
    memory = kv_bytes(config, len(ids) + 1024)
    with CachedModel(model, blend=True, memory=memory, timeout=60) as cached:
        say(f"reading each of {len(texts)} passages once, into the cache")
        for passage in make_case(tokenizer, texts, "", []).passages:
            cached.warm(passage)
        for number, question in enumerate(questions):
            say(f"question {number + 1}, with the passages shuffled")
            tokens = make_case(tokenizer, random.Random(number).sample(texts, len(texts)), question, []).tokens
            cold, blended = answer(model, tokens), answer(cached, tokens, skip_save=True)
            if why := cached.last.reason or cached.last.not_blended:
                raise ValueError(f"this text cannot be blended with {name} ({why})")
            counts = cached.last.exact_tokens, cached.last.blended_tokens, cached.last.recomputed_tokens
            for label, one, reused in (("cold", cold, ()), ("blended", blended, counts)):
                said = tokenizer.decode(one.tokens, skip_special_tokens=True)
                runs.append(Run(question, label, one.first_token_ms, said, len(tokens), *reused))
    return runs
