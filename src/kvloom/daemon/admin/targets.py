"""Turns what a command names, a model or a prompt, into fingerprints and keys.

A prompt has other keys under each model, and a command need not name one. So a prompt is either *resolved*, which
gives its keys under each model that it may mean, or *traced*, which gives the digests by which `list` and `clear` find
its entries under any model, with all that goes on from it.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from kvloom.core.keys import KeyChain, approximate_model, fingerprint_variants, tenant_digest
from kvloom.core.lineage import PromptDigests, split_digests
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import ModelSpec, RequestReport
from kvloom.core.record import BLOB_PREFIX, is_blob
from kvloom.daemon.admin.commands import PromptTarget
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import ModelRegistry, RequestLog
from kvloom.store.selection import PromptTrace, key_digests

MAX_KEYS = 1 << 16  # of one command, over all models
MAX_TAILS = 64  # of one prompt under one model; the longest are taken
MIN_PREFIX_CHARACTERS = 4  # for the start of a fingerprint to stand for the whole
_WHOLE_FINGERPRINT = re.compile(f"({BLOB_PREFIX})?[0-9a-f]{{64}}")


@dataclass(frozen=True, slots=True)
class ResolvedPrompt:
    """A prompt's keys under one model."""

    request: RequestReport  # its `keys` are those of the whole chunks
    tail_tokens: dict[bytes, int]  # by key, the length of each short chunk with which the prompt could end

    @property
    def keys(self) -> list[bytes]:
        """The keys of the whole chunks, and then those of the tails."""
        return [*self.request.keys, *self.tail_tokens]

    def hit_tokens(self, present_keys: Container[bytes]) -> int:
        """Return how many leading tokens of the prompt would hit, if these keys were cached."""
        request = self.request
        for position, key in enumerate(request.keys):
            if key not in present_keys:
                return position // request.entries_per_chunk * request.chunk_size
        num_chunks = len(request.keys) // request.entries_per_chunk
        longest_tail = max((tokens for key, tokens in self.tail_tokens.items() if key in present_keys), default=0)
        return num_chunks * request.chunk_size + longest_tail


class TracedPrompt(NamedTuple):
    """What `list` and `clear` need to find a prompt's entries."""

    trace: PromptTrace
    tenants: set[str]
    keys: set[bytes]  # whole keys, as far as they could be worked out


class _PackedDigests(NamedTuple):
    """A prompt's `PromptDigests` for one chunk size. They are empty if the prompt is not known."""

    packed: bytes
    chunk_size: int


class TargetResolver:
    """Resolves commands' models and prompts against the models and requests that the daemon has seen."""

    def __init__(self, models: ModelRegistry, request_log: RequestLog, tier_ops: TierOps) -> None:
        self.models = models
        self._request_log = request_log
        self._tier_ops = tier_ops

    # Models

    def fingerprints(self, model: str, *, stored: set[str]) -> set[str]:
        """Return every fingerprint under which a model's KV is kept, including its blended and lossy KV.

        `model` is a name, a fingerprint or the start of one. `stored` are fingerprints that entries are known to have.
        """
        named = {fingerprint for fingerprint, name in self.models.names.items() if name == model}
        if named:
            return _with_derived(named)
        known = stored | {spec.fingerprint for spec in self.models.specs}
        if model in known or len(model) < MIN_PREFIX_CHARACTERS:
            return fingerprint_variants(model)
        matches = {fingerprint for fingerprint in known if fingerprint.startswith(model)}
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} fingerprints start with {model!r}; give more of it")
        return fingerprint_variants(matches.pop() if matches else model)

    def knows_any(self, fingerprints: set[str]) -> bool:
        """Return whether an engine with one of these fingerprints has joined the daemon."""
        return any(spec.fingerprint in fingerprints for spec in self.models.specs)

    def is_unambiguous(self, model: str) -> bool:
        """Return whether `model` is a name or a whole fingerprint, and so not just the start of one."""
        is_known = model in self.models.names.values() or self.knows_any({model})
        return is_known or _WHOLE_FINGERPRINT.fullmatch(model) is not None

    def _specs_for(self, target: PromptTarget) -> list[ModelSpec]:
        """Return the models that a target may mean, the most recently used first."""
        specs = list(reversed(self.models.specs))
        if target.requested_model is not None:
            wanted = self.fingerprints(target.requested_model, stored=set())
            specs = [spec for spec in specs if spec.fingerprint in wanted]
        if target.card and target.card not in specs:
            specs.append(target.card)
        return specs

    def _related_fingerprints(self, fingerprints: set[str]) -> set[str]:
        """Return every fingerprint under which the engines of these models may keep KV."""
        names = set(filter(None, map(self.models.name_of, fingerprints)))
        with_same_name = {fingerprint for fingerprint, name in self.models.names.items() if name in names}
        return _with_derived(fingerprints | with_same_name)

    # Prompts

    async def resolve(self, target: PromptTarget) -> list[ResolvedPrompt]:
        """Return the prompt under each model that it may mean, the most recently used first.

        For a request, return each of its prompts.
        """
        if requests := self._find_requests(target):
            return [ResolvedPrompt(request, tail_tokens={}) for request in requests]
        specs = self._specs_for(target)
        if not specs:
            names = {self.models.name_of(spec.fingerprint) or spec.fingerprint for spec in self.models.specs}
            known = ", ".join(sorted(names)) or "none"
            wanted = "a model" if target.model is None else f"the model {target.model!r}"
            raise ValueError(f"no engine with {wanted} has joined this daemon since its start; it knows {known}")
        prompt = _checked_prompt(target, specs)
        return await self._tier_ops.run_cpu_work(
            lambda: [_resolve(prompt, spec.model(), spec.chunk_size) for spec in specs]
        )

    async def find_cached(self, target: PromptTarget) -> tuple[ResolvedPrompt, list[bytes]]:
        """Return the prompt under the model with the longest hit, and those of its keys that some tier contains."""
        candidates = []
        for prompt in await self.resolve(target):
            cached_keys = list(await self._tier_ops.locate(prompt.keys))
            candidates.append((prompt, cached_keys))

        def amount_cached(candidate: tuple[ResolvedPrompt, list[bytes]]) -> tuple[int, int]:
            prompt, cached_keys = candidate
            return prompt.hit_tokens(set(cached_keys)), len(cached_keys)

        return max(candidates, key=amount_cached)

    async def trace(self, target: PromptTarget, chunk_sizes: set[int]) -> TracedPrompt:
        """Return what identifies a prompt's entries under any model. Its tokens are digested for `chunk_sizes` too."""
        if requests := self._find_requests(target):
            possible_models = self._related_fingerprints({request.model for request in requests})
            return _trace_requests(requests, possible_models)
        specs = self._specs_for(target)
        prompt = _checked_prompt(target, specs)
        all_chunk_sizes = chunk_sizes | {spec.chunk_size for spec in specs}
        return await self._tier_ops.run_cpu_work(_trace_tokens, prompt, specs, all_chunk_sizes)

    def _find_requests(self, target: PromptTarget) -> list[RequestReport]:
        """Return a report for each prompt of the target's request, or an empty list if the target gives tokens."""
        if (target.tokens is None) == (target.request is None):
            raise ValueError("give either a prompt's tokens, or a recent request")
        if target.request is None:
            return []
        if target.salt is not None or target.adapter is not None or target.tags or target.media:
            raise ValueError("a request has its own salt, adapter, tags and media")
        return [outcome.request for outcome in self._request_log.find(target.request)]


def _with_derived(fingerprints: set[str]) -> set[str]:
    """Return these fingerprints, and those of the same models' blended and lossy KV."""
    return {derived for fingerprint in fingerprints for derived in fingerprint_variants(fingerprint)}


def _checked_prompt(target: PromptTarget, specs: list[ModelSpec]) -> Prompt:
    """Return the target's prompt, or raise ValueError if it would have too many keys under these models."""
    prompt = target.to_prompt()
    num_keys = sum(len(prompt) // spec.chunk_size * len(spec.model().kinds) for spec in specs)
    if num_keys > MAX_KEYS:
        raise ValueError(f"the prompt has over {MAX_KEYS} chunks in all; name a model, or send less of it")
    return prompt


def _resolve(prompt: Prompt, model: Model, chunk_size: int) -> ResolvedPrompt:
    chain = KeyChain.from_prompt(prompt, model, chunk_size, window_only=False)
    tail_chunk = chain.num_tokens // chain.chunk_size
    tail_tokens = {}
    for end in chain.possible_tail_ends(tail_chunk)[:MAX_TAILS]:
        for key in chain.tail_keys(tail_chunk, end):
            tail_tokens[key] = end - chain.num_tokens
    return ResolvedPrompt(RequestReport.of(chain), tail_tokens)


def _trace_requests(requests: list[RequestReport], possible_models: set[str]) -> TracedPrompt:
    """Trace a request's prompts from the keys and digests that its engine has reported."""
    for request in requests:
        if is_blob(request.model, request.tenant):
            raise ValueError("SGLang's pages cannot be found by request; clear its tenant with --salt")
        if not request.model:
            raise ValueError("that request was never looked up, so its prompt is not known; give its tokens")
    if not any(request.signature for request in requests):
        possible_models = set()  # an earlier clear has removed all of the request, so no entry can be part of it
    trace = _build_trace(
        num_tokens=min(request.tokens for request in requests),
        requests=requests,
        digests=[_PackedDigests(request.digests, request.chunk_size) for request in requests],
        possible_models=frozenset(possible_models),
    )
    if any(request.adapter for request in requests):
        # An earlier release may have stored the prompt under another fingerprint, so these keys rule nothing out.
        trace = msgspec.structs.replace(trace, keyed_models=frozenset())
    tenants = {request.tenant for request in requests}
    keys = {key for request in requests for key in request.keys}
    return TracedPrompt(trace, tenants, keys)


def _trace_tokens(prompt: Prompt, specs: list[ModelSpec], chunk_sizes: set[int]) -> TracedPrompt:
    """Trace a prompt from its tokens: by its keys under these models, and by its digests for these chunk sizes."""
    resolved_prompts = []
    first_chunk_tails: list[bytes] = []  # they follow no chunk, so they would not be found as descendants
    for spec in specs:
        for model in (spec.model(), approximate_model(spec.model())):
            resolved_prompts.append(_resolve(prompt, model, spec.chunk_size))
            short_prompt = prompt.head(spec.chunk_size - 1)
            first_chunk_tails.extend(_resolve(short_prompt, model, spec.chunk_size).tail_tokens)
    trace = _build_trace(
        num_tokens=len(prompt),
        requests=[resolved.request for resolved in resolved_prompts],
        digests=[_PackedDigests(PromptDigests(prompt, size).pack(), size) for size in chunk_sizes],
        possible_models=None,
    )
    trace = msgspec.structs.replace(trace, chunks=trace.chunks | key_digests(first_chunk_tails))
    keys = {key for resolved in resolved_prompts for key in resolved.keys}
    keys.update(first_chunk_tails)
    return TracedPrompt(trace, {tenant_digest(prompt.salt)}, keys)


def _build_trace(
    *,
    num_tokens: int,
    requests: list[RequestReport],
    digests: list[_PackedDigests],
    possible_models: frozenset[str] | None,
) -> PromptTrace:
    """Build a trace from a prompt's keys under some models, and its digests for some chunk sizes."""
    with_keys = [request for request in requests if request.keys]
    chunks = key_digests(key for request in with_keys for key in request.keys)
    tips = key_digests(request.keys[-1] for request in with_keys)
    starts = set()
    chunk_sizes = set()
    for packed, chunk_size in digests:
        if not packed:
            continue
        chain = split_digests(packed)  # the prompt's start, and then one digest for each whole chunk
        starts.add(chain[0])
        chunks.update(chain[1:])
        tips.add(chain[-1])
        chunk_sizes.add(chunk_size)
    return PromptTrace(
        tokens=num_tokens,
        chunks=frozenset(chunks),
        starts=frozenset(starts),
        tips=frozenset(tips),
        chunk_sizes=frozenset(chunk_sizes),
        keyed_models=frozenset(request.model for request in with_keys),
        possible_models=possible_models,
    )
