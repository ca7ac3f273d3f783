"""The check of a model family: a long prompt is sent twice, and the second time its KV must come from the cache."""

from dataclasses import dataclass

from dry_gpu.context import continuation, make_prompt

PROMPT_TOKENS = 7000
OUTPUT_TOKENS = 3
MAX_MODEL_LEN = 12_288
CHUNK_SIZE = 256  # kvloom's default


@dataclass
class Repeat:
    own_hit: int  # what vLLM's prefix cache held after the first request
    hit: int  # what the second request did not compute
    wrong_layers: set[str]
    reason: str | None
    block_size: int
    backends: list[str]
    kinds: list[str]


def least_hit(own_hit, block_size):
    """Return the fewest tokens that kvloom may load where vLLM's own prefix cache gives `own_hit`."""
    return max(own_hit - max(CHUNK_SIZE, block_size), 1)


def send_twice(engine, forget, num_tokens=PROMPT_TOKENS):
    """With `forget`, vLLM's own cache is reset and its pages are spoilt before the second request."""
    prompt = make_prompt(num_tokens)
    first = engine.generate(prompt, OUTPUT_TOKENS)
    assert engine.hits(first) == [0], "the first request must be cold"
    assert not engine.wrong_layers(), "the first request read wrong bytes"
    own_hit = engine.own_hit(prompt)
    if forget:
        engine.forget()
    second = engine.generate(prompt, OUTPUT_TOKENS)
    assert first.tokens == second.tokens == continuation(prompt, OUTPUT_TOKENS)
    return Repeat(
        own_hit=own_hit,
        hit=engine.hits(second)[0],
        wrong_layers=engine.wrong_layers(),
        reason=second.reply["reason"] if second.reply else None,
        block_size=engine.core.scheduler.block_size,
        backends=engine.core.collective_rpc("get_backends")[0],
        kinds=engine.core.collective_rpc("get_kinds")[0],
    )
