"""Fingerprints: the hash that identifies a model or a LoRA adapter in every cache key.

Invariant: a fingerprint covers content, which is the weights and the configuration that affects KV. It never covers
a name or a path.
"""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from kvloom.core.keys import encode_for_hash

# This lists what to leave out, and not what to keep, so that a field which kvloom has never seen causes a miss.
_FIELDS_THAT_DO_NOT_AFFECT_KV = frozenset(
    {
        *("architectures", "auto_map", "name_or_path", "transformers_version", "transformers.js_config"),
        *("dtype", "torch_dtype"),  # how the checkpoint is stored; each tensor's digest has the type in use
        *("bos_token_id", "eos_token_id", "id2label", "label2id", "problem_type", "task_specific_params"),
        *("output_attentions", "output_hidden_states", "return_dict", "use_cache"),
    }
)


def compute_fingerprint(digests: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
    """Return the fingerprint of tensors or files, given by name and digest, and of settings that are JSON values."""
    settings_json = json.dumps(settings, sort_keys=True, default=str)
    return sha256(encode_for_hash((sorted(digests.items()), settings_json))).hexdigest()


def tensor_digest(dtype: str, shape: tuple[int, ...], data: memoryview) -> bytes:
    """Return the SHA-256 of a tensor, whose elements `data` has in row-major order."""
    hasher = sha256(encode_for_hash((dtype, shape)))
    hasher.update(data)
    return hasher.digest()


def normalise_config(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a model's configuration without its private fields and those that do not affect KV, at any depth."""
    return {
        str(name): normalise_config(value) if isinstance(value, Mapping) else value
        for name, value in config.items()
        if name not in _FIELDS_THAT_DO_NOT_AFFECT_KV and not str(name).startswith("_")
    }
