"""What names an image, a clip or a run of prompt embeddings.

vLLM's id of an item is meant to be a digest, but a caller may choose it, in ways that leave it looking like one. So
the tensors that the model will get are part of the name too.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from kvloom.checkpoint import Unidentified, file_digests
from kvloom.core.fingerprint import fingerprint
from kvloom.core.prompt import Media
from kvloom.engines.identity import checksum, digest
from kvloom.engines.vllm.config_files import config_folder

EMBEDDING_RUN = 256  # tokens of prompt embeddings that share a digest
REMEMBERED = 1 << 16  # ids; more than vLLM's own caches hold
_DIGEST = re.compile(r"(?!.*uuid:)(.*:)?[0-9a-f]{64,128}")
_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method"),
    *("mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
)


class Names:
    """Threads may share it."""

    def __init__(self, context: str | None) -> None:
        self._context = context
        # By id, the one checksum that it has had. vLLM's own caches answer for a second item with the first's results.
        self._seen: Callable[[str], set[str]] = functools.lru_cache(REMEMBERED)(lambda _: set())

    def of(self, item: Any) -> Media | None:
        """None if the item is in doubt."""
        # With the processor cache in shared memory, only the workers see the tensors.
        unseen = item.data is None or "monotonic_id" in item.data or getattr(item, "is_metadata_only", False)
        if unseen or not (self._context and _DIGEST.fullmatch(item.identifier)):
            return None
        (seen := self._seen(item.identifier)).add(content := _checksum(item.data.get_data()))
        name = f"{self._context}:{item.modality}:{item.identifier}:{content}"
        return Media(name, item.mm_position.offset, item.mm_position.length) if len(seen) == 1 else None


def embedding_runs(embeddings: torch.Tensor | None) -> Iterator[Media]:
    for number, run in enumerate(() if embeddings is None else embeddings.split(EMBEDDING_RUN)):
        yield Media(digest(run), number * EMBEDDING_RUN, len(run))


def media_context(config: Any) -> str | None:
    """What turns an item into embeddings, beyond the weights. None if this engine's media ids are not digests."""
    model, settings = config.model_config, config.model_config.multimodal_config
    if settings is None or (settings.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching):
        return None  # they are then a counter, which starts again with the engine
    files = {}
    with contextlib.suppress(Unidentified):  # then the model's own fingerprint holds for this run alone
        files = file_digests(config_folder(model).glob("*processor_config.json"))
    if scales := getattr(settings, "mm_encoder_fp8_scale_path", None):
        files |= file_digests([Path(scales)])
    tower = getattr(config.lora_config, "enable_tower_connector_lora", False)
    return fingerprint(files, {name: getattr(settings, name, None) for name in _SETTINGS} | {"tower": tower})


def _checksum(value: object) -> str:
    """Fast, as a video's tensors are large. It only has to tell apart items that were given one id."""
    if isinstance(value, torch.Tensor):
        value = checksum(value.cpu())
    elif isinstance(value, Mapping):
        value = sorted((name, _checksum(field)) for name, field in value.items())
    elif isinstance(value, list | tuple):
        value = list(map(_checksum, value))
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
