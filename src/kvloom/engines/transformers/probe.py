"""A self-test on a few tokens. It finds the shape of a model's KV, and shows that resuming from it is exact.

No list of architectures is kept: a model is served if it behaves like one that can be.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvloom.core.model import Model
from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.buffers import Buffers
from kvloom.engines.transformers.request import longest_prompt

_TAKES_CACHE = "cache" in inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if _TAKES_CACHE else "past_key_values"
TOKENS, CUT, PAD = 8, 5, 3
LONG_TOKENS = 512  # in the further test of a model that has code of its own
TOLERANCE = {4: 0.005, 2: 0.1}  # the relative error that rounding can explain, by an element's bytes


@dataclass(frozen=True, slots=True)
class Traits:
    model: Model
    devices: list[torch.device]  # of each layer's KV
    takes_padding: bool  # a padded row's KV is what it would be alone


def prefill(
    model: Any,
    ids: torch.Tensor,
    mask: torch.Tensor,
    cache: Any,
    *,
    positions: torch.Tensor | None = None,
    unpatched: bool = False,
) -> None:
    """Append the KV of `ids` to `cache`, as `generate` would. `mask` also covers what the cache holds."""
    accepted = inspect.signature(type(model).forward).parameters
    if positions is None:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    optional = {"position_ids": positions.to(model.device), "logits_to_keep": 1}
    arguments = {name: value for name, value in optional.items() if name in accepted} | {CACHE_ARGUMENT: cache}
    with torch.no_grad():
        forward = type(model).forward.__get__(model) if unpatched else model
        forward(input_ids=ids.to(model.device), attention_mask=mask.to(model.device), use_cache=True, **arguments)


def probe(model: Any, fingerprint: str, *, training: bool, has_own_code: bool) -> Traits:
    """Run the self-test. Raises `Bypass` if the model fails it."""
    if model.config.is_encoder_decoder:
        raise Bypass("model", "an encoder-decoder model's KV depends on its whole input")
    if getattr(type(model), "generate", None) is not transformers.GenerationMixin.generate:
        raise Bypass("model", f"{type(model).__name__} has a generate method of its own")
    if "attention_mask" not in inspect.signature(type(model).forward).parameters:
        raise Bypass("model", f"{type(model).__name__} takes no attention mask, so generate cannot resume it")
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices):  # so that a seeded sample is the same with and without kvloom
            traits = _probe(model, fingerprint, training)
            if has_own_code:
                _check_long_passes(model, traits)
            return traits
    except Bypass:
        raise
    except Exception as error:
        raise Bypass("model", f"the self-test failed with {error!r}") from error


def probe_kv(model: Any, traits: Traits) -> Buffers:
    """Return the model's KV for the self-test's tokens."""
    ids = _probe_ids(model)
    buffers = Buffers.empty(traits.model, [0], TOKENS, traits.devices).to(traits.devices)
    prefill(model, ids, torch.ones_like(ids), buffers.as_cache(0))
    return buffers


def is_same_kv(first: Buffers, second: Buffers) -> bool:
    """Whether two results of `probe_kv` differ by no more than other hardware would round."""
    devices = [keys.device for keys, _ in first.pairs]
    return _alike(first, second.to(devices), TOLERANCE[min(first.pairs[0][0].element_size(), 4)])


def _probe_ids(model: Any, tokens: int = TOKENS) -> torch.Tensor:
    vocabulary: int = model.get_input_embeddings().weight.shape[0]
    return (torch.arange(1, tokens + 1)[None] * 7 + 3) % min(vocabulary, 61)


def _probe(model: Any, fingerprint: str, training: bool) -> Traits:
    ids = _probe_ids(model)
    mask = torch.ones_like(ids)
    shape, devices = _shape(model, fingerprint, ids)

    def run(ids: torch.Tensor, mask: torch.Tensor, buffers: Buffers, held: int = 0, unpatched: bool = False) -> Buffers:
        prefill(model, ids, mask, cache := buffers.as_cache(held), unpatched=unpatched)
        filled, written = Buffers.behind(cache)
        if written != mask.shape[1]:
            raise Bypass("model", "the model does not keep one key and one value a token")
        return filled

    def new(pad: int = 0) -> Buffers:
        return Buffers.empty(shape, [pad], pad + TOKENS + 1).to(devices)

    whole = run(ids, mask, new())
    if training and not _alike(whole, run(ids, mask, new()), tolerance=0):
        raise Bypass("training", "dropout is on; call model.eval()")
    tolerance = TOLERANCE[min(whole.pairs[0][0].element_size(), 4)]
    # Passes of one shape round alike, so these two checks can be stricter.
    if not _alike(whole, run(torch.cat([ids[:, :CUT], ids[:, : TOKENS - CUT]], 1), mask, new()), tolerance / 20, CUT):
        raise Bypass("model", "a token's KV depends on the tokens after it")
    if "forward" in vars(model) and not _alike(whole, run(ids, mask, new(), unpatched=True), tolerance / 20):
        raise Bypass("hooks", "the model's forward method was replaced by one that computes other KV")
    head = run(ids[:, :CUT], mask[:, :CUT], new())
    # Another prompt in between shows up a model that keeps state outside its cache.
    padded = run(torch.cat([ids[:, :PAD], ids], 1), torch.cat([0 * mask[:, :PAD], mask], 1), new(PAD))
    if not _alike(whole, run(ids[:, CUT:], mask, head, CUT), tolerance):
        raise Bypass("model", "a prompt computed in two parts gives other KV than in one")
    return Traits(shape, devices, _alike(whole, padded.row(0, PAD), tolerance))


def _check_long_passes(model: Any, traits: Traits) -> None:
    """Code that steers the start of a prompt tells a prefill by its length, and would steer after a hit too."""
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or LONG_TOKENS
    tokens = min(LONG_TOKENS, positions, longest_prompt(model))
    ids = _probe_ids(model, tokens)
    mask = torch.ones_like(ids)
    whole, parts = (Buffers.empty(traits.model, [0], tokens, traits.devices).to(traits.devices) for _ in range(2))
    prefill(model, ids, mask, whole.as_cache(0))
    prefill(model, ids[:, :CUT], mask[:, :CUT], parts.as_cache(0))
    prefill(model, ids[:, CUT:], mask, parts.as_cache(CUT))
    tolerance = TOLERANCE[min(whole.pairs[0][0].element_size(), 4)]
    if not (_alike(whole, parts, tolerance, 2 * TOKENS) and _alike(whole, parts, tolerance, tokens)):
        raise Bypass("model", "a long prompt computed in two parts gives other KV than in one")


def _shape(model: Any, fingerprint: str, ids: torch.Tensor) -> tuple[Model, list[torch.device]]:
    cache: Any = DynamicCache(config=model.config.get_text_config(decoder=True))
    if others := {type(layer) for layer in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise Bypass("model", f"its cache has a {others.pop().__name__}; only attention layers are supported")
    prefill(model, ids, torch.ones_like(ids), cache)
    if any(layer.keys is None for layer in cache.layers):
        raise Bypass("model", "some of its layers keep no KV")
    shapes = {
        (*(side.shape[axis] for side in (layer.keys, layer.values) for axis in (1, 3)), layer.keys.dtype)
        for layer in cache.layers
        if layer.keys.dtype == layer.values.dtype
    }
    heads, key_dim, value_heads, value_dim, dtype = shapes.pop()
    if shapes or heads != value_heads:
        raise Bypass("model", "its layers differ in the shape of their KV")
    windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]
    shape = Model(fingerprint, len(windows), heads, key_dim, dtype, value_dim, windows)
    return shape, [layer.keys.device for layer in cache.layers]


def _alike(first: Buffers, second: Buffers, tolerance: float, tokens: int = TOKENS) -> bool:
    verdicts = []  # read only at the end, as each reading waits for a GPU
    for pairs in zip(first.pairs, second.pairs, strict=True):
        for sides in zip(*pairs, strict=True):
            a, b = (side[:, :, :tokens].float() for side in sides)
            verdicts.append((a - b).norm() <= tolerance * a.norm())
    return all(verdicts)
