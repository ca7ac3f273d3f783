"""The identity of an image, a clip or a run of prompt embeddings.

vLLM's id of a media item is meant to be a digest, but a caller may choose it, in ways that leave it looking like one.
So the tensors that the model will get are part of the identity too.
"""

import contextlib
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from cachetools import LRUCache

from kvloom.checkpoint import Unidentified, file_digests
from kvloom.core.fingerprint import compute_fingerprint
from kvloom.core.prompt import Media
from kvloom.engines.identity import tensor_checksum, tensor_sha256
from kvloom.engines.vllm.identity.config_files import find_config_folder

EMBEDDING_RUN_TOKENS = 256  # so many tokens of prompt embeddings share a digest
MAX_REMEMBERED_IDS = 1 << 16  # more than vLLM's own caches have room for
DIGEST_ID = re.compile(r"(?!.*uuid:)(.*:)?[0-9a-f]{64,128}")
PROCESSOR_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
)


class MediaIdentifier:
    """Identifies the media items of one engine. Threads may share it."""

    def __init__(self, config: Any) -> None:
        self._processor_fingerprint = _fingerprint_processor(config)
        # If two items have one id, vLLM's own caches answer for the second with the results of the first.
        self._checksums_by_id: LRUCache[str, set[str]] = LRUCache(MAX_REMEMBERED_IDS)
        self._lock = threading.Lock()

    def identify(self, feature: Any) -> Media | None:
        """Return one of a request's `mm_features` as a `Media`, or None if it is not known by its content."""
        # With the processor cache in shared memory, only the workers see the tensors.
        if feature.data is None or "monotonic_id" in feature.data or getattr(feature, "is_metadata_only", False):
            return None
        if self._processor_fingerprint is None or not DIGEST_ID.fullmatch(feature.identifier):
            return None
        content = _checksum(feature.data.get_data())
        with self._lock:
            seen = self._checksums_by_id.setdefault(feature.identifier, set())
            seen.add(content)
            if len(seen) > 1:
                return None
        media_id = f"{self._processor_fingerprint}:{feature.modality}:{feature.identifier}:{content}"
        return Media(media_id, feature.mm_position.offset, feature.mm_position.length)


def identify_prompt_embeds(embeddings: torch.Tensor) -> list[Media]:
    """Return a prompt's embeddings as media items, in runs, so that two prompts can share a prefix."""
    runs = embeddings.split(EMBEDDING_RUN_TOKENS)
    return [Media(tensor_sha256(run), index * EMBEDDING_RUN_TOKENS, len(run)) for index, run in enumerate(runs)]


def _fingerprint_processor(config: Any) -> str | None:
    """Fingerprint what turns an item into embeddings, besides the weights. Return None if the ids are not digests."""
    mm_config = config.model_config.multimodal_config
    if mm_config is None:
        return None
    if mm_config.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching:
        return None  # the ids then come from a counter, which starts again with the engine
    digests = {}
    with contextlib.suppress(Unidentified):  # the model's own fingerprint is then valid for this run alone
        digests = file_digests(find_config_folder(config.model_config).glob("*processor_config.json"))
    if scales_path := getattr(mm_config, "mm_encoder_fp8_scale_path", None):
        digests |= file_digests([Path(scales_path)])
    settings = {name: getattr(mm_config, name, None) for name in PROCESSOR_SETTINGS}
    settings["tower"] = getattr(config.lora_config, "enable_tower_connector_lora", False)
    return compute_fingerprint(digests, settings)


def _checksum(value: object) -> str:
    """Return a fast checksum, as a video's tensors are large. It only has to tell apart items that share an id."""
    if isinstance(value, torch.Tensor):
        value = tensor_checksum(value.cpu())
    elif isinstance(value, Mapping):
        value = sorted((name, _checksum(field)) for name, field in value.items())
    elif isinstance(value, list | tuple):
        value = [_checksum(item) for item in value]
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
