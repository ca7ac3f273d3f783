"""What names an image, a clip or a run of prompt embeddings.

vLLM's id of an item is meant to be a digest, but a caller may choose it, in ways that leave it looking like one. So
the tensors that the model will get are part of the name too.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from kvloom.checkpoint import Unidentified, file_digests, find_folder
from kvloom.identity import fingerprint, tensor_digest
from kvloom.prompt import Media

EMBEDDING_RUN = 256  # tokens of prompt embeddings that share a digest
_DIGEST = re.compile(r"(?!.*uuid:)(.*:)?[0-9a-f]{64,128}")
_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


def media_context(config: Any) -> str | None:
    """What turns an item into embeddings, beyond the weights. None if this engine's media ids are not digests."""
    model, settings = config.model_config, config.model_config.multimodal_config
    if settings is None or (settings.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching):
        return None  # they are then a counter, which starts again with the engine
    files = {}
    with contextlib.suppress(Unidentified):  # then the model's own fingerprint holds for this run alone
        folder = find_folder(model.model, model.revision, config.load_config.download_dir)
        files = file_digests(folder.glob("*processor_config.json"))
    tower = getattr(config.lora_config, "enable_tower_connector_lora", False)
    return fingerprint(files, {name: getattr(settings, name, None) for name in _SETTINGS} | {"tower": tower})


def as_media(item: Any, context: str | None) -> Media | None:
    """None if the item's id is plainly not a digest."""
    if not (context and _DIGEST.fullmatch(item.identifier)):
        return None
    # With the processor cache in shared memory, only the workers see the tensors.
    fields = {} if item.data is None or "monotonic_id" in item.data else item.data.get_data()
    name = f"{context}:{item.modality}:{item.identifier}:{_checksum(fields)}"
    return Media(name, item.mm_position.offset, item.mm_position.length)


def embedding_runs(embeddings: torch.Tensor | None) -> Iterator[Media]:
    for number, run in enumerate(() if embeddings is None else embeddings.split(EMBEDDING_RUN)):
        yield Media(tensor_digest(str(run.dtype), tuple(run.shape), _bytes(run)), number * EMBEDDING_RUN, len(run))


def _checksum(value: object) -> str:
    """Fast, as a video's tensors are large. It only has to tell apart items that were given one id."""
    if isinstance(value, torch.Tensor):
        value = value.dtype, value.shape, xxhash.xxh3_128_digest(_bytes(value))
    elif isinstance(value, Mapping):
        value = sorted((name, _checksum(field)) for name, field in value.items())
    elif isinstance(value, list | tuple):
        value = list(map(_checksum, value))
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
