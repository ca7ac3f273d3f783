"""A tiny Qwen2-VL with random weights, which takes images and video, and a tokenizer for the tiny models."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tiny import SIZES

SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(196, 200)  # their token ids


def tokenizer(special):
    """Return a tokenizer in which the word "w7" is token 7, and the `special` tokens follow the last word."""
    words = [f"w{token_id}" for token_id in range(START)]
    vocabulary = {word: token_id for token_id, word in enumerate([*words, *special])}
    word_level = Tokenizer(models.WordLevel(vocabulary, "w2"))
    word_level.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_level, extra_special_tokens=special, pad_token="w0"
    )


def save_qwen2_vl(folder):
    """Write the model and its processor to `folder`, and return that."""
    text_config = SIZES | {
        "hidden_size": 128,
        "num_attention_heads": 2,
        "initializer_range": 0.08,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]},
    }
    vision_config = {
        "depth": 1,
        "embed_dim": 64,
        "num_heads": 1,
        "hidden_size": 128,
        "initializer_range": 0.08,
        "in_chans": 3,  # SGLang reads this name, which the published checkpoints have
    }
    config = transformers.Qwen2VLConfig(
        text_config=text_config,
        vision_config=vision_config,
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)

    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    image_processor = transformers.Qwen2VLImageProcessor(size=size)
    video_processor = transformers.Qwen2VLVideoProcessor(size=size)
    transformers.Qwen2VLProcessor(image_processor, tokenizer(SPECIAL), video_processor).save_pretrained(folder)
    return folder
