"""A vLLM request as the cache sees it: its options, and all that shapes its KV."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kvloom.checkpoint import Unidentified, file_digests, find_folder
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.weights import adapter_fingerprint
from kvloom.identity import fingerprint, tensor_digest
from kvloom.prompt import Media, Prompt
from kvloom.values import did_you_mean, parse_switch, whole_number

PREFIX = "kvloom."
EMBEDDING_RUN = 256  # tokens of prompt embeddings that share a digest
_CONTENT_ID = re.compile(r"(?!.*uuid:)(.*:)?[0-9a-f]{64,128}")
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


@dataclass(slots=True)
class Options:
    """From `kv_transfer_params`."""

    tags: dict[str, str] = field(default_factory=dict)
    skip_save: bool = False
    skip_load: bool = False
    max_offload_tokens: int = sys.maxsize


@dataclass(frozen=True, slots=True)
class Who:
    """All of a prompt but its tokens, which grow."""

    extras: Prompt
    known_tokens: int  # past these, something is unidentified
    reason: str | None  # and what

    def prompt(self, tokens: list[int]) -> Prompt:
        return Prompt(tokens, self.extras.media, self.extras.adapter, self.extras.salt, self.extras.tags)


def read_options(params: Mapping[str, Any] | None) -> Options:
    """A connector cannot refuse a request, and a misspelt tag must not join tenants. So a mistake is a bypass."""
    options = Options()
    for key, value in (params or {}).items():
        name = key.removeprefix(PREFIX)
        try:
            if name == key or value is None:
                continue
            if name.startswith("tag.") and isinstance(value, str | int):
                options.tags[name.removeprefix("tag.")] = str(value)
            elif name.startswith("tag."):
                raise ValueError("a tag is a string")
            elif name in ("skip_save", "skip_load"):
                setattr(options, name, parse_switch(value))
            elif name == "max_offload_tokens":
                options.max_offload_tokens = whole_number("it", int(value) if isinstance(value, str) else value)
            else:
                known = ("tag.NAME", "skip_save", "skip_load", "max_offload_tokens")
                raise ValueError(f"it is unknown; {did_you_mean(key, (PREFIX + option for option in known))}")
        except ValueError as error:
            raise Bypass("options", f"bad option {key[:100]!r}: {error}") from None
    return options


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
    return fingerprint(files, {name: getattr(settings, name, None) for name in _MEDIA_SETTINGS} | {"tower": tower})


def identify(request: Any, options: Options, context: str | None) -> Who:
    """It may read files and hash tensors, so it runs off the scheduler's thread."""
    if request.resumable:
        raise Bypass("streaming", "a streamed prompt is rewritten as it arrives")
    try:
        adapter = adapter_fingerprint(request.lora_request) if request.lora_request else None
    except Unidentified as doubt:
        raise Bypass("adapter", str(doubt)) from None
    media, known, reason = list(_embeddings(request.prompt_embeds)), sys.maxsize, None
    for item in request.mm_features:
        place = item.mm_position
        if context and _CONTENT_ID.fullmatch(item.identifier):
            media.append(Media(f"{context}:{item.modality}:{item.identifier}", place.offset, place.length))
        else:
            known, reason = min(known, place.offset), "media: an item's id is not a digest of its content"
    return Who(Prompt([], media, adapter, request.cache_salt, options.tags), known, reason)


def _embeddings(embeddings: torch.Tensor | None) -> Iterator[Media]:
    for number, run in enumerate(() if embeddings is None else embeddings.split(EMBEDDING_RUN)):
        data = run.cpu().contiguous().view(torch.uint8).numpy().data
        yield Media(tensor_digest(str(run.dtype), tuple(run.shape), data), number * EMBEDDING_RUN, len(run))
