"""Making a `Blender` for a transformers model, which is not changed for it.

A blend's pass is a call of the model's own `forward` with explicit positions, an explicit mask, and a cache that hands
each layer's KV to the pass. On a GPU, the mask is an empty one that takes over the model's call of SDPA. load.py runs
the blends.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel

from kvloom.blend import rope
from kvloom.blend.blender import Blender
from kvloom.blend.gpu.attention import BlendKernels, open_kernels
from kvloom.blend.passes import BlendPass, KeysAndValues, PagedKV, additive_mask
from kvloom.blend.plan import NotBlended
from kvloom.blend.select import QuestionPass
from kvloom.engines.transformers.buffers import ROW_BLOCKS, KVBuffers, LayerKV
from kvloom.engines.transformers.forward_pass import (
    CACHE_ARGUMENT,
    forward_parameters,
    prefill,
    rounding_tolerance,
    self_test_tokens,
    self_test_vocabulary,
)
from kvloom.engines.transformers.request import max_cacheable_tokens
from kvloom.engines.transformers.self_test import ModelTraits

log = logging.getLogger("kvloom")

_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SOFTMAX_FUNCTIONS = (functional.softmax, torch.softmax, torch.Tensor.softmax)
_DEFAULT_MAX_POSITIONS = 1 << 17
_TEST_PROMPT_TOKENS = 24
_TEST_POSITIONS = (1, 2, 9, 15, 22, 23)  # the tokens of that prompt that the self-test computes again


def make_blender(model: PreTrainedModel, traits: ModelTraits) -> Blender:
    """Measure the model's RoPE and return its blender, or raise `NotBlended` if it fails the blend's self-test."""
    config = model.config.get_text_config(decoder=True)
    if len(set(traits.devices)) > 1:
        raise NotBlended("model", "its layers are on several devices")
    if unsupported := set(getattr(config, "layer_types", None) or ()) - _SUPPORTED_LAYER_TYPES:
        raise NotBlended("model", f"it has layers of {unsupported.pop()}")

    forward = _TransformersForward(model, traits)
    max_positions = getattr(config, "max_position_embeddings", None) or _DEFAULT_MAX_POSITIONS
    max_positions = min(max_positions, max_cacheable_tokens(model))
    vocabulary = self_test_vocabulary(model)
    device = traits.devices[0]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            rotations = rope.measure_rotations(forward, traits.kv_shape.layers, max_positions, vocabulary, device)
            kernels = _open_tested_kernels(model, traits, forward)
            if kernels is None:
                _check_scattered_tokens(model, traits, forward, kernels=None)
    except NotBlended:
        raise
    except Exception as error:
        raise NotBlended("model", f"the self-test failed with {error!r}") from error
    return Blender(forward, rotations, kernels)


def _open_tested_kernels(
    model: PreTrainedModel, traits: ModelTraits, forward: "_TransformersForward"
) -> BlendKernels | None:
    """Return a GPU's kernels if the model computes the same KV with them as with its own attention."""
    shape = traits.kv_shape
    kernels = open_kernels(traits.devices[0], cast(torch.dtype, shape.dtype), shape.head_dim, shape.value_dim or 0)
    if kernels is None:
        return None
    try:
        _check_scattered_tokens(model, traits, forward, kernels)
    except Exception as error:  # noqa: BLE001 (whatever else a model does with its mask, a real one may still serve)
        log.warning("this model's attention is not plain SDPA (%s), so its blends use masks and are slower", error)
        return None
    return kernels


class _TransformersForward:
    """The blend's `ModelForward`: runs the model on the tokens of one pass."""

    def __init__(self, model: PreTrainedModel, traits: ModelTraits) -> None:
        self._model = model
        self._windows = set(traits.kv_shape.windows or ())
        self._takes_logits_to_keep = "logits_to_keep" in forward_parameters(model)

    def __call__(self, tokens: torch.Tensor, attention: BlendPass) -> None:
        kv_cache = _InPlaceCache(attention) if attention.reads_in_place else _PassCache(attention)
        masks = {}
        for window in self._windows:
            layer_type = "sliding_attention" if window else "full_attention"
            masks[layer_type] = kv_cache.make_mask(window, self._model.dtype)
        inputs: dict[str, Any] = {
            "input_ids": tokens[None],
            "position_ids": attention.positions[None],
            # Only a model with several types of layer takes a mask for each.
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            "use_cache": True,
            CACHE_ARGUMENT: kv_cache,
        }
        if self._takes_logits_to_keep:
            inputs["logits_to_keep"] = 1
        with torch.no_grad():
            self._model(**inputs)


class _PassCache(DynamicCache):
    """A cache that keeps nothing. It gives each layer's new KV to a pass, which returns the KV to attend to."""

    def __init__(self, blend_pass: BlendPass) -> None:
        super().__init__()
        self._pass = blend_pass
        self._key_class = _make_reporting_tensor_class(blend_pass) if blend_pass.watches_attention else None

    def make_mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """Return the model's attention mask for the layers that have this window."""
        return additive_mask(self._pass.mask(window), dtype)[None, None]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> LayerKV:
        # The model has [1, head, token, dim], and the pass has [token, head, dim].
        keys, values = self._pass.update(layer_idx, key_states[0].transpose(0, 1), value_states[0].transpose(0, 1))
        keys = keys.transpose(0, 1)[None]
        values = values.transpose(0, 1)[None]
        if self._key_class:
            keys = keys.as_subclass(self._key_class)
        return keys, values


class _InPlaceCache(DynamicCache):
    """A cache that gives the model no keys to attend to. Its masks put the pass's attention in the place of SDPA."""

    def __init__(self, blend_pass: BlendPass) -> None:
        super().__init__()
        self._pass = blend_pass
        self._pending: tuple[int, KeysAndValues] | None = None  # the layer that is about to attend, and its new KV

    def make_mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """Return the model's attention mask for the layers that have this window."""
        positions = self._pass.positions
        mask = positions.new_empty(1, 1, len(positions), 0, dtype=dtype).as_subclass(_AttendingMask)
        mask.attend = functools.partial(self._attend, window)
        return mask

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> LayerKV:
        if self._pending:
            raise NotBlended("model", "a layer does not call SDPA with the mask that it was given")
        self._pending = (layer_idx, (key_states[0].transpose(0, 1), value_states[0].transpose(0, 1)))
        return key_states[:, :, :0], value_states[:, :, :0]

    def _attend(self, window: int | None, queries: torch.Tensor, scale: float | None) -> torch.Tensor:
        if self._pending is None:
            raise NotBlended("model", "a layer calls SDPA more than once")
        layer, kv = self._pending
        self._pending = None
        scale = queries.shape[-1] ** -0.5 if scale is None else scale
        return self._pass.attend(layer, queries[0].transpose(0, 1), kv, scale, window).transpose(0, 1)[None]


class _AttendingMask(torch.Tensor):
    """A mask of no keys. A call of SDPA that is given one becomes a call of its `attend`."""

    attend: Callable[[torch.Tensor, float | None], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return kwargs["attn_mask"].attend(args[0], kwargs.get("scale"))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _make_reporting_tensor_class(blend_pass: BlendPass) -> type[torch.Tensor]:
    """Return a tensor class for keys, through which a pass sees the attention of a model that is not changed."""

    class AttentionReportingTensor(torch.Tensor):
        """Whatever is computed from one is one too, up to the softmax or SDPA call, which it reports."""

        @classmethod
        def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is not functional.scaled_dot_product_attention and func not in _SOFTMAX_FUNCTIONS:
                return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            kwargs = kwargs or {}
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if func in _SOFTMAX_FUNCTIONS:
                    blend_pass.on_attention_weights(result[0, :, blend_pass.watched_tokens])
                else:
                    queries = args[0][0].transpose(0, 1)
                    keys = args[1][0].transpose(0, 1)
                    scale = kwargs.get("scale") or queries.shape[-1] ** -0.5
                    blend_pass.compute_attention_weights(queries, keys, scale, kwargs["attn_mask"][0, 0])
            return result

    return AttentionReportingTensor


def _check_scattered_tokens(
    model: PreTrainedModel, traits: ModelTraits, forward: _TransformersForward, kernels: BlendKernels | None
) -> None:
    """Raise `NotBlended` unless tokens that are computed again on their own get the same KV, and show attention."""
    token_ids = self_test_tokens(model, 0, _TEST_PROMPT_TOKENS)
    buffers = KVBuffers.empty(traits.kv_shape, [0], _TEST_PROMPT_TOKENS, traits.devices)
    prefill(model, token_ids[None], torch.ones_like(token_ids[None]), buffers.as_cache(0))
    kv = PagedKV(buffers.pages(), ROW_BLOCKS, kernels)
    last_layer = kv.num_layers - 1
    prefilled = [side.clone() for side in kv.keys_and_values(last_layer)]

    positions = torch.tensor(_TEST_POSITIONS)
    question_start = _TEST_PROMPT_TOKENS - 1
    scores = torch.zeros(question_start, device=kv.device)
    question = QuestionPass(scores, positions, kv, question_start, lambda _layer: None)
    question.run(forward, token_ids[positions].to(kv.device))

    for prefilled_side, recomputed_side in zip(prefilled, kv.keys_and_values(last_layer), strict=True):
        expected = prefilled_side[:, positions].float()
        actual = recomputed_side[:, positions].float()
        if not (expected - actual).norm() <= rounding_tolerance(buffers.dtype) * expected.norm():  # a NaN fails too
            raise NotBlended("model", "tokens that are computed apart from their neighbours get other KV")
    if not scores.sum() > 0:
        raise NotBlended("model", "its attention cannot be watched; load it with attn_implementation 'sdpa' or 'eager'")
