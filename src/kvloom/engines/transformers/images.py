"""The images of a request: which tokens each one fills, what it shows, and how to leave it out of a resumed call.

Processors lay images out in their own ways, so each family of models is listed here. Images for any other
model make the request run uncached.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch
import transformers

from kvloom.core.keys import encode
from kvloom.core.prompt import Media
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import digest

Inputs = Mapping[str, Any]
# Older releases put Gemma 3's two-way image mask in the wrong place when a call starts in the middle of a prompt.
GEMMA_RESUMES_BEFORE_IMAGES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


class _Stacked:
    """`pixel_values` is [image, channel, height, width], and every image fills as many tokens."""

    arguments: tuple[str, ...] = ("pixel_values",)

    def __init__(self, marker: str | None = None) -> None:
        self.marker = marker  # the argument that flags image tokens

    def split(self, inputs: Inputs) -> list[list[torch.Tensor]]:
        """All that the model is told of each image."""
        return [[image] for image in inputs["pixel_values"]]

    def shares(self, images: list[list[torch.Tensor]]) -> list[int]:
        """Proportional to the tokens of each image."""
        return [1] * len(images)

    def keep(self, inputs: Inputs, kept: torch.Tensor) -> dict[str, Any]:
        return {"pixel_values": inputs["pixel_values"][kept]}

    def resume(self, model: Any, ids: torch.Tensor, inputs: Inputs) -> dict[str, Any]:
        """What else a call needs if it starts in the middle of the prompt."""
        return {}


class _Tiled(_Stacked):
    """`pixel_values` is [row, tile, channel, height, width], and a tile of zeros is padding."""

    arguments = ("pixel_values", "pixel_attention_mask")

    def split(self, inputs: Inputs) -> list[list[torch.Tensor]]:
        given = [inputs[name].flatten(0, 1) for name in self.arguments if name in inputs]
        return [[tensor[tile] for tensor in given] for tile in self._real(inputs)]

    def keep(self, inputs: Inputs, kept: torch.Tensor) -> dict[str, Any]:
        pixels = inputs["pixel_values"].clone(memory_format=torch.contiguous_format)
        pixels.flatten(0, 1)[self._real(inputs)[~kept]] = 0
        return {"pixel_values": pixels}

    def _real(self, inputs: Inputs) -> torch.Tensor:
        pixels: torch.Tensor = inputs["pixel_values"]
        return pixels.flatten(2).any(2).flatten().nonzero()[:, 0].cpu()


class _Patched(_Stacked):
    """`pixel_values` is [patch, features], and `image_grid_thw` gives each image's patches."""

    arguments = ("pixel_values", "image_grid_thw")

    def split(self, inputs: Inputs) -> list[list[torch.Tensor]]:
        grids = inputs["image_grid_thw"]
        return [list(pair) for pair in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True)]

    def shares(self, images: list[list[torch.Tensor]]) -> list[int]:
        return [len(patches) for patches, _ in images]

    def keep(self, inputs: Inputs, kept: torch.Tensor) -> dict[str, Any]:
        grids = inputs["image_grid_thw"]
        patches = kept.repeat_interleave(grids.prod(1).cpu())
        return {"pixel_values": inputs["pixel_values"][patches], "image_grid_thw": grids[kept]}

    def resume(self, model: Any, ids: torch.Tensor, inputs: Inputs) -> dict[str, Any]:
        # Positions follow from every image's grid. Left alone, the model would reuse those of its last request.
        return {"position_ids": model._prepare_position_ids_for_generation(ids, dict(inputs))}


_FAMILIES = {
    "gemma3": _Stacked("token_type_ids"),
    "idefics3": _Tiled(),
    "llava": _Stacked(),
    "qwen2_5_vl": _Patched("mm_token_type_ids"),
    "qwen2_vl": _Patched("mm_token_type_ids"),
    "smolvlm": _Tiled(),
}


@dataclass(frozen=True, slots=True)
class Image:
    id: bytes
    row: int
    start: int  # columns of the padded batch
    end: int


class Images:
    """`inputs` holds the model's arguments other than the token ids. One that is not understood is a bypass."""

    def __init__(self, model: Any, ids: torch.Tensor, inputs: Inputs, copies: int) -> None:
        self._model, self._ids, self._inputs, self._copies = model, ids, inputs, copies
        self._family = family = _FAMILIES.get(model.config.model_type)
        understood = {"attention_mask", *(family.arguments if family else ()), family and family.marker}
        if unknown := sorted(inputs.keys() - understood):
            raise Bypass("arguments", f"the effect of {', '.join(unknown)} on this model's KV is unknown")
        if family is None and hasattr(model.base_model, "rope_deltas"):
            raise Bypass("model", "it carries positions over from its last request")
        self.all = list(self._find(family)) if family else []

    def media(self, row: int, pad: int) -> list[Media]:
        return [Media(image.id, image.start - pad, image.end - image.start) for image in self.all if image.row == row]

    def boundary(self, column: int) -> int:
        """The last column up to `column` that lies inside no image. A model takes an image whole or not at all."""
        spans = [(image.start, image.end) for image in self.all]
        if spans and self._copies > 1:  # generate repeats the images by counting the whole prompt's image tokens
            spans = [(min(start for start, _ in spans), max(end for _, end in spans))]
        if spans and self._model.config.model_type == "gemma3" and not GEMMA_RESUMES_BEFORE_IMAGES:
            spans = [(0, max(end for _, end in spans))]
        for start, end in sorted(spans, reverse=True):
            if start < column < end:
                column = start
        return column

    def inputs_from(self, column: int) -> dict[str, Any]:
        """The arguments for a call whose cache holds the first `column` columns."""
        inputs = dict(self._inputs)
        if self._family is None or not column:
            return inputs
        inputs |= self._family.resume(self._model, self._ids, inputs)
        kept = torch.tensor([image.start >= column for image in self.all], dtype=torch.bool)
        if not kept.any():
            return {name: value for name, value in inputs.items() if name not in self._family.arguments}
        return inputs | self._family.keep(inputs, kept)

    def positions(self, start: int, end: int) -> torch.Tensor | None:
        """Return the positions of these columns, if they do not simply count the tokens."""
        resumed = self._family.resume(self._model, self._ids, self._inputs) if self._family else {}
        return resumed["position_ids"][..., start:end] if resumed else None

    def text_columns(self, start: int, end: int) -> torch.Tensor:
        """Flag, for each row, those of these columns that come after every image that starts before `end`."""
        flags = torch.ones(len(self._ids), end - start, dtype=torch.bool)
        for image in self.all:
            if image.start < end:
                flags[image.row, : max(image.end - start, 0)] = False
        return flags

    def _find(self, family: _Stacked) -> Iterator[Image]:
        flags = self._ids == self._model.config.image_token_id
        marks = self._inputs.get(family.marker or "")
        if marks is not None and not torch.equal(marks.long().cpu(), flags.long().cpu()):
            raise Bypass("media", f"{family.marker} flags other tokens than the images'")
        places, images = flags.nonzero().tolist(), family.split(self._inputs) if "pixel_values" in self._inputs else []
        if bool(places) != bool(images):
            raise Bypass("media", "there are image tokens without pixels, or pixels without image tokens")
        shares, first = family.shares(images), 0
        for tensors, share in zip(images, shares, strict=True):
            count, rest = divmod(len(places) * share, sum(shares))
            (row, start), (last_row, last) = places[first], places[first + count - 1]
            if rest or row != last_row:
                raise Bypass("media", "the images do not match the image tokens")
            first += count
            yield Image(sha256(encode([*map(digest, tensors), int(marks is None)])).digest(), row, start, last + 1)
