"""A transformers model as the blend's `Forward`: its own, with positions, a mask and a cache that calls back."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers import DynamicCache

from kvloom.blend import rope
from kvloom.blend.blender import Blender
from kvloom.blend.passes import PagedKV, Pair, Pass, additive
from kvloom.blend.plan import NotBlended
from kvloom.blend.select import Question
from kvloom.engines.transformers.buffers import Buffers
from kvloom.engines.transformers.probe import CACHE_ARGUMENT, TOLERANCE, Traits, prefill
from kvloom.engines.transformers.request import longest_prompt

_SOFTMAX = (functional.softmax, torch.softmax, torch.Tensor.softmax)
TOKENS = 24  # in the self-test


def make_blender(model: Any, traits: Traits) -> Blender:
    """Raises `NotBlended` if the model fails the self-test."""
    config, forward = model.config.get_text_config(decoder=True), _Forward(model, traits)
    if len(set(traits.devices)) > 1:
        raise NotBlended("model", "its layers are on several devices")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise NotBlended("model", f"it has layers of {others.pop()}")
    longest = min(longest_prompt(model), getattr(config, "max_position_embeddings", None) or 1 << 17)
    vocabulary = min(model.get_input_embeddings().weight.shape[0], 61)
    try:
        with torch.random.fork_rng([device for device in traits.devices[:1] if device.type == "cuda"]):
            rotations = rope.measure(forward, traits.model.layers, longest, vocabulary, traits.devices[0])
            _check_scattered_tokens(model, traits, forward, vocabulary)
    except NotBlended:
        raise
    except Exception as error:
        raise NotBlended("model", f"the self-test failed with {error!r}") from error
    return Blender(forward, rotations)


def _check_scattered_tokens(model: Any, traits: Traits, forward: "_Forward", vocabulary: int) -> None:
    """Computed again on their own, they must get the KV that they had, and show their attention."""
    ids, buffers = (torch.arange(TOKENS) * 7 + 3) % vocabulary, Buffers.empty(traits.model, [0], TOKENS, traits.devices)
    prefill(model, ids[None], torch.ones_like(ids[None]), buffers.as_cache(0))
    kv, positions = PagedKV(buffers.pages(), [0]), torch.tensor([1, 2, 9, 15, 22, 23])
    before = [side.clone() for side in kv.sides(kv.layers - 1)]
    again = Question(scores := torch.zeros(TOKENS - 1, device=kv.device), positions, kv, TOKENS - 1, lambda _: None)
    again.run(forward, ids[positions].to(kv.device))
    for old, new in zip(before, kv.sides(kv.layers - 1), strict=True):
        old, new = old[:, positions].float(), new[:, positions].float()
        if not (old - new).norm() <= TOLERANCE[min(before[0].element_size(), 4)] * old.norm():
            raise NotBlended("model", "tokens that are computed apart from their neighbours get other KV")
    if not scores.sum() > 0:
        raise NotBlended("model", "its attention cannot be watched; load it with attn_implementation 'sdpa' or 'eager'")


class _Forward:
    def __init__(self, model: Any, traits: Traits) -> None:
        self._model, self._windows = model, set(traits.model.windows or ())
        self._last_only = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def __call__(self, tokens: torch.Tensor, attention: Pass) -> None:
        masks = {
            "sliding_attention" if window else "full_attention": additive(attention.mask(window), self._model.dtype)
            for window in self._windows
        }
        shaped = {kind: mask[None, None] for kind, mask in masks.items()}
        inputs = {"input_ids": tokens[None], "position_ids": attention.positions[None], "use_cache": True}
        inputs |= {"attention_mask": shaped if len(shaped) > 1 else shaped.popitem()[1]}
        inputs |= {CACHE_ARGUMENT: _Callback(attention)} | ({"logits_to_keep": 1} if self._last_only else {})
        with torch.no_grad():
            self._model(**inputs)


class _Callback(DynamicCache):
    def __init__(self, attention: Pass) -> None:
        super().__init__()
        self._attention = attention
        self._watched = _watched(attention) if attention.watching else None

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Pair:
        sides = self._attention.update(layer_idx, key_states[0].transpose(0, 1), value_states[0].transpose(0, 1))
        keys, values = (side.transpose(0, 1)[None] for side in sides)
        return keys.as_subclass(self._watched) if self._watched else keys, values


def _watched(attention: Pass) -> type[torch.Tensor]:
    class Watched(torch.Tensor):
        """Keys, and all that is made of them up to the attention weights. So the model need not be changed."""

        @classmethod
        def __torch_function__(cls, call: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if call is not functional.scaled_dot_product_attention and call not in _SOFTMAX:
                return super().__torch_function__(call, types, args, kwargs)  # type: ignore[no-untyped-call]
            with torch._C.DisableTorchFunctionSubclass():
                result = call(*args, **(kwargs := kwargs or {}))
                if call in _SOFTMAX:
                    attention.note_weights(result[0, :, attention.asking])
                else:
                    queries, keys = (side[0].transpose(0, 1) for side in args[:2])
                    scale = kwargs.get("scale") or queries.shape[-1] ** -0.5
                    attention.note_queries(queries, keys, scale, kwargs["attn_mask"][0, 0])
            return result

    return Watched
