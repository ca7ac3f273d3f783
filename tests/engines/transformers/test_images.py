"""Prompts with images, for each family of models whose layout of images is known."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kvloom.engines.transformers.images import GEMMA_RESUMES_BEFORE_IMAGES, RequestImages

from tiny import SIZES, check, ids, left_padded

IMAGE = 195  # the token id that stands for a part of an image
START = 194  # the token id before an image
TOKENS_PER_IMAGE = 16
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
QWEN_TEXT = SIZES | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN = {"text_config": QWEN_TEXT, "image_token_id": IMAGE, "vision_start_token_id": START}
TILED = {"vision_config": VISION, "scale_factor": 1, "image_token_id": IMAGE, "pad_token_id": 0}
FAMILIES = {
    "idefics3": TILED | {"text_config": SIZES | {"model_type": "llama"}},
    "smolvlm": TILED | {"text_config": SIZES | {"model_type": "llama"}},
    "llava": {"vision_config": VISION, "text_config": SIZES, "image_token_index": IMAGE, "vision_feature_layer": -1},
    "gemma3": {
        "vision_config": VISION,
        "text_config": SIZES
        | {"head_dim": 8, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
        "image_token_index": IMAGE,
        "mm_tokens_per_image": TOKENS_PER_IMAGE,
    },
    "qwen2_vl": QWEN | {"vision_config": QWEN_VISION | {"embed_dim": 16}},
    "qwen2_5_vl": QWEN
    | {"vision_config": QWEN_VISION | {"out_hidden_size": 32, "intermediate_size": 16, "window_size": 8}},
}


@pytest.fixture(params=FAMILIES)
def kind(request):
    return request.param


@pytest.fixture
def cached(wrap, kind):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **copy.deepcopy(FAMILIES[kind]))).eval()
    for weight in model.parameters():
        if weight.ndim > 1:  # some projections start as zeros
            weight.data.normal_(std=0.15)
    model.generation_config.suppress_tokens = [IMAGE, 0]
    return wrap(model)


def inputs(kind, *rows):
    """Return a model's inputs for a batch. A row lists runs of text by their length, and images by a letter."""
    tokens = []
    pictures = []
    for row in rows:
        row_tokens = []
        row_pictures = []
        for index, part in enumerate(row):
            if isinstance(part, str):
                row_tokens.append(torch.tensor([[START] + [IMAGE] * TOKENS_PER_IMAGE]))
                row_pictures.append(torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(ord(part))))
            else:
                row_tokens.append(ids(part, seed=index))
        tokens.append(torch.cat(row_tokens, 1))
        pictures.append(row_pictures)
    batch = left_padded(*tokens)
    if not any(pictures):
        return batch
    flags = (batch["input_ids"] == IMAGE).long()
    pixels = torch.stack([picture for row in pictures for picture in row])
    if kind in ("idefics3", "smolvlm"):
        pixels = torch.nn.utils.rnn.pad_sequence(pixels.split(list(map(len, pictures))), batch_first=True)
        return batch | {"pixel_values": pixels, "pixel_attention_mask": torch.ones_like(pixels[:, :, 0]).bool()}
    if kind.startswith("qwen"):
        grids = torch.tensor([[1, 8, 8]] * len(pixels))
        return batch | {"pixel_values": pixels.view(-1, 12), "image_grid_thw": grids, "mm_token_type_ids": flags}
    if kind == "gemma3":
        return batch | {"pixel_values": pixels, "token_type_ids": flags}
    return batch | {"pixel_values": pixels}


def before_an_image(kind, tokens):
    """Return the expected length of a hit that ends before an image, which an older Gemma 3 cannot resume from."""
    return tokens if kind != "gemma3" or GEMMA_RESUMES_BEFORE_IMAGES else 0


def test_an_image_hits_only_itself_and_a_hit_never_ends_inside_one(cached, kind):
    # The images fill positions 41 to 56, and 98 to 113.
    assert (check(cached, **inputs(kind, [40, "a", 40, "b", 20])), cached.last.reason) == (0, None)
    assert check(cached, **inputs(kind, [40, "a", 40, "b", 20])) == 128
    assert check(cached, **inputs(kind, [40, "c", 40, "b", 20])) == before_an_image(kind, 32)
    assert check(cached, **inputs(kind, [40, "a", 40, "c", 20])) == before_an_image(kind, 96)
    assert check(cached, **inputs(kind, [40, "a", 2])) == before_an_image(kind, 41)  # 48 are cached
    assert check(cached, **inputs(kind, [40])) == 32  # with no trace of the last request's images
    assert check(cached, **inputs(kind, [40, "a", 40, "c", 20])) == 128


def test_each_row_of_a_batch_keeps_its_own_images(cached, kind):
    check(cached, **inputs(kind, [40, "a", 40, "b", 20], [30, "c", 50]))
    assert check(cached, **inputs(kind, [30, "c", 50])) == 96
    assert check(cached, **inputs(kind, [40, "a", 40, "d", 20], [30, "c", 50])) == before_an_image(kind, 96 + 59)
    assert check(cached, **inputs(kind, [40, "a", 40, "e", 20]), num_beams=2) == before_an_image(kind, 41)
    assert check(cached, **inputs(kind, [40, "a", 40, "e", 20]), num_beams=2) == 128


def test_without_media_identity_another_image_gets_the_first_ones_kv(cached, kind, monkeypatch):
    monkeypatch.setattr(RequestImages, "media_of_row", lambda *_: [])
    check(cached, **inputs(kind, [40, "a", 40]))
    with pytest.raises(AssertionError, match="not close"):
        check(cached, **inputs(kind, [40, "b", 40]))


def test_images_for_a_model_of_an_unlisted_family_run_uncached(cached, kind, monkeypatch):
    monkeypatch.setattr("kvloom.engines.transformers.images._LAYOUTS_BY_MODEL_TYPE", {})
    assert [check(cached, **inputs(kind, [40, "a", 40])) for _ in range(2)] == [0, 0]
    assert "pixel_values" in cached.last.reason


@pytest.mark.parametrize("kind", ["qwen2_vl"])
def test_a_list_on_a_stock_module_is_part_of_the_identity(cached, kind, unchecked_hits):
    check(cached, **inputs(kind, [40, "a", 40]))
    cached.model.model.language_model.rotary_emb.mrope_section = [1, 1, 2]
    assert [check(cached, **inputs(kind, [40, "a", 40])) for _ in range(2)] == [0, 96]
