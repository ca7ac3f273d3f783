"""Which KV one engine may take from another."""

from collections.abc import Mapping
from typing import Any

from kvloom.identity import fingerprint

# Engines are free to order a key's dimensions as they like. For these, tests show by logits that they agree.
SHARED_MODEL_TYPES = frozenset({"gpt2", "llama", "mistral", "qwen2", "qwen3"})


def specialise(checkpoint: str, differences: Mapping[str, Any]) -> str:
    """The fingerprint of a checkpoint as one engine runs it. With no differences, all engines share it."""
    return fingerprint({}, {"checkpoint": checkpoint, **differences}) if differences else checkpoint


def of_ranks(*fingerprints: str) -> str:
    """The fingerprint of a model from each rank's. They differ for a sharded checkpoint, or if a branch has moved."""
    return fingerprints[0] if len(set(fingerprints)) == 1 else specialise("ranks", {"ranks": fingerprints})
