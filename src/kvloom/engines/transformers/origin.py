"""The checkpoint that a model in memory came from, so that it can share KV with other engines.

A model's recorded path proves nothing. So once, the checkpoint is loaded again and must give the same fingerprint.
"""

import contextlib
import logging
from typing import Any

import torch
import transformers

from kvloom import host
from kvloom.checkpoint import Unidentified, checkpoint_fingerprint, find_folder, recall, remember
from kvloom.engines.sharing import SHARED_MODEL_TYPES
from kvloom.engines.transformers.digests import Digests
from kvloom.engines.transformers.fingerprint import identify

log = logging.getLogger("kvloom")


def known_names(fingerprint: str) -> list[str]:
    """The checkpoints that were last and first shown to give this model, and then its own fingerprint."""
    checkpoints = [recall(f"{fingerprint}-{which}") for which in ("last", "first")]
    return [*dict.fromkeys(found.hex() for found in checkpoints if found), fingerprint]


def trace_origin(model: Any, fingerprint: str, digests: Digests) -> None:
    if model.config.model_type not in SHARED_MODEL_TYPES or not model.name_or_path:
        return
    with contextlib.suppress(Unidentified):
        folder = find_folder(model.name_or_path, getattr(model.config, "_commit_hash", None))
        checkpoint = checkpoint_fingerprint(folder)
        if checkpoint not in known_names(fingerprint):
            if 2 * model.get_memory_footprint() > host.available_memory():
                log.info("there is no room to load %s again, so its KV is not shared with other engines", folder)
                return
            same = identify(_load_like(model, str(folder)), digests).fingerprint == fingerprint
            if not same or checkpoint_fingerprint(folder) != checkpoint:
                return
        for which in ("last",) if recall(f"{fingerprint}-first") else ("last", "first"):
            remember(f"{fingerprint}-{which}", bytes.fromhex(checkpoint))


def _load_like(model: Any, folder: str) -> Any:
    with contextlib.ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            stack.callback(transformers.logging.enable_progress_bar)
        stack.enter_context(torch.random.fork_rng([]))
        attention = model.config._attn_implementation
        return type(model).from_pretrained(folder, dtype=model.dtype, attn_implementation=attention)
