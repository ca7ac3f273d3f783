"""One call of `generate`, read as `generate` will read it. Whatever could change KV unseen is a bypass."""

import inspect
import reprlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation.configuration_utils import GenerationMode

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.images import Images

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
# Each wants results for every prompt token, brings a cache of its own, or changes the prompt.
_UNSERVED = (
    *("assistant_model", "custom_generate", "synced_gpus", "cache_implementation", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "token_healing"),
)


class Request:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        named = _SIGNATURE.bind(model, *args, **kwargs).arguments
        rest = named.pop("kwargs", {})
        config, inputs = model._prepare_generation_config(named.get("generation_config"), **rest)
        _check_options(model, config, named)
        # What goes to `generate` unchanged, and then what is for the model itself.
        self.options = {name: value for name, value in named.items() if name not in ("self", "inputs")}
        self.options |= {name: value for name, value in rest.items() if name not in inputs or name == "tokenizer"}
        inputs = {name: value for name, value in inputs.items() if value is not None and name != "tokenizer"}
        self.ids = ids = inputs.pop("input_ids", None) if named.get("inputs") is None else named["inputs"]
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
            raise Bypass("arguments", "the prompt is not a batch of token ids")
        self.width: int = ids.shape[1]
        self.end_tokens = set(
            torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).view(-1).tolist()
        )
        if "attention_mask" not in inputs:
            inputs["attention_mask"] = _implied_mask(ids, config.pad_token_id, self.end_tokens)
        self.pads = _pads(ids, inputs["attention_mask"])
        self.beams: int = config.num_beams
        self.copies: int = max(config.num_beams, config.num_return_sequences)  # that generate makes of each row
        self.images = Images(model, ids, inputs, self.copies)
        self.max_columns = longest_prompt(model)
        if self.width > self.max_columns:
            raise Bypass("rope", f"past {self.max_columns} tokens, this model's RoPE depends on the prompt's length")

    def check_vocabulary(self, model: Any) -> None:
        size = model.get_input_embeddings().weight.shape[0]
        outside = set(self.ids[(self.ids < 0) | (self.ids >= size)].tolist())
        if outside := outside - {getattr(model.config, "image_token_id", None)}:
            raise ValueError(f"token id {min(outside)} is out of range: this model's ids run from 0 to {size - 1}")


def longest_prompt(model: Any) -> int:
    """Past it, a token's KV depends on the prompt's length."""
    return min(_rope_thresholds(model.config.get_text_config(decoder=True)), default=sys.maxsize) - 1


def as_batch(input_ids: Any) -> torch.Tensor:
    try:
        ids: torch.Tensor | None = torch.atleast_2d(torch.as_tensor(input_ids))
    except (TypeError, ValueError, RuntimeError):
        ids = None
    if ids is None or ids.ndim != 2 or (ids.numel() and ids.is_floating_point()):
        raise ValueError(f"input_ids must be token ids, in one row or several, not {reprlib.repr(input_ids)}")
    return ids.long()


def _check_options(model: Any, config: Any, named: Mapping[str, Any]) -> None:
    for name in _UNSERVED:
        if named.get(name) or getattr(config, name, None):
            raise Bypass("arguments", f"{name} is set")
    if config.use_cache is False:
        raise Bypass("arguments", "use_cache is off")
    if (mode := config.get_generation_mode()) not in _MODES:
        raise Bypass("arguments", f"{mode.value} is not supported")
    if torch.is_autocast_enabled(model.device.type):
        raise Bypass("autocast", "autocast changes the precision of KV; load the model in that dtype instead")


def _implied_mask(ids: torch.Tensor, pad: Any, end_tokens: set[int]) -> torch.Tensor:
    return torch.ones_like(ids) if pad is None or int(pad) in end_tokens else (ids != int(pad)).long()


def _pads(ids: torch.Tensor, mask: Any) -> list[int]:
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
        raise Bypass("padding", "attention_mask does not have the shape of the token ids")
    pads = (mask == 0).sum(1).cpu()
    if not (mask.cpu() == (torch.arange(ids.shape[1]) >= pads[:, None])).all() or pads.max() == ids.shape[1]:
        raise Bypass("padding", "attention_mask hides more than padding on the left")
    return pads.tolist()


def _rope_thresholds(config: Any) -> Iterator[int]:
    """The lengths from which dynamic NTK and LongRoPE change every token's keys."""
    given = getattr(config, "rope_parameters", None) or {}
    for rope in (given, *given.values()):  # one for the model, or one for each type of layer
        kind = rope.get("rope_type", "") if isinstance(rope, Mapping) else ""
        if "dynamic" in kind:
            yield config.max_position_embeddings
        elif kind == "longrope":
            yield rope["original_max_position_embeddings"]
