"""One call of `generate`, read as `generate` will read it. Whatever could change KV unseen raises `Bypass`."""

import inspect
import reprlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from kvloom.engines.bypass import Bypass
from kvloom.engines.transformers.forward_pass import vocabulary_size
from kvloom.engines.transformers.images import RequestImages

_GENERATE_SIGNATURE = inspect.signature(GenerationMixin.generate)
_SUPPORTED_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
# Each wants results for every prompt token, brings a cache of its own, or changes the prompt.
_UNSUPPORTED_OPTIONS = (
    "assistant_model",
    "custom_generate",
    "synced_gpus",
    "cache_implementation",
    "prefill_chunk_size",
    "output_attentions",
    "output_hidden_states",
    "token_healing",
)


class GenerateRequest:
    """The arguments of one call, as the prompt, the model's other inputs, and the options of `generate` itself."""

    def __init__(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        named_arguments = _GENERATE_SIGNATURE.bind(model, *args, **kwargs).arguments
        other_arguments = named_arguments.pop("kwargs", {})
        generator: Any = model  # only its subclasses have `GenerationMixin`
        config, model_inputs = generator._prepare_generation_config(
            named_arguments.get("generation_config"), **other_arguments
        )
        _check_options(model, config, named_arguments)

        # transformers leaves the tokenizer among the model's inputs, though only `generate` uses it.
        model_inputs = {name: value for name, value in model_inputs.items() if name != "tokenizer"}
        self.options = {name: value for name, value in named_arguments.items() if name not in ("self", "inputs")}
        self.options |= {name: value for name, value in other_arguments.items() if name not in model_inputs}
        model_inputs = {name: value for name, value in model_inputs.items() if value is not None}

        token_ids = named_arguments.get("inputs")
        if token_ids is None:
            token_ids = model_inputs.pop("input_ids", None)
        self.token_ids = _checked_token_ids(token_ids)
        self.num_columns = self.token_ids.shape[1]  # the length of each row, with its padding
        self.eos_token_ids = _eos_token_ids(config)
        if "attention_mask" not in model_inputs:
            model_inputs["attention_mask"] = _infer_mask(self.token_ids, config.pad_token_id, self.eos_token_ids)
        self.pads = _count_padding(self.token_ids, model_inputs["attention_mask"])  # the columns before each row

        self.num_beams: int = config.num_beams
        self.copies_per_row: int = max(config.num_beams, config.num_return_sequences)  # that `generate` makes
        self.images = RequestImages(model, self.token_ids, model_inputs, self.copies_per_row)
        self.max_columns = max_cacheable_tokens(model)
        if self.num_columns > self.max_columns:
            raise Bypass("rope", f"past {self.max_columns} tokens, this model's RoPE depends on the prompt's length")

    def check_vocabulary(self, model: PreTrainedModel) -> None:
        """Raise ValueError for a token id that has no embedding. The placeholder of an image needs none."""
        size = vocabulary_size(model)
        out_of_range = set(self.token_ids[(self.token_ids < 0) | (self.token_ids >= size)].tolist())
        out_of_range.discard(getattr(model.config, "image_token_id", None))
        if out_of_range:
            raise ValueError(f"token id {min(out_of_range)} is out of range: this model's ids run from 0 to {size - 1}")


def max_cacheable_tokens(model: PreTrainedModel) -> int:
    """Return the length past which a token's KV depends on the length of the prompt."""
    thresholds = _rope_thresholds(model.config.get_text_config(decoder=True))
    return min(thresholds, default=sys.maxsize) - 1


def as_token_batch(input_ids: Any) -> torch.Tensor:
    """Return one row of token ids, or several, as a [row, column] tensor, or raise ValueError."""
    try:
        token_ids: torch.Tensor | None = torch.atleast_2d(torch.as_tensor(input_ids))
    except (TypeError, ValueError, RuntimeError):
        token_ids = None
    # An empty list becomes a tensor of floats.
    if token_ids is None or token_ids.ndim != 2 or (token_ids.numel() and token_ids.is_floating_point()):
        raise ValueError(f"input_ids must be token ids, in one row or several, not {reprlib.repr(input_ids)}")
    return token_ids.long()


def _check_options(model: PreTrainedModel, config: GenerationConfig, named_arguments: Mapping[str, Any]) -> None:
    for name in _UNSUPPORTED_OPTIONS:
        if named_arguments.get(name) or getattr(config, name, None):
            raise Bypass("arguments", f"{name} is set")
    if config.use_cache is False:
        raise Bypass("arguments", "use_cache is off")
    mode = config.get_generation_mode()
    if mode not in _SUPPORTED_MODES:
        raise Bypass("arguments", f"{mode.value} is not supported")
    if torch.is_autocast_enabled(model.device.type):
        raise Bypass("autocast", "autocast changes the precision of KV; load the model in that dtype instead")


def _checked_token_ids(prompt: object) -> torch.Tensor:
    if not isinstance(prompt, torch.Tensor) or prompt.ndim != 2 or prompt.is_floating_point() or not prompt.numel():
        raise Bypass("arguments", "the prompt is not a batch of token ids")
    return prompt


def _eos_token_ids(config: GenerationConfig) -> set[int]:
    if config.eos_token_id is None:
        return set()
    return set(torch.as_tensor(config.eos_token_id).view(-1).tolist())


def _infer_mask(token_ids: torch.Tensor, pad_token_id: int | torch.Tensor | None, eos_ids: set[int]) -> torch.Tensor:
    """Return the attention mask that `generate` assumes when it is given none."""
    if pad_token_id is None or int(pad_token_id) in eos_ids:
        return torch.ones_like(token_ids)
    return (token_ids != int(pad_token_id)).long()


def _count_padding(token_ids: torch.Tensor, mask: object) -> list[int]:
    """Return the columns of padding before each row. Raise `Bypass` if the mask hides anything else, or a whole row."""
    if not isinstance(mask, torch.Tensor) or mask.shape != token_ids.shape:
        raise Bypass("padding", "attention_mask does not have the shape of the token ids")
    num_columns = token_ids.shape[1]
    pads = (mask == 0).sum(dim=1).cpu()
    left_padded_mask = torch.arange(num_columns) >= pads[:, None]
    if not (mask.cpu() == left_padded_mask).all() or pads.max() == num_columns:
        raise Bypass("padding", "attention_mask hides more than padding on the left")
    return pads.tolist()


def _rope_thresholds(config: PreTrainedConfig) -> Iterator[int]:
    """Yield the lengths from which dynamic NTK and LongRoPE change every token's keys."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # one for the model, or one for each type of layer
        rope_type = rope.get("rope_type", "") if isinstance(rope, Mapping) else ""
        if "dynamic" in rope_type:
            yield config.max_position_embeddings
        elif rope_type == "longrope":
            yield rope["original_max_position_embeddings"]
