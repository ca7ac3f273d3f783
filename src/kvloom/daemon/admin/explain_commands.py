"""The commands `requests` and `explain`, which say what hit and why the rest missed."""

import itertools
from collections import Counter

import msgspec

from kvloom.core import protocol
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.targets import ResolvedPrompt, TargetResolver
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import RequestLog, RequestOutcome, miss_reason
from kvloom.store.store import Store

# What a model says about a prompt that it has never had.
_VAGUE_REASONS = ("never_stored", "other_weights", "other_dtype", "other_chunk_size")


class ExplainCommands:
    """Handles `requests` and `explain`."""

    def __init__(self, store: Store, tier_ops: TierOps, targets: TargetResolver, request_log: RequestLog) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._targets = targets
        self._request_log = request_log

    async def list_requests(self, command: commands.RequestsCommand) -> CommandResult:
        """Return the most recent requests, newest first."""
        outcomes = itertools.islice(reversed(self._request_log.recent), command.limit)
        return {"requests": [self._describe(outcome) for outcome in outcomes]}

    async def explain(self, command: commands.ExplainCommand) -> CommandResult:
        """Return how a recent request was served, or how a prompt would be now. The eviction order does not change."""
        prompts = await self._targets.resolve(command)  # this also checks the command's fields
        if command.request is not None:
            first, *others = map(self._describe, self._request_log.find(command.request))
            return first | {"other_prompts": others}
        outcomes = [await self._predict(prompt) for prompt in prompts]
        return self._describe(min(outcomes, key=_vagueness))

    async def _predict(self, prompt: ResolvedPrompt) -> RequestOutcome:
        """Return the outcome that a request for the prompt would have now."""
        tier_by_key = await self._tier_ops.locate(prompt.keys)
        request = msgspec.structs.replace(prompt.request, exact=_hit_tokens_by_tier(prompt, tier_by_key))
        return RequestOutcome(request, miss_reason(self._store, request))

    def _describe(self, outcome: RequestOutcome) -> CommandResult:
        return outcome.to_json() | {"model_name": self._targets.models.name_of(outcome.request.model)}


def _hit_tokens_by_tier(prompt: ResolvedPrompt, tier_by_key: dict[bytes, str]) -> dict[str, int]:
    """Return how many tokens of a prompt's hit each tier would serve. A chunk counts for its slowest entry's tier."""
    request = prompt.request
    hit_tokens = prompt.hit_tokens(tier_by_key)
    tokens_by_tier = Counter[str]()
    for chunk, start in enumerate(range(0, hit_tokens, request.chunk_size)):
        keys = request.keys[chunk * request.entries_per_chunk : (chunk + 1) * request.entries_per_chunk]
        if not keys:  # the hit ends with a tail
            keys = [key for key in prompt.tail_tokens if key in tier_by_key]
        slowest_tier = max((tier_by_key[key] for key in keys), key=protocol.TIERS.index)
        tokens_by_tier[slowest_tier] += min(request.chunk_size, hit_tokens - start)
    return dict(tokens_by_tier)


def _vagueness(outcome: RequestOutcome) -> tuple[int, bool]:
    """Rank one prompt's outcomes under several models. The longest hit is first, and then a model that once had it."""
    is_vague = outcome.reason is not None and outcome.reason.name in _VAGUE_REASONS
    return outcome.missed_tokens, is_vague
