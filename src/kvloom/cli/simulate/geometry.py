"""A model's KV bytes a token, from its configuration alone."""

from typing import Any

NUMBER_BYTES = 2  # float16 or bfloat16, as engines serve
_ATTENTION = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_INSTEAD = "give --bytes-per-token instead"


def token_bytes(name: str) -> int:
    """`name` is a folder, or a name on Hugging Face."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config(decoder=True)
    except Exception as error:  # noqa: BLE001  (a bad file can raise anything)
        raise ValueError(f"the configuration of {name!r} did not load ({error}); {_INSTEAD}") from None
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := sorted(set(layers) - _ATTENTION):
        raise ValueError(f"{name!r} has {others[0]} layers, whose state does not grow by the token; {_INSTEAD}")
    try:
        own_layers = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
        size = int(NUMBER_BYTES * own_layers * _numbers(config))
    except (AttributeError, TypeError, ZeroDivisionError):
        size = 0
    if size <= 0:
        raise ValueError(f"the configuration of {name!r} does not give the shape of its KV; {_INSTEAD}")
    return size


def _numbers(config: Any) -> Any:
    """For one token at one layer."""
    if rank := getattr(config, "kv_lora_rank", None):  # MLA
        return rank + config.qk_rope_head_dim
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None)
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        heads = 1
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (heads or config.num_attention_heads) * (width + (getattr(config, "v_head_dim", None) or width))
