"""A vLLM request as the connector sees it: its options, its prompt, the result of its lookup, and its phase.

Invariant: a `RequestState` is changed only by its own methods, on the scheduler's thread. What only one other module
needs to know of a request, such as how far it has been saved, is kept by that module.
"""

import enum
import sys
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm.config import LoRAConfig
from vllm.v1.request import Request

from kvloom.blend.plan import BlendPlan
from kvloom.checkpoint import Unidentified
from kvloom.client.lookup import Hit, fastest_tokens
from kvloom.client.matches import Matches
from kvloom.config import SETTING_SPECS
from kvloom.config.lmcache.request_options import translate_request_options
from kvloom.core import protocol
from kvloom.core.parsing import check_int, did_you_mean, parse_bool, parse_ttl
from kvloom.core.prompt import GrowingPrompt, Media, Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.identity.adapters import identify_adapter
from kvloom.engines.vllm.identity.media import MediaIdentifier, identify_prompt_embeds
from kvloom.engines.vllm.startup.support import is_vllm_before

OPTION_PREFIX = "kvloom."
AWAIT_TOKENS_OPTION = "kvloom.await_tokens"
BOOL_OPTIONS = ("skip_save", "skip_load", "exact")
INT_OPTIONS = ("max_offload_tokens", "await_tokens")
BLEND_OPTIONS = ("blend_ratio", "blend_selector")
# The medium and locality of each tier, in the words of vLLM's `kv_load_tiers`. As in vLLM, RAM is always read.
TIER_DESCRIPTIONS = {
    protocol.DISK: ("STORAGE", "LOCAL"),
    protocol.PEER: ("CPU", "REMOTE"),
    protocol.REMOTE: ("STORAGE", "REMOTE"),
}
UNKNOWN_MEDIA = MissReason("media", "an item is not known by its content")


@dataclass(slots=True)
class RequestOptions:
    """A request's `kv_transfer_params`. A hand-off is disaggregated prefill: a producer saves, and a consumer loads."""

    tags: dict[str, str] = field(default_factory=dict)
    skip_save: bool = False
    skip_load: bool = False
    max_offload_tokens: int = sys.maxsize
    max_load_tokens: int | None = None  # after those that vLLM's own cache has
    load_tiers: list[str] | None = None
    exact: bool = False
    blend_settings: dict[str, Any] = field(default_factory=dict)  # these replace the engine's
    ttl: float | None = None
    do_remote_decode: bool = False  # another engine will decode this prompt
    await_tokens: int = 0  # how many tokens a producer has saved, or is saving

    @property
    def is_hand_off(self) -> bool:
        """Whether this is the producer's or the consumer's request of a hand-off."""
        return self.do_remote_decode or self.await_tokens > 0


@dataclass(frozen=True, slots=True)
class RequestHints:
    """A request's `kv_hints`. Each names a set of prompts that are retained together, which vLLM calls a lease."""

    releases: list[str] = field(default_factory=list)
    invalidations: list[str] = field(default_factory=list)  # like releases, but their KV is cleared too
    retains: dict[str, float] = field(default_factory=dict)  # the seconds from the request's end, by name
    invalidate_request: bool = False  # what the request would save is not to be kept


@dataclass(frozen=True, slots=True)
class RequestPrompt:
    """A request's tokens so far, with all else that its KV depends on. Its first lookup makes it.

    A draft model's KV at a position depends on the next `lookahead` tokens. So the token that stands for a position is
    the last one that the position reads, and the first `lookahead` tokens are named as if they were a media item.
    """

    tokens: GrowingPrompt
    lookahead: int
    adapter: str | None  # the fingerprint of its LoRA adapter
    legacy_adapter: str | None  # the one under which older KV may be stored; `adapter` if there is no other
    max_cacheable_tokens: int  # later KV depends on something that could not be identified
    miss_reason: MissReason | None  # what that is

    def up_to(self, request: Request, length: int | None = None) -> Prompt:
        """Return the prompt for `length` positions. By default, that is all whose KV the request's tokens decide."""
        if length is None:
            length = max(request.num_tokens - self.lookahead, 0)
        if length > len(self.tokens):
            new_token_ids = request.all_token_ids[len(self.tokens) + self.lookahead : length + self.lookahead]
            self.tokens.append(Prompt(new_token_ids).token_bytes)
        return self.tokens.head(length)


@dataclass(slots=True)
class LookupResult:
    """What can be loaded, from the position `start` to `end`. Its entries are pinned until it is dropped."""

    prompt: Prompt
    start: int
    end: int
    hit: Hit | None = None
    first_needed_token: dict[int, int] = field(default_factory=dict)  # by KV cache group
    attention_end: int = 0  # how far the KV of the full attention layers is stored
    shortfall: Bypass | None = None  # why it is shorter than what may be stored
    awaits_producer: bool = False  # the producer of a hand-off has promised more
    is_legacy: bool = False  # the hit is stored under the legacy fingerprints of the model and the adapter

    budget_share: object | None = None  # its share of the `PinBudget`, which ends when this is dropped
    entries_over_budget: Mapping[bytes, int] | None = None  # the bytes of each entry of a hit that is not pinned yet

    matches: Matches | None = None  # for a blend, in place of `hit`
    blend_plan: BlendPlan | None = None
    why_not_blended: MissReason | None = None

    def exact_tokens_by_tier(self, num_tokens: int) -> dict[str, int]:
        """Count, by tier, those of its first `num_tokens` that are exact."""
        if self.matches:
            return self.matches.exact_tokens_by_tier(self.start + num_tokens)
        return fastest_tokens(self.hit.tiers, num_tokens) if self.hit else {}


PendingLookup = Future[tuple[RequestPrompt, LookupResult]]


class Phase(enum.Enum):
    """Where a request is. One that loads nothing skips LOADING, and one that is preempted starts again."""

    WAITING = enum.auto()  # it has no lookup yet
    LOOKING_UP = enum.auto()  # until vLLM allocates its blocks
    LOADING = enum.auto()  # the workers fill its blocks
    RUNNING = enum.auto()  # vLLM computes it, and its new KV is saved


class RequestState:
    """What the scheduler's half knows of one request, from vLLM's first question about it until it finishes."""

    def __init__(self, request: Request, prompt_id: int) -> None:
        self.request = request
        self.prompt_id = prompt_id  # its name in the workers. Unlike a request's id, it is never used again.
        self.arrival_time = time.monotonic()
        self.options = RequestOptions()
        self.hints = RequestHints()
        self.may_load = False
        self.may_save = False

        self.phase = Phase.WAITING
        self.num_local_computed_tokens = 0  # that vLLM's own prefix cache had, when vLLM last asked
        self.prompt: RequestPrompt | None = None  # once a lookup has finished
        self.lookup: PendingLookup | None = None  # while LOOKING_UP
        self.load: LookupResult | None = None  # while LOADING

        # After a blend or a lossy load
        self.approximate_from: int | None = None  # the position from which a blend has made its KV approximate
        self.private_from: int | None = None  # the position from which no other request can hit its blocks

        # For its reply
        self.loaded_tokens_by_tier: dict[str, int] = {}  # the exact ones
        self.blend_plan: BlendPlan | None = None  # of its first blend
        self.why_not_blended: MissReason | None = None
        self.recorded_miss: MissReason | None = None  # the latest

    @property
    def lora_id(self) -> int | None:
        """vLLM's id of the request's LoRA adapter."""
        return self.request.lora_request.lora_int_id if self.request.lora_request else None

    @property
    def miss_reason(self) -> MissReason | None:
        """Why some of the request was not loaded or saved."""
        if self.recorded_miss is None and self.prompt:
            return self.prompt.miss_reason
        return self.recorded_miss

    # What it may do

    def read_hints(self) -> None:
        """Parse the request's `kv_hints`."""
        self.hints = parse_hints(self.request)

    def read_options(self) -> None:
        """Parse the request's `kv_transfer_params`, or raise `Bypass`."""
        self.options = parse_options(self.request.kv_transfer_params)

    def apply_kv_role(self, *, is_producer: bool, is_consumer: bool) -> None:
        """Allow as much loading and saving as the engine's `kv_role` and the request's options do."""
        self.may_save = is_producer and not (self.options.skip_save or self.hints.invalidate_request)
        # The producer of a hand-off loads too, as a chat's earlier turns are no less worth skipping there.
        self.may_load = (is_consumer or self.options.do_remote_decode) and not self.options.skip_load

    def forbid_loading(self) -> None:
        """Load nothing more for this request."""
        self.may_load = False
        self.cancel_lookup()

    def forbid_saving(self) -> None:
        """Save nothing more of this request."""
        self.may_save = False

    def record_miss(self, reason: MissReason) -> None:
        """Give the reply its reason, in place of any earlier one."""
        self.recorded_miss = reason

    # Its phases, in order

    def on_local_hit(self, num_computed_tokens: int) -> None:
        """Record how much of the request vLLM's own prefix cache has."""
        self.num_local_computed_tokens = num_computed_tokens

    def begin_lookup(self, lookup: PendingLookup) -> None:
        """Enter LOOKING_UP, or replace a lookup whose result is out of date."""
        self.phase = Phase.LOOKING_UP
        self.lookup = lookup

    def poll_lookup(self) -> LookupResult | None:
        """Return the lookup's result, or None while it runs. Raise what the lookup raised."""
        assert self.lookup
        if not self.lookup.done():
            return None
        self.prompt, result = self.lookup.result()
        return result

    def cancel_lookup(self) -> None:
        """Go back to WAITING, if the request is LOOKING_UP."""
        if self.phase is Phase.LOOKING_UP:
            self._enter(Phase.WAITING)

    def end_lookup(self) -> LookupResult | None:
        """Enter RUNNING, as vLLM has allocated the request's blocks. Return the lookup's result, if there is one."""
        lookup = self.lookup
        self._enter(Phase.RUNNING)
        if self.prompt is None:  # vLLM does not wait for the lookup of a request that must not read the cache
            self.may_save = False
            return None
        if lookup is None or lookup.cancelled() or not lookup.done():
            return None
        _, result = lookup.result()
        self.why_not_blended = result.why_not_blended
        return result

    def begin_load(self, result: LookupResult, num_tokens: int) -> None:
        """Enter LOADING. The hit stays pinned until the load ends."""
        self.phase = Phase.LOADING
        self.load = result
        if not self.request.num_preemptions:
            self.loaded_tokens_by_tier = result.exact_tokens_by_tier(num_tokens)

    def record_blend(self, blend_plan: BlendPlan) -> None:
        """Record that the load is a blend."""
        self.blend_plan = self.blend_plan or blend_plan
        position = blend_plan.approximate_from
        if position is not None and (self.approximate_from is None or position < self.approximate_from):
            self.approximate_from = position

    def record_private_blocks(self, position: int) -> None:
        """Record that the blocks from `position` on have hashes that no other request has."""
        if self.private_from is None or position < self.private_from:
            self.private_from = position

    def record_short_load(self, load_end: int) -> None:
        """Record that the load got only as far as the position `load_end`."""
        assert self.load
        self.may_load = False  # a second hit could fail again, and so on for ever
        if self.blend_plan is self.load.blend_plan:
            self.blend_plan = None
        num_arrived = max(load_end - self.num_local_computed_tokens, 0)
        num_expected = sum(self.loaded_tokens_by_tier.values())
        self.loaded_tokens_by_tier = self.load.exact_tokens_by_tier(min(num_arrived, num_expected))

    def end_load(self) -> None:
        """Enter RUNNING, as the workers have reported the load."""
        self._enter(Phase.RUNNING)

    def reset_phase(self) -> None:
        """Go back to WAITING from any phase, which unpins the request's hit."""
        self._enter(Phase.WAITING)

    def _enter(self, phase: Phase) -> None:
        if self.lookup:
            self.lookup.cancel()
        self.phase = phase
        self.lookup = None
        self.load = None


def identify_prompt(
    request: Request,
    token_ids: list[int],
    tags: Mapping[str, str],
    *,
    lookahead: int,
    lora_config: LoRAConfig | None,
    media_identifier: MediaIdentifier,
) -> RequestPrompt:
    """Return a request's prompt, or raise `Bypass`. It may read files and hash tensors, so it belongs on a thread.

    `token_ids` are the request's tokens after the first `lookahead`.
    """
    if "prefix_lm_len" in (getattr(request.sampling_params, "extra_args", None) or {}):
        raise Bypass("prefix_lm", "the prompt's KV depends on later tokens")
    if request.resumable:
        raise Bypass("streaming", "a streamed prompt is rewritten as it arrives")

    adapter = None
    legacy_adapter = None
    if request.lora_request:
        try:
            identity = identify_adapter(request.lora_request, lora_config)
        except Unidentified as error:
            raise Bypass("adapter", str(error)) from None
        adapter = identity.fingerprint
        legacy_adapter = identity.names[-1]

    media = [] if request.prompt_embeds is None else identify_prompt_embeds(request.prompt_embeds)
    first_unknown_position = sys.maxsize
    miss_reason = None
    for feature in request.mm_features:
        if item := media_identifier.identify(feature):
            media.append(item)
        else:
            first_unknown_position = min(first_unknown_position, feature.mm_position.offset)
            miss_reason = UNKNOWN_MEDIA
    if lookahead:
        first_tokens = Media(repr(request.all_token_ids[:lookahead]), offset=0, length=1)
        media = [first_tokens, *(_extend_backwards(item, lookahead) for item in media)]

    tokens = GrowingPrompt(Prompt([], media, adapter, request.cache_salt, tags))
    tokens.append(Prompt(token_ids).token_bytes)
    return RequestPrompt(
        tokens=tokens,
        lookahead=lookahead,
        adapter=adapter,
        legacy_adapter=legacy_adapter,
        max_cacheable_tokens=first_unknown_position - lookahead,
        miss_reason=miss_reason,
    )


def with_adapter(prompt: Prompt, adapter: str | None) -> Prompt:
    """Return the same prompt under another fingerprint of its LoRA adapter."""
    if adapter == prompt.adapter:
        return prompt
    return Prompt(prompt.tokens, prompt.media, adapter, prompt.salt, prompt.tags)


def parse_options(params: Mapping[str, Any] | None) -> RequestOptions:
    """Parse `kv_transfer_params`.

    A connector cannot refuse a request, and a misspelt tag must not join two tenants. So a mistake raises `Bypass`.
    """
    if not params:
        return RequestOptions()
    options = RequestOptions(do_remote_decode=params.get("do_remote_decode") is True)  # as vLLM's proxies send it
    try:
        params = translate_request_options(params)
    except ValueError as error:
        raise Bypass("options", str(error)) from None
    for key, value in params.items():
        if value is None:
            continue
        try:
            _set_option(options, key, value)
        except ValueError as error:
            raise Bypass("options", f"bad option {key[:100]!r}: {error}") from None
    return options


def parse_hints(request: Request) -> RequestHints:
    """Parse `kv_hints` with vLLM's own parser, which skips the actions that it cannot read."""
    if not getattr(request, "kv_hints", None) or is_vllm_before(0, 35):  # which has none of these actions
        return RequestHints()
    from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

    if is_vllm_before(0, 36):
        releases, retains = parse_cpu_actions(request.kv_hints)
        return RequestHints(releases=releases, retains=retains)
    actions = parse_cpu_actions(request.kv_hints, request.session_id)
    return RequestHints(actions.releases, actions.invalidations, actions.retains, actions.invalidate_request)


def _set_option(options: RequestOptions, key: str, value: Any) -> None:
    name = key.removeprefix(OPTION_PREFIX)
    if key == "max_load_tokens":
        options.max_load_tokens = check_int("it", value)
    elif key == "kv_load_tiers":
        options.load_tiers = _parse_load_tiers(value)
    elif not key.startswith(OPTION_PREFIX):
        pass  # it is vLLM's, or another connector's
    elif name.startswith("tag."):
        if not isinstance(value, str | int):
            raise ValueError("a tag is a string")
        options.tags[name.removeprefix("tag.")] = str(value)
    elif name in BOOL_OPTIONS:
        setattr(options, name, parse_bool(value))
    elif name in INT_OPTIONS:
        setattr(options, name, check_int("it", int(value) if isinstance(value, str) else value))
    elif name in BLEND_OPTIONS:
        options.blend_settings[name] = SETTING_SPECS[name]["parse"](value)
    elif name == "ttl":
        options.ttl = parse_ttl(value)
    else:
        known = [OPTION_PREFIX + option for option in ("tag.NAME", "ttl", *BOOL_OPTIONS, *INT_OPTIONS, *BLEND_OPTIONS)]
        raise ValueError(f"it is unknown; {did_you_mean(key, known)}")


def _parse_load_tiers(matchers: object) -> list[str]:
    """Return the tiers that a list such as `[{"medium": "STORAGE", "locality": "LOCAL"}]` allows."""
    if not isinstance(matchers, list) or not all(isinstance(matcher, dict) for matcher in matchers):
        raise ValueError("it is a list of objects with a 'medium', a 'locality' or both")
    allowed = {protocol.MEMORY}
    for matcher in matchers:
        medium = str(matcher.get("medium") or "").upper()
        locality = str(matcher.get("locality") or "").upper()
        if medium not in ("", "CPU", "STORAGE") or locality not in ("", "LOCAL", "REMOTE"):
            raise ValueError("a medium is CPU or STORAGE, and a locality is LOCAL or REMOTE")
        for tier, (tier_medium, tier_locality) in TIER_DESCRIPTIONS.items():
            if medium in ("", tier_medium) and locality in ("", tier_locality):
                allowed.add(tier)
    return sorted(allowed)


def _extend_backwards(item: Media, lookahead: int) -> Media:
    """Return a media item that also covers the earlier positions from which a draft model reads it."""
    start = max(item.offset - lookahead, 0)
    return Media(repr((item.id, item.offset)), start, item.end - start)
