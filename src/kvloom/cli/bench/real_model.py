"""Loads a model with transformers and times its first token, for the demos and the benchmarks that need real KV."""

import time
from typing import Any

import msgspec
import torch
import transformers

from kvloom.cli.tokenizing import Tokenizer
from kvloom.engines.transformers import CachedModel

ANSWER_TOKENS = 32
MAX_CHARACTERS_PER_TOKEN = 32  # a long text is cut by this before it is tokenised


class TimedAnswer(msgspec.Struct):
    """A greedy answer and its TTFT. The fields are those of `kvloom demo --json`."""

    first_token_ms: float
    tokens: list[int]
    reused: dict[str, int]  # the prompt's tokens that came from each tier


class TtftStreamer:
    """A streamer for `generate`, which measures the time from its own creation to the first new token."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._put_times: list[float] = []

    @property
    def ttft_seconds(self) -> float:
        return self._put_times[1] - self._started  # the first `put` is of the prompt

    def put(self, tokens: torch.Tensor) -> None:
        self._put_times.append(time.perf_counter())

    def end(self) -> None:
        pass


def load_model(name: str) -> Any:
    """Load a causal language model on the CPU, and warm it up."""
    # On a CPU, bfloat16 is slower than float32.
    model = _from_pretrained(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    generate_answer(model, list(range(64)), max_new_tokens=2)  # torch's first call is slow, and is no part of any run
    return model


def load_tokenizer(name: str) -> Tokenizer:
    """Load a model's tokenizer."""
    return _from_pretrained(transformers.AutoTokenizer, name)


def load_text_config(name: str) -> Any:
    """Load the configuration of a model's text decoder, without its weights."""
    return _from_pretrained(transformers.AutoConfig, name).get_text_config()


def max_kv_bytes(config: Any, num_tokens: int) -> int:
    """Return an upper bound on the size of so many tokens' KV, in float32."""
    num_kv_heads = getattr(config, "num_key_value_heads", None) or 0
    head_dim = getattr(config, "head_dim", None) or 0
    elements_per_layer = 2 * max(config.hidden_size, num_kv_heads * head_dim)  # K and V
    return int(num_tokens * config.num_hidden_layers * elements_per_layer * torch.float32.itemsize)


def generate_answer(model: Any, prompt: list[int], max_new_tokens: int = ANSWER_TOKENS, **options: Any) -> TimedAnswer:
    """Generate greedily, with a plain model or with a `CachedModel`."""
    input_ids = torch.tensor([prompt])
    is_cached = isinstance(model, CachedModel)
    if is_cached:
        model.flush()  # so that no write of an earlier run competes for the cores
    streamer = TtftStreamer()
    output = model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        streamer=streamer,
        **options,
    )
    return TimedAnswer(
        first_token_ms=1e3 * streamer.ttft_seconds,
        tokens=output[0, len(prompt) :].tolist(),
        reused=model.last.tiers if is_cached else {},
    )


def mean_kl_divergence(reference_log_probs: torch.Tensor, log_probs: torch.Tensor) -> float:
    """Return KL(reference || other), averaged over the positions. Both tensors are [position, vocabulary]."""
    return float((reference_log_probs.exp() * (reference_log_probs - log_probs)).sum(-1).mean())


def _from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(name, **options)
    except OSError as error:
        raise ValueError(f"cannot load the model {name}: {error}") from None
