"""A vLLM request as the cache sees it: its options, and all that shapes its KV."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvloom.checkpoint import Unidentified
from kvloom.config import FIELDS
from kvloom.config.lmcache.requests import translate
from kvloom.core import protocol
from kvloom.core.parsing import did_you_mean, parse_lifetime, parse_switch, whole_number
from kvloom.core.prompt import Media, Prompt
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.adapters import adapter_identity
from kvloom.engines.vllm.media import Names, embedding_runs
from kvloom.engines.vllm.support import is_before

PREFIX = "kvloom."
AWAIT = f"{PREFIX}await_tokens"
_SWITCHES = ("skip_save", "skip_load", "exact")
_COUNTS = ("max_offload_tokens", "await_tokens")
_SETTINGS = ("blend_ratio", "blend_selector")
# The medium and locality of each tier, in the words of vLLM's `kv_load_tiers`. As in vLLM, RAM is always read.
_TIERS = {protocol.DISK: ("STORAGE", "LOCAL"), protocol.PEER: ("CPU", "REMOTE"), protocol.REMOTE: ("STORAGE", "REMOTE")}


@dataclass(slots=True)
class Options:
    """From `kv_transfer_params`."""

    tags: dict[str, str] = field(default_factory=dict)
    skip_save: bool = False
    skip_load: bool = False
    max_offload_tokens: int = sys.maxsize
    max_load_tokens: int | None = None  # past those that vLLM's own cache has
    load_tiers: list[str] | None = None
    exact: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # that replace the engine's
    ttl: float | None = None
    hands_off: bool = False  # another engine will decode this prompt
    await_tokens: int = 0  # that a producer has saved, or is saving

    @property
    def in_hand_off(self) -> bool:
        return self.hands_off or self.await_tokens > 0


@dataclass(frozen=True, slots=True)
class RequestIdentity:
    """All of a prompt but its tokens, which grow."""

    extras: Prompt
    known_tokens: int  # past these, something is unidentified
    reason: str | None  # and what
    former_adapter: str | None  # under which it may have been stored before; `extras.adapter` if that is all


@dataclass(frozen=True, slots=True)
class Hints:
    """From `kv_hints`. A lease is vLLM's name for prompts that are retained together."""

    releases: list[str] = field(default_factory=list)
    invalidations: list[str] = field(default_factory=list)  # leases whose KV is cleared too
    retains: dict[str, float] = field(default_factory=dict)  # seconds, from the request's end
    invalidate_request: bool = False  # what the request would save is not to be kept


def read_options(params: Mapping[str, Any] | None) -> Options:
    """Parse `kv_transfer_params`.

    A connector cannot refuse a request, and a misspelt tag must not join tenants. So a mistake is a `Bypass`.
    """
    options = Options(hands_off=(params or {}).get("do_remote_decode") is True)  # as vLLM's own proxies send it
    try:
        params = translate(params or {})
    except ValueError as error:
        raise Bypass("options", str(error)) from None
    for key, value in params.items():
        name = key.removeprefix(PREFIX)
        try:
            if value is None:
                continue
            if key == "max_load_tokens":
                options.max_load_tokens = whole_number("it", value)
            elif key == "kv_load_tiers":
                options.load_tiers = _read_tiers(value)
            elif name == key:
                continue
            elif name.startswith("tag.") and isinstance(value, str | int):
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


def read_hints(request: Any) -> Hints:
    """Parse `kv_hints` with vLLM's own parser, which skips the actions that it cannot read."""
    envelope = getattr(request, "kv_hints", None)
    if not envelope or is_before(0, 35):  # which has none of these actions
        return Hints()
    from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

    if is_before(0, 36):
        releases, retains = parse_cpu_actions(envelope)
        return Hints(releases=releases, retains=retains)
    actions = parse_cpu_actions(envelope, request.session_id)
    return Hints(actions.releases, actions.invalidations, actions.retains, actions.invalidate_request)


def identify(request: Any, options: Options, names: Names, config: Any) -> RequestIdentity:
    """Return all that shapes a request's KV but its tokens. It may read files and hash tensors, so it is slow.

    A draft model's KV at a position depends on the next `lookahead` tokens. So a prompt's token for a position is the
    last one that the position reads, and the first `lookahead` tokens are named as if they were a media item.
    """
    lora_config = config.lora_config
    lookahead = config.num_prefill_lookahead_tokens
    if "prefix_lm_len" in (getattr(request.sampling_params, "extra_args", None) or {}):
        raise Bypass("prefix_lm", "the prompt's KV depends on later tokens")
    if request.resumable:
        raise Bypass("streaming", "a streamed prompt is rewritten as it arrives")
    try:
        adapter = adapter_identity(request.lora_request, lora_config) if request.lora_request else None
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
    extras = Prompt([], media, adapter.fingerprint if adapter else None, request.cache_salt, options.tags)
    return RequestIdentity(extras, known - lookahead, reason, adapter.names[-1] if adapter else None)


def with_adapter(prompt: Prompt, adapter: str | None) -> Prompt:
    """Return the same prompt under another fingerprint of its adapter."""
    if adapter == prompt.adapter:
        return prompt
    return Prompt(prompt.tokens, prompt.media, adapter, prompt.salt, prompt.tags)


def _read_tiers(matchers: object) -> list[str]:
    """Return the tiers that a list such as `[{"medium": "STORAGE", "locality": "LOCAL"}]` allows."""
    if not isinstance(matchers, list) or not all(isinstance(matcher, dict) for matcher in matchers):
        raise ValueError("it is a list of objects with a 'medium', a 'locality' or both")
    allowed = {protocol.MEMORY}
    for matcher in matchers:
        medium, locality = (str(matcher.get(name) or "").upper() for name in ("medium", "locality"))
        if medium not in ("", "CPU", "STORAGE") or locality not in ("", "LOCAL", "REMOTE"):
            raise ValueError("a medium is CPU or STORAGE, and a locality is LOCAL or REMOTE")
        allowed.update(tier for tier, own in _TIERS.items() if medium in ("", own[0]) and locality in ("", own[1]))
    return sorted(allowed)


def _read_early(item: Media, lookahead: int) -> Media:
    start = max(item.offset - lookahead, 0)
    return Media(repr((item.id, item.offset)), start, item.end - start)
