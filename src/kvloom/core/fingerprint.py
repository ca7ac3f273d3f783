"""Identity is content: a fingerprint covers weights and the configuration that shapes KV, never a name or path."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from kvloom.core.keys import encode

# A list of what to leave out, not of what to keep: a setting that is new to us must make a miss.
_NOT_ABOUT_KV = frozenset(
    {
        *("architectures", "auto_map", "name_or_path", "transformers_version", "transformers.js_config"),
        *("dtype", "torch_dtype"),  # how the checkpoint is stored; each tensor's digest has the type in use
        *("bos_token_id", "eos_token_id", "id2label", "label2id", "problem_type", "task_specific_params"),
        *("output_attentions", "output_hidden_states", "return_dict", "use_cache"),
    }
)


def tensor_digest(dtype: str, shape: tuple[int, ...], data: memoryview) -> bytes:
    """`data` is the tensor's elements in row-major order."""
    digest = sha256(encode((dtype, shape)))
    digest.update(data)
    return digest.digest()


def normalise_config(config: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): normalise_config(value) if isinstance(value, Mapping) else value
        for name, value in config.items()
        if name not in _NOT_ABOUT_KV and not str(name).startswith("_")
    }


def fingerprint(tensors: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
    """Of a model or an adapter: its tensors' digests by name, and its settings as plain JSON values."""
    return sha256(encode((sorted(tensors.items()), json.dumps(settings, sort_keys=True, default=str)))).hexdigest()
