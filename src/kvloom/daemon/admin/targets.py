"""From what an operator names, a model or a prompt, to fingerprints and keys."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from kvloom.core import protocol
from kvloom.core.keys import Chain, approximate_model, fingerprints_of, tenant_digest
from kvloom.core.lineage import PromptDigests, split_digests
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt
from kvloom.core.record import BLOB_PREFIX, is_blob
from kvloom.daemon.admin.commands import Target
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import ModelRegistry, RequestLog
from kvloom.store.selection import PromptTrace, key_digests

MAX_KEYS = 1 << 16  # of one command, over all models
_WHOLE_FINGERPRINT = re.compile(f"({BLOB_PREFIX})?[0-9a-f]{{64}}")


@dataclass(frozen=True, slots=True)
class ResolvedPrompt:
    """A prompt under one model."""

    request: protocol.RequestReport
    tails: dict[bytes, int]  # the entries of each short chunk that it could end with, and that chunk's tokens

    @property
    def keys(self) -> list[bytes]:
        return [*self.request.keys, *self.tails]

    def leading_tokens(self, present: set[bytes]) -> int:
        """Its leading tokens, if those keys are there."""
        request = self.request
        entries = next((at for at, key in enumerate(request.keys) if key not in present), None)
        if entries is not None:
            return entries // request.width * request.chunk_size
        tail = max((tokens for key, tokens in self.tails.items() if key in present), default=0)
        return len(request.keys) // request.width * request.chunk_size + tail


class TracedPrompt(NamedTuple):
    trace: PromptTrace
    tenants: set[str]
    keys: set[bytes]  # whole ones, as far as they could be worked out


class TargetResolver:
    def __init__(self, models: ModelRegistry, request_log: RequestLog, tier_ops: TierOps) -> None:
        self.models = models
        self._request_log = request_log
        self._tier_ops = tier_ops

    def fingerprints(self, model: str, stored: set[str]) -> set[str]:
        """All under which the named model's KV is kept. `stored` are those that records have."""
        if named := {fingerprint for fingerprint, name in self.models.names.items() if name == model}:
            return set().union(*map(fingerprints_of, named))
        known = stored | {card.fingerprint for card in self.models.specs}
        near = {model} if model in known or len(model) < 4 else {one for one in known if one.startswith(model)}
        if len(near) > 1:
            raise ValueError(f"{len(near)} fingerprints start with {model!r}; give more of it")
        return fingerprints_of(near.pop() if near else model)

    def knows(self, fingerprints: set[str]) -> bool:
        return any(card.fingerprint in fingerprints for card in self.models.specs)

    def is_unambiguous(self, model: str) -> bool:
        """Whether `model` is a name or a whole fingerprint, and not the start of one."""
        is_known = model in self.models.names.values() or self.knows({model})
        return is_known or _WHOLE_FINGERPRINT.fullmatch(model) is not None

    async def resolve(self, target: Target) -> list[ResolvedPrompt]:
        """Return the prompt under each model that it may mean, the one in use last first."""
        if requests := self._requests(target):
            return [ResolvedPrompt(request, {}) for request in requests]
        if not (cards := self._cards(target)):
            known = ", ".join(
                sorted({self.models.name_of(one.fingerprint) or one.fingerprint for one in self.models.specs})
            )
            what = "a model" if target.model is None else f"the model {target.model!r}"
            raise ValueError(
                f"no engine with {what} has joined this daemon since its start; it knows {known or 'none'}"
            )
        prompt = _checked_prompt(target, cards)
        return await self._tier_ops.run_cpu_work(
            lambda: [_seek(prompt, card.model(), card.chunk_size) for card in cards]
        )

    async def trace(self, target: Target, chunk_sizes: set[int]) -> TracedPrompt:
        """Work out all that holds a prompt, under any model. Its tokens are digested in chunks of these sizes too."""
        if requests := self._requests(target):
            return _trace_requests(requests, self._relatives({request.model for request in requests}))
        cards = self._cards(target)
        sizes = chunk_sizes | {card.chunk_size for card in cards}
        return await self._tier_ops.run_cpu_work(_trace_tokens, _checked_prompt(target, cards), cards, sizes)

    def _requests(self, target: Target) -> list[protocol.RequestReport]:
        """Return a report for each prompt of the target's request, or none if it gives tokens."""
        if (target.tokens is None) == (target.request is None):
            raise ValueError("give either a prompt's tokens, or a recent request")
        if target.request is None:
            return []
        if target.salt is not None or target.adapter is not None or target.tags or target.media:
            raise ValueError("a request has its own salt, adapter, tags and media")
        return [outcome.request for outcome in self._request_log.find(target.request)]

    def _relatives(self, fingerprints: set[str]) -> set[str]:
        """Return every fingerprint under which the engines of these models may keep KV."""
        names = set(filter(None, map(self.models.name_of, fingerprints)))
        own = fingerprints | {fingerprint for fingerprint, name in self.models.names.items() if name in names}
        return set[str]().union(*map(fingerprints_of, own))

    def _cards(self, target: Target) -> list[protocol.ModelSpec]:
        cards = list(reversed(self.models.specs))
        if (model := target.card.fingerprint if target.card else target.model) is not None:
            wanted = self.fingerprints(model, set())
            cards = [card for card in cards if card.fingerprint in wanted]
        if target.card and target.card not in cards:
            cards.append(target.card)
        return cards


def _checked_prompt(target: Target, cards: list[protocol.ModelSpec]) -> Prompt:
    prompt = target.prompt()
    if sum(len(prompt) // card.chunk_size * len(card.model().kinds) for card in cards) > MAX_KEYS:
        raise ValueError(f"the prompt has over {MAX_KEYS} chunks in all; name a model, or send less of it")
    return prompt


def _trace_requests(requests: list[protocol.RequestReport], models: set[str]) -> TracedPrompt:
    for request in requests:
        if is_blob(request.model, request.tenant):
            raise ValueError("SGLang's pages cannot be found by request; clear its tenant with --salt")
        if not request.model:
            raise ValueError("that request was never looked up, so its prompt is not known; give its tokens")
    if not any(request.opening for request in requests):  # a clear has removed all of it, so nothing is in doubt
        models = set()
    digests = [(request.digests, request.chunk_size) for request in requests]
    trace = _trace(min(request.tokens for request in requests), requests, digests, frozenset(models))
    if any(request.adapter for request in requests):  # an earlier release may have given it another fingerprint
        trace = msgspec.structs.replace(trace, keyed_models=frozenset())
    keys = {key for request in requests for key in request.keys}
    return TracedPrompt(trace, {request.tenant for request in requests}, keys)


def _trace_tokens(prompt: Prompt, cards: list[protocol.ModelSpec], chunk_sizes: set[int]) -> TracedPrompt:
    resolved = []
    first_tails: list[bytes] = []  # they hang from no chunk
    for card in cards:
        for model in (card.model(), approximate_model(card.model())):
            resolved.append(_seek(prompt, model, card.chunk_size))
            first_tails += _seek(prompt.head(card.chunk_size - 1), model, card.chunk_size).tails
    digests = [(PromptDigests(prompt, size).pack(), size) for size in chunk_sizes]
    trace = _trace(len(prompt), [one.request for one in resolved], digests, possible_models=None)
    trace = msgspec.structs.replace(trace, chunks=trace.chunks | key_digests(first_tails))
    keys = {key for one in resolved for key in one.keys}.union(first_tails)
    return TracedPrompt(trace, {tenant_digest(prompt.salt)}, keys)


def _trace(
    tokens: int,
    chains: list[protocol.RequestReport],
    digests: list[tuple[bytes, int]],
    possible_models: frozenset[str] | None,
) -> PromptTrace:
    """Build a trace from a prompt's keys under some models, and its packed digests for some chunk sizes."""
    keyed = [chain for chain in chains if chain.keys]
    digested = [split_digests(packed) for packed, _ in digests if packed]
    chunks = key_digests(key for chain in keyed for key in chain.keys)
    chunks.update(digest for one in digested for digest in one[1:])
    return PromptTrace(
        tokens=tokens,
        chunks=frozenset(chunks),
        starts=frozenset(one[0] for one in digested),
        tips=frozenset(key_digests(chain.keys[-1] for chain in keyed) | {one[-1] for one in digested}),
        chunk_sizes=frozenset(size for packed, size in digests if packed),
        keyed_models=frozenset(chain.model for chain in keyed),
        possible_models=possible_models,
    )


def _seek(prompt: Prompt, model: Model, chunk_size: int) -> ResolvedPrompt:
    chain = Chain.of(prompt, model, chunk_size, window_only=False)
    last = chain.tokens // chain.chunk_size
    ends = chain.tail_ends(last)[:64]
    return ResolvedPrompt(
        protocol.RequestReport.of(chain),
        {key: end - chain.tokens for end in ends for key in chain.tail_keys(last, end)},
    )
