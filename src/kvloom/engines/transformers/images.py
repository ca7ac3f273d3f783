"""The images of a request: which tokens each one fills, what it shows, and how to leave it out of a resumed call.

Processors lay images out in their own ways, so each family of models is listed here. Images for any other model make
the request run uncached.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from kvloom.core.keys import encode_for_hash
from kvloom.core.prompt import Media
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import tensor_sha256

ModelInputs = Mapping[str, Any]  # the model's arguments, other than the token ids
ImageTensors = list[torch.Tensor]  # all that the model is told of one image

# Older releases put Gemma 3's two-way image mask in the wrong place when a call starts in the middle of a prompt.
GEMMA_RESUMES_BEFORE_IMAGES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


class _StackedLayout:
    """`pixel_values` is [image, channel, height, width], and every image fills as many tokens."""

    image_arguments: tuple[str, ...] = ("pixel_values",)

    def __init__(self, token_type_argument: str | None = None) -> None:
        self.token_type_argument = token_type_argument  # the model's argument that flags image tokens

    def split_images(self, inputs: ModelInputs) -> list[ImageTensors]:
        """Return each image's tensors, in the order of the prompts."""
        return [[pixels] for pixels in inputs["pixel_values"]]

    def relative_sizes(self, images: list[ImageTensors]) -> list[int]:
        """Return numbers that are proportional to the tokens of each image."""
        return [1] * len(images)

    def select_images(self, inputs: ModelInputs, is_kept: torch.Tensor) -> dict[str, Any]:
        """Return the arguments that change when only the flagged images are kept."""
        return {"pixel_values": inputs["pixel_values"][is_kept]}

    def position_ids(self, model: PreTrainedModel, token_ids: torch.Tensor, inputs: ModelInputs) -> torch.Tensor | None:
        """Return the position of every column, or None if positions simply count the tokens."""
        return None


class _TiledLayout(_StackedLayout):
    """`pixel_values` is [row, tile, channel, height, width], and a tile of zeros is padding. A tile is an image."""

    image_arguments = ("pixel_values", "pixel_attention_mask")

    def split_images(self, inputs: ModelInputs) -> list[ImageTensors]:
        by_tile = [inputs[name].flatten(0, 1) for name in self.image_arguments if name in inputs]
        return [[tensor[tile] for tensor in by_tile] for tile in self._real_tiles(inputs)]

    def select_images(self, inputs: ModelInputs, is_kept: torch.Tensor) -> dict[str, Any]:
        pixels = inputs["pixel_values"].clone(memory_format=torch.contiguous_format)
        dropped_tiles = self._real_tiles(inputs)[~is_kept]
        pixels.flatten(0, 1)[dropped_tiles] = 0
        return {"pixel_values": pixels}

    def _real_tiles(self, inputs: ModelInputs) -> torch.Tensor:
        """Return the indices, over all rows, of the tiles that are not padding."""
        pixels: torch.Tensor = inputs["pixel_values"]
        is_real = pixels.flatten(2).any(dim=2).flatten()
        return is_real.nonzero()[:, 0].cpu()


class _PatchGridLayout(_StackedLayout):
    """`pixel_values` is [patch, features], and `image_grid_thw` gives each image's patches."""

    image_arguments = ("pixel_values", "image_grid_thw")

    def split_images(self, inputs: ModelInputs) -> list[ImageTensors]:
        grids = inputs["image_grid_thw"]
        patches_by_image = inputs["pixel_values"].split(grids.prod(dim=1).tolist())
        return [[patches, grid] for patches, grid in zip(patches_by_image, grids, strict=True)]

    def relative_sizes(self, images: list[ImageTensors]) -> list[int]:
        return [len(patches) for patches, _ in images]

    def select_images(self, inputs: ModelInputs, is_kept: torch.Tensor) -> dict[str, Any]:
        grids = inputs["image_grid_thw"]
        is_patch_kept = is_kept.repeat_interleave(grids.prod(dim=1).cpu())
        return {"pixel_values": inputs["pixel_values"][is_patch_kept], "image_grid_thw": grids[is_kept]}

    def position_ids(self, model: Any, token_ids: torch.Tensor, inputs: ModelInputs) -> torch.Tensor:
        # Positions follow from every image's grid. Left alone, the model would reuse those of its last request.
        positions: torch.Tensor = model._prepare_position_ids_for_generation(token_ids, dict(inputs))
        return positions


_LAYOUTS_BY_MODEL_TYPE = {
    "gemma3": _StackedLayout("token_type_ids"),
    "idefics3": _TiledLayout(),
    "llava": _StackedLayout(),
    "qwen2_5_vl": _PatchGridLayout("mm_token_type_ids"),
    "qwen2_vl": _PatchGridLayout("mm_token_type_ids"),
    "smolvlm": _TiledLayout(),
}


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """An image, and the columns of the padded batch that its tokens fill."""

    digest: bytes
    row: int
    start: int
    end: int


class RequestImages:
    """The images among a model's inputs. Any input whose effect on KV is unknown raises `Bypass`."""

    def __init__(
        self, model: PreTrainedModel, token_ids: torch.Tensor, inputs: ModelInputs, copies_per_row: int
    ) -> None:
        self._model = model
        self._token_ids = token_ids
        self._inputs = inputs
        self._copies_per_row = copies_per_row
        self._layout = _LAYOUTS_BY_MODEL_TYPE.get(model.config.model_type)

        known_inputs: set[str | None] = {"attention_mask"}
        if self._layout:
            known_inputs |= {*self._layout.image_arguments, self._layout.token_type_argument}
        if unknown_inputs := sorted(inputs.keys() - known_inputs):
            raise Bypass("arguments", f"the effect of {', '.join(unknown_inputs)} on this model's KV is unknown")
        if self._layout is None and hasattr(model.base_model, "rope_deltas"):
            raise Bypass("model", "it carries positions over from its last request")
        self.all = list(self._place_images(self._layout)) if self._layout else []

    def media_of_row(self, row: int, pad: int) -> list[Media]:
        """Return a row's images for its `Prompt`, which has no padding."""
        images = [image for image in self.all if image.row == row]
        return [Media(image.digest, image.start - pad, image.end - image.start) for image in images]

    def last_resumable_column(self, column: int) -> int:
        """Return the last column up to `column` that is inside no image. A model takes an image whole or not at all."""
        if not self.all:
            return column
        spans = [(image.start, image.end) for image in self.all]
        last_end = max(image.end for image in self.all)
        if self._copies_per_row > 1:  # `generate` repeats the images by counting the whole prompt's image tokens
            spans = [(min(image.start for image in self.all), last_end)]
        if self._model.config.model_type == "gemma3" and not GEMMA_RESUMES_BEFORE_IMAGES:
            spans = [(0, last_end)]
        for start, end in sorted(spans, reverse=True):
            if start < column < end:
                column = start
        return column

    def model_inputs_from(self, column: int) -> dict[str, Any]:
        """Return the model's inputs for a call that resumes at `column`. They leave out the images before it."""
        inputs = dict(self._inputs)
        if self._layout is None or column == 0:
            return inputs
        positions = self._layout.position_ids(self._model, self._token_ids, inputs)
        if positions is not None:
            inputs["position_ids"] = positions
        is_kept = torch.tensor([image.start >= column for image in self.all], dtype=torch.bool)
        if not is_kept.any():
            return {name: value for name, value in inputs.items() if name not in self._layout.image_arguments}
        return inputs | self._layout.select_images(inputs, is_kept)

    def position_ids(self, start: int, end: int) -> torch.Tensor | None:
        """Return the positions of these columns, or None if positions simply count the tokens."""
        if self._layout is None:
            return None
        positions = self._layout.position_ids(self._model, self._token_ids, self._inputs)
        return None if positions is None else positions[..., start:end]

    def flag_trailing_text(self, start: int, end: int) -> torch.Tensor:
        """Flag, for each row, those of these columns that come after every image that starts before `end`."""
        is_text = torch.ones(len(self._token_ids), end - start, dtype=torch.bool)
        for image in self.all:
            if image.start < end:
                is_text[image.row, : max(image.end - start, 0)] = False
        return is_text

    def _place_images(self, layout: _StackedLayout) -> Iterator[PlacedImage]:
        """Yield each image with its share of the image tokens, or raise `Bypass` if they do not match."""
        is_image_token = self._token_ids == self._model.config.image_token_id
        token_types = self._inputs.get(layout.token_type_argument) if layout.token_type_argument else None
        if token_types is not None and not torch.equal(token_types.long().cpu(), is_image_token.long().cpu()):
            raise Bypass("media", f"{layout.token_type_argument} flags other tokens than the images'")
        token_places = is_image_token.nonzero().tolist()  # the row and column of each
        images = layout.split_images(self._inputs) if "pixel_values" in self._inputs else []
        if bool(token_places) != bool(images):
            raise Bypass("media", "there are image tokens without pixels, or pixels without image tokens")

        sizes = layout.relative_sizes(images)
        first_token = 0
        for tensors, size in zip(images, sizes, strict=True):
            num_tokens, remainder = divmod(len(token_places) * size, sum(sizes))
            row, first_column = token_places[first_token]
            last_row, last_column = token_places[first_token + num_tokens - 1]
            if remainder or row != last_row:
                raise Bypass("media", "the images do not match the image tokens")
            first_token += num_tokens
            # Token types change an image's attention or its positions, so whether they are given counts too.
            image_digest = sha256(encode_for_hash([*map(tensor_sha256, tensors), int(token_types is None)])).digest()
            yield PlacedImage(image_digest, row, first_column, last_column + 1)
