"""A self-test on a few tokens. It finds the shape of a model's KV, and shows that resuming from cached KV is exact.

No list of architectures is kept: a model is served if it behaves like one that can be. The test's tokens are also the
*probe*, whose KV is computed again before each store to show that the model has not changed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvloom.core.model import Model
from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.buffers import KVBuffers
from kvloom.engines.transformers.forward_pass import forward_parameters, prefill, rounding_tolerance, self_test_tokens
from kvloom.engines.transformers.inspection.identity import ModelIdentity
from kvloom.engines.transformers.request import max_cacheable_tokens

PROBE_TOKENS = 8
HEAD_TOKENS = 5  # where a test prompt is cut in two
PAD_TOKENS = 3
LONG_TEST_TOKENS = 512  # in the further test of a model that has code of its own
SAME_SHAPE_STRICTNESS = 20  # passes of one shape round alike, so their tolerance is divided by this


@dataclass(frozen=True, slots=True)
class ModelTraits:
    """What the self-test found out about a model."""

    kv_shape: Model
    devices: list[torch.device]  # of each layer's KV
    supports_padding: bool  # a padded row gets the KV that it would get alone


def run_self_test(model: PreTrainedModel, identity: ModelIdentity) -> ModelTraits:
    """Return the model's traits, or raise `Bypass` if its KV cannot be reused."""
    if model.config.is_encoder_decoder:
        raise Bypass("model", "an encoder-decoder model's KV depends on its whole input")
    if getattr(type(model), "generate", None) is not GenerationMixin.generate:
        raise Bypass("model", f"{type(model).__name__} has a generate method of its own")
    if "attention_mask" not in forward_parameters(model):
        raise Bypass("model", f"{type(model).__name__} takes no attention mask, so generate cannot resume it")
    cuda_devices = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(cuda_devices):  # so that a seeded sample is the same with and without kvloom
            traits = _check_short_passes(model, identity)
            if identity.has_own_code:
                _check_long_passes(model, traits)
            return traits
    except Bypass:
        raise
    except Exception as error:
        raise Bypass("model", f"the self-test failed with {error!r}") from error


def compute_probe_kv(model: PreTrainedModel, traits: ModelTraits) -> KVBuffers:
    """Return the model's KV for the probe."""
    token_ids = _test_prompt(model, PROBE_TOKENS)
    buffers = _row_buffers(traits, PROBE_TOKENS)
    prefill(model, token_ids, torch.ones_like(token_ids), buffers.as_cache(0))
    return buffers


def is_same_kv(first: KVBuffers, second: KVBuffers) -> bool:
    """Return whether two results of `compute_probe_kv` differ by no more than other hardware would round."""
    return _is_close(first, second.to(first.devices), rounding_tolerance(first.dtype))


def _check_short_passes(model: PreTrainedModel, identity: ModelIdentity) -> ModelTraits:
    """Compute the probe in several ways, all of which must give the same KV."""
    token_ids = _test_prompt(model, PROBE_TOKENS)
    mask = torch.ones_like(token_ids)
    kv_shape, devices = _measure_kv_shape(model, identity.fingerprint, token_ids)

    def compute(token_ids: torch.Tensor, *, pad: int = 0, use_class_forward: bool = False) -> KVBuffers:
        buffers = KVBuffers.empty(kv_shape, [pad], pad + PROBE_TOKENS + 1).to(devices)
        mask = torch.ones_like(token_ids)
        mask[:, :pad] = 0
        return _append_kv(model, token_ids, mask, buffers, use_class_forward=use_class_forward)

    whole = compute(token_ids)
    if identity.is_training and not _is_close(whole, compute(token_ids), tolerance=0):
        raise Bypass("training", "dropout is on; call model.eval()")
    tolerance = rounding_tolerance(whole.dtype)
    strict_tolerance = tolerance / SAME_SHAPE_STRICTNESS

    with_other_ending = torch.cat([token_ids[:, :HEAD_TOKENS], token_ids[:, : PROBE_TOKENS - HEAD_TOKENS]], dim=1)
    if not _is_close(whole, compute(with_other_ending), strict_tolerance, num_tokens=HEAD_TOKENS):
        raise Bypass("model", "a token's KV depends on the tokens after it")
    if "forward" in vars(model) and not _is_close(whole, compute(token_ids, use_class_forward=True), strict_tolerance):
        raise Bypass("hooks", "the model's forward method was replaced by one that computes other KV")

    head = compute(token_ids[:, :HEAD_TOKENS])
    # Another prompt between the two parts shows up a model that keeps state outside its cache.
    padded = compute(torch.cat([token_ids[:, :PAD_TOKENS], token_ids], dim=1), pad=PAD_TOKENS)
    resumed = _append_kv(model, token_ids[:, HEAD_TOKENS:], mask, head)
    if not _is_close(whole, resumed, tolerance):
        raise Bypass("model", "a prompt computed in two parts gives other KV than in one")
    return ModelTraits(kv_shape, devices, supports_padding=_is_close(whole, padded.row(0, PAD_TOKENS), tolerance))


def _check_long_passes(model: PreTrainedModel, traits: ModelTraits) -> None:
    """Raise `Bypass` unless a long prompt gets the same KV in two parts as in one.

    Code that steers the start of a prompt recognises a prefill by its length, and would steer after a hit too.
    """
    text_config = model.config.get_text_config(decoder=True)
    max_positions = getattr(text_config, "max_position_embeddings", None) or LONG_TEST_TOKENS
    num_tokens = min(LONG_TEST_TOKENS, max_positions, max_cacheable_tokens(model))
    token_ids = _test_prompt(model, num_tokens)
    mask = torch.ones_like(token_ids)

    whole = _row_buffers(traits, num_tokens)
    prefill(model, token_ids, mask, whole.as_cache(0))
    in_parts = _row_buffers(traits, num_tokens)
    prefill(model, token_ids[:, :HEAD_TOKENS], mask[:, :HEAD_TOKENS], in_parts.as_cache(0))
    prefill(model, token_ids[:, HEAD_TOKENS:], mask, in_parts.as_cache(HEAD_TOKENS))

    # The start is also compared alone, as a change of a few tokens is small beside the whole.
    for num_compared in (2 * PROBE_TOKENS, num_tokens):
        if not _is_close(whole, in_parts, rounding_tolerance(whole.dtype), num_compared):
            raise Bypass("model", "a long prompt computed in two parts gives other KV than in one")


def _measure_kv_shape(
    model: PreTrainedModel, fingerprint: str, token_ids: torch.Tensor
) -> tuple[Model, list[torch.device]]:
    """Run the model with transformers' own cache, and return the shape of its KV and the device of each layer."""
    kv_cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    if unsupported := {type(layer) for layer in kv_cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise Bypass("model", f"its cache has a {unsupported.pop().__name__}; only attention layers are supported")
    prefill(model, token_ids, torch.ones_like(token_ids), kv_cache)
    layers: list[Any] = kv_cache.layers
    if any(layer.keys is None for layer in layers):
        raise Bypass("model", "some of its layers keep no KV")

    shapes = set()
    for layer in layers:
        _, key_heads, _, key_dim = layer.keys.shape
        _, value_heads, _, value_dim = layer.values.shape
        if layer.keys.dtype == layer.values.dtype:
            shapes.add((key_heads, key_dim, value_heads, value_dim, layer.keys.dtype))
    key_heads, key_dim, value_heads, value_dim, dtype = shapes.pop()
    if shapes or key_heads != value_heads:
        raise Bypass("model", "its layers differ in the shape of their KV")
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    kv_shape = Model(fingerprint, len(layers), key_heads, key_dim, dtype, value_dim, windows)
    return kv_shape, [layer.keys.device for layer in layers]


def _append_kv(
    model: PreTrainedModel,
    token_ids: torch.Tensor,
    mask: torch.Tensor,
    buffers: KVBuffers,
    *,
    use_class_forward: bool = False,
) -> KVBuffers:
    """Compute the last tokens that `mask` covers, after those in `buffers`, and return the KV of all of them."""
    kv_cache = buffers.as_cache(mask.shape[1] - token_ids.shape[1])
    prefill(model, token_ids, mask, kv_cache, use_class_forward=use_class_forward)
    filled, num_columns = KVBuffers.of_cache(kv_cache)
    if num_columns != mask.shape[1]:
        raise Bypass("model", "the model does not keep one key and one value a token")
    return filled


def _test_prompt(model: PreTrainedModel, num_tokens: int) -> torch.Tensor:
    return self_test_tokens(model, 1, num_tokens + 1)[None]


def _row_buffers(traits: ModelTraits, num_tokens: int) -> KVBuffers:
    return KVBuffers.empty(traits.kv_shape, [0], num_tokens, traits.devices).to(traits.devices)


def _is_close(first: KVBuffers, second: KVBuffers, tolerance: float, num_tokens: int = PROBE_TOKENS) -> bool:
    """Return whether the K and the V of the first tokens agree in every layer, within a relative `tolerance`."""
    results = []  # read only at the end, as each reading waits for a GPU
    for first_pair, second_pair in zip(first.layers, second.layers, strict=True):
        for first_side, second_side in zip(first_pair, second_pair, strict=True):
            expected = first_side[:, :, :num_tokens].float()
            actual = second_side[:, :, :num_tokens].float()
            results.append((expected - actual).norm() <= tolerance * expected.norm())
    return all(results)
