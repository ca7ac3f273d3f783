"""A tiny Qwen2-VL with random weights, which takes images and video."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tiny import SIZES

SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(196, 200)


def tokenizer(special):
    vocabulary = {word: n for n, word in enumerate([*map("w{}".format, range(START)), *special])}
    words = Tokenizer(models.WordLevel(vocabulary, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=special, pad_token="w0")


def save_qwen2_vl(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = SIZES | {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.08, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 64, "num_heads": 1, "hidden_size": 128, "initializer_range": 0.08}
    vision["in_chans"] = 3  # SGLang reads this name, which the published checkpoints have
    ids = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE, "video_token_id": VIDEO}
    torch.manual_seed(0)
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}}
    images, videos = transformers.Qwen2VLImageProcessor(**size), transformers.Qwen2VLVideoProcessor(**size)
    transformers.Qwen2VLProcessor(images, tokenizer(SPECIAL), videos).save_pretrained(folder)
    return folder
