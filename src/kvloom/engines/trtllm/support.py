"""Refuses, at the start, the engine settings and the models whose KV this connector could get wrong."""

from collections.abc import Mapping
from typing import Any

from kvloom.engines.trtllm.identity import reads_own_files


def check_engine(llm_args: Any) -> None:
    """Raise ValueError if the engine has a setting that is not supported."""
    kv_config = llm_args.kv_cache_config
    splits_layers_or_tokens = llm_args.pipeline_parallel_size > 1 or llm_args.context_parallel_size > 1
    worker_extension = getattr(llm_args, "ray_worker_extension_cls", None)
    _refuse_if_used(
        {
            "pipeline or context parallelism": splits_layers_or_tokens,
            "attention data parallelism": llm_args.enable_attention_dp,
            "an engine without block reuse, which drops what is loaded": not kv_config.enable_block_reuse,
            "max_attention_window": kv_config.max_attention_window,
            "speculative decoding": llm_args.speculative_config,
            "sparse attention": getattr(llm_args, "sparse_attention_config", None),
            "NVFP4 KV, whose scales are in a pool of their own": "fp4" in str(kv_config.dtype).lower(),
            "weights that are not read from the model's own files": not reads_own_files(llm_args),
            "a worker extension, which may update the weights unseen": worker_extension,
        }
    )


def check_model(text_config: Mapping[str, Any]) -> None:
    """Raise ValueError if the model has a feature that is not supported."""
    has_sliding_window = text_config.get("sliding_window") and text_config.get("use_sliding_window", True)
    has_chunked_attention = text_config.get("attention_chunk_size")
    _refuse_if_used(
        {
            "sliding windows, whose blocks are taken back unannounced": has_sliding_window or has_chunked_attention,
            "encoder-decoder models": text_config.get("is_encoder_decoder"),
        }
    )


def _refuse_if_used(features: Mapping[str, object]) -> None:
    for feature, is_used in features.items():
        if is_used:
            raise ValueError(f"kvloom does not support {feature} in TensorRT-LLM; run without its connector")
