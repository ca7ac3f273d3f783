"""Works out how many bytes of KV a model has for each token, from its configuration alone."""

from typing import Any

ELEMENT_BYTES = 2  # float16 or bfloat16, in which engines serve
_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_ADVICE = "give --bytes-per-token instead"


def kv_bytes_per_token(model_name: str) -> int:
    """Return the size of one token's KV over all layers. `model_name` is a folder, or a name on Hugging Face."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model_name, trust_remote_code=False).get_text_config(decoder=True)
    except Exception as error:  # noqa: BLE001 (a bad file can raise anything)
        raise ValueError(f"the configuration of {model_name!r} did not load ({error}); {_ADVICE}") from None

    layer_types = _first_set(config, "layer_types", "layers_block_type") or ()
    if other_types := set(layer_types) - _ATTENTION_LAYER_TYPES:
        raise ValueError(
            f"{model_name!r} has {min(other_types)} layers, whose state does not grow by the token; {_ADVICE}"
        )

    try:
        num_layers_with_kv = config.num_hidden_layers - (_first_set(config, "num_kv_shared_layers") or 0)
        num_bytes = int(num_layers_with_kv * _elements_per_layer(config) * ELEMENT_BYTES)
    except (AttributeError, TypeError, ZeroDivisionError):
        num_bytes = 0
    if num_bytes <= 0:
        raise ValueError(f"the configuration of {model_name!r} does not give the shape of its KV; {_ADVICE}")
    return num_bytes


def _elements_per_layer(config: Any) -> Any:
    """Return the number of elements in one token's K and V at one layer."""
    if kv_lora_rank := _first_set(config, "kv_lora_rank"):  # MLA caches one latent vector
        return kv_lora_rank + config.qk_rope_head_dim
    if _first_set(config, "multi_query") and not _first_set(config, "new_decoder_architecture"):
        num_kv_heads = 1
    else:
        num_kv_heads = _first_set(config, "num_key_value_heads", "num_kv_heads") or config.num_attention_heads
    key_dim = _first_set(config, "head_dim") or config.hidden_size // config.num_attention_heads
    value_dim = _first_set(config, "v_head_dim") or key_dim
    return num_kv_heads * (key_dim + value_dim)


def _first_set(config: Any, *names: str) -> Any:
    """Return the first of these attributes that the configuration has and that is not zero or empty, or None."""
    for name in names:
        if value := getattr(config, name, None):
            return value
    return None
