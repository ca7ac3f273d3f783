"""A vLLM request as the cache sees it: its options, and all that shapes its KV."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvloom.checkpoint import Unidentified
from kvloom.compat.requests import translate
from kvloom.config import FIELDS
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.media import EMBEDDING_RUN as EMBEDDING_RUN
from kvloom.engines.vllm.media import Names, embedding_runs
from kvloom.engines.vllm.media import media_context as media_context
from kvloom.engines.vllm.weights import adapter_fingerprint
from kvloom.prompt import Media, Prompt
from kvloom.values import did_you_mean, parse_lifetime, parse_switch, whole_number

PREFIX = "kvloom."
AWAIT = f"{PREFIX}await_tokens"
_SWITCHES, _COUNTS = ("skip_save", "skip_load", "exact"), ("max_offload_tokens", "await_tokens")
_SETTINGS = ("blend_ratio", "blend_selector")


@dataclass(slots=True)
class Options:
    """From `kv_transfer_params`."""

    tags: dict[str, str] = field(default_factory=dict)
    skip_save: bool = False
    skip_load: bool = False
    max_offload_tokens: int = sys.maxsize
    exact: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # that replace the engine's
    ttl: float | None = None
    hands_off: bool = False  # another engine will decode this prompt
    await_tokens: int = 0  # that a producer has saved, or is saving

    @property
    def in_hand_off(self) -> bool:
        return self.hands_off or self.await_tokens > 0


@dataclass(frozen=True, slots=True)
class Who:
    """All of a prompt but its tokens, which grow."""

    extras: Prompt
    known_tokens: int  # past these, something is unidentified
    reason: str | None  # and what
    lookahead: int = 0  # a draft model's KV at a position depends on this many later tokens

    def prompt(self, tokens: list[int]) -> Prompt:
        """It has one token for each position whose KV `tokens` settle: the last one that the position reads."""
        return Prompt(
            tokens[self.lookahead :], self.extras.media, self.extras.adapter, self.extras.salt, self.extras.tags
        )


def read_options(params: Mapping[str, Any] | None) -> Options:
    """A connector cannot refuse a request, and a misspelt tag must not join tenants. So a mistake is a bypass."""
    options = Options(hands_off=(params or {}).get("do_remote_decode") is True)  # as vLLM's own proxies send it
    try:
        params = translate(params or {})
    except ValueError as error:
        raise Bypass("options", str(error)) from None
    for key, value in params.items():
        name = key.removeprefix(PREFIX)
        try:
            if name == key or value is None:
                continue
            if name.startswith("tag.") and isinstance(value, str | int):
                options.tags[name.removeprefix("tag.")] = str(value)
            elif name.startswith("tag."):
                raise ValueError("a tag is a string")
            elif name in _SWITCHES:
                setattr(options, name, parse_switch(value))
            elif name in _SETTINGS:
                options.settings[name] = FIELDS[name]["parse"](value)
            elif name == "ttl":
                options.ttl = parse_lifetime(value)
            elif name in _COUNTS:
                setattr(options, name, whole_number("it", int(value) if isinstance(value, str) else value))
            else:
                known = ("tag.NAME", "ttl", *_SWITCHES, *_COUNTS, *_SETTINGS)
                raise ValueError(f"it is unknown; {did_you_mean(key, (PREFIX + option for option in known))}")
        except ValueError as error:
            raise Bypass("options", f"bad option {key[:100]!r}: {error}") from None
    return options


def identify(request: Any, options: Options, context: Names | str | None, config: Any = None) -> Who:
    """It may read files and hash tensors, so it runs off the scheduler's thread.

    `context` is from `media_context`. As `Names`, it also notices an id that an earlier request gave to another item.
    """
    names = context if isinstance(context, Names) else Names(context)
    lora_config, lookahead = (config.lora_config, config.num_prefill_lookahead_tokens) if config else (None, 0)
    if request.resumable:
        raise Bypass("streaming", "a streamed prompt is rewritten as it arrives")
    try:
        adapter = adapter_fingerprint(request.lora_request, lora_config) if request.lora_request else None
    except Unidentified as doubt:
        raise Bypass("adapter", str(doubt)) from None
    media, known, reason = list(embedding_runs(request.prompt_embeds)), sys.maxsize, None
    for item in request.mm_features:
        if named := names.of(item):
            media.append(named)
        else:
            known, reason = min(known, item.mm_position.offset), "media: an item is not known by its content"
    if lookahead:
        media = [Media(repr(request.all_token_ids[:lookahead]), 0, 1), *(_read_early(x, lookahead) for x in media)]
    return Who(Prompt([], media, adapter, request.cache_salt, options.tags), known - lookahead, reason, lookahead)


def _read_early(item: Media, lookahead: int) -> Media:
    start = max(item.offset - lookahead, 0)
    return Media(repr((item.id, item.offset)), start, item.end - start)
