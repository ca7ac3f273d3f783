"""The forward passes that kvloom runs by itself, outside `generate`, and how closely their KV can be compared."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

# The name under which a model takes its KV cache depends on the release of transformers.
_GENERATION_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _GENERATION_PARAMETERS else "past_key_values"

_TOLERANCE_BY_ELEMENT_BYTES = {4: 0.005, 2: 0.1}
_MAX_TEST_VOCABULARY = 61  # a self-test uses only the token ids below this


def prefill(
    model: PreTrainedModel,
    token_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    kv_cache: DynamicCache,
    *,
    positions: torch.Tensor | None = None,
    use_class_forward: bool = False,
) -> None:
    """Append the KV of `token_ids` to `kv_cache`, as `generate` would. The mask also covers the tokens in the cache.

    With `use_class_forward`, a `forward` that was set on the model itself is passed over.
    """
    if positions is None:
        all_positions = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        positions = all_positions[:, -token_ids.shape[1] :]
    inputs: dict[str, Any] = {
        "input_ids": token_ids.to(model.device),
        "attention_mask": attention_mask.to(model.device),
        "use_cache": True,
        CACHE_ARGUMENT: kv_cache,
    }
    accepted = forward_parameters(model)
    if "position_ids" in accepted:
        inputs["position_ids"] = positions.to(model.device)
    if "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = 1
    forward = type(model).forward.__get__(model) if use_class_forward else model
    with torch.no_grad():
        forward(**inputs)


def forward_parameters(model: PreTrainedModel) -> set[str]:
    """Return the names of the parameters of the `forward` that the model's class defines."""
    return set(inspect.signature(type(model).forward).parameters)


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error in KV that rounding can explain, as on other hardware or in a pass of another shape."""
    return _TOLERANCE_BY_ELEMENT_BYTES[min(dtype.itemsize, 4)]


def vocabulary_size(model: PreTrainedModel) -> int:
    """Return the number of token ids for which the model has an embedding."""
    embedding: Any = model.get_input_embeddings()
    return int(embedding.weight.shape[0])


def self_test_vocabulary(model: PreTrainedModel) -> int:
    """Return the number of token ids that a self-test may use."""
    return min(vocabulary_size(model), _MAX_TEST_VOCABULARY)


def self_test_tokens(model: PreTrainedModel, start: int, end: int) -> torch.Tensor:
    """Return the part from `start` to `end` of a fixed sequence of varied token ids."""
    return (torch.arange(start, end) * 7 + 3) % self_test_vocabulary(model)
